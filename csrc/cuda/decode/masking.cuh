// A decoding block's use of a dense mask. It has few rows, so each block looks at its own part
// before it loads any key, and no summary is made.
#pragma once

#include "cuda/decode/work.cuh"
#include "cuda/mask/values.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::cuda::decode {

// Reads the mask at offset_of(0..kCount-1), as what it adds to a score.
template <class Element, int kCount, class Offsets>
SDPA_DEVICE void read_mask(float (&values)[kCount], const ScoreTensor& mask, Offsets offset_of) {
  const auto read = [&](const auto* data, auto convert) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = convert(__ldg(data + offset_of(i)));
  };
  if (mask.dtype == DType::Bool) {
    read(static_cast<const uint8_t*>(mask.data),
         [](uint8_t visible) { return visible ? 0.f : -tile::kInfinity; });
  } else if (mask.dtype == DType::Float32) {
    read(static_cast<const float*>(mask.data), [](float bias) { return bias; });
  } else {
    read(static_cast<const Element*>(mask.data),
         [](Element bias) { return static_cast<float>(bias); });
  }
}

// A bit for each of a block's tiles. Only a block with no mask has more tiles than bits.
struct TileSurvey {
  uint32_t hidden;
  uint32_t clear;

  SDPA_DEVICE bool is_clear(int tile) const { return clear >> tile % 32 & 1; }

  // The first tile from `tile` on that is not hidden. It may lie past the block's last.
  SDPA_DEVICE int skip_hidden(int tile) const {
    return tile < 32 ? tile + __ffsll(~uint64_t{hidden} >> tile) - 1 : tile;
  }
};

// All threads of the block call it.
template <class Element, int kKeys>
SDPA_DEVICE TileSurvey survey_tiles(const Problem& problem, const Work& work) {
  if (!problem.has_mask()) return {0, ~0u};
  const ScoreTensor& mask = problem.mask;
  // The block's later rows repeat these rows of the mask.
  const int rows = mask.head_stride != 0    ? work.rows
                   : mask.query_stride != 0 ? lesser(problem.query_length, work.rows)
                                            : 1;
  constexpr int kMostRows = 32;
  if (rows > kMostRows) return {0, 0};

  // The first three have a bit for each tile with such a value. The last has one for each row with
  // a value that outweighs faint ones, at a key that all queries see.
  enum { kHigh, kNonzero, kFinite, kAnchored, kFindings };
  uint32_t found[kFindings] = {};
  constexpr int kRun = 8;
  constexpr int kRunsPerTile = kKeys / kRun;
  for (int run = threadIdx.x; run < rows * work.tiles * kRunsPerTile; run += kThreads) {
    const int tile = run / kRunsPerTile % work.tiles;
    const int index = run / kRunsPerTile / work.tiles;
    const Row row = work.row(problem, index);
    const int first_key = work.first_key_of(tile) + run % kRunsPerTile * kRun;
    const auto key_at = [&](int i) { return lesser(first_key + i, work.keys.end - 1); };
    float values[kRun];
    read_mask<Element>(values, mask, [&](int i) {
      return mask.offset(work.batch, row.head, row.query, key_at(i));
    });
    bool high = false, nonzero = false, finite = false;
#pragma unroll
    for (const float value : values) {
      high |= !(value <= kHighestFaintValue);
      nonzero |= value != 0.f;
      finite |= value != -tile::kInfinity;
    }
    const bool seen_by_all =
        work.sequence.sees_all({0, problem.query_length}, {key_at(0), key_at(kRun - 1) + 1});
    found[kHigh] |= uint32_t{high} << tile;
    found[kNonzero] |= uint32_t{nonzero} << tile;
    found[kFinite] |= uint32_t{finite} << tile;
    found[kAnchored] |= uint32_t{high && seen_by_all} << index;
  }

  __shared__ uint32_t found_by_warp[kFindings][DecodeTiling::kWarps];
#pragma unroll
  for (int i = 0; i < kFindings; ++i) {
    const uint32_t bits = __reduce_or_sync(tile::kWholeWarp, found[i]);
    if (tile::lane() == 0) found_by_warp[i][threadIdx.x / 32] = bits;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFindings; ++i) {
    for (const uint32_t bits : found_by_warp[i]) found[i] |= bits;
  }
  const bool faint_is_hidden = __popc(found[kAnchored]) == rows;
  return {~(faint_is_hidden ? found[kHigh] : found[kFinite]), ~found[kNonzero]};
}

}  // namespace sdpa_ext::cuda::decode
