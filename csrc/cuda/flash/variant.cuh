// The compiled variants of each kernel, and what they do to a tile's scores.
#pragma once

#include <type_traits>

#include "cuda/flash/pipeline.cuh"
#include "cuda/flash/shared_tile.cuh"
#include "cuda/tile/scores.cuh"

namespace sdpa_ext::flash {

// Windows, key lengths, ragged batches and sinks cost a main loop nothing, so all variants serve
// them. The others each add to the one before.
template <VariantName kName>
struct VariantTraits {
  // A pipelined mask in the query's dtype.
  static constexpr bool kMask = kName >= VariantName::Bias;
  // A branch round dropout would cost registers even when it is not taken.
  static constexpr bool kDropout = kName >= VariantName::Dropout;
  // Softcap, ALiBi and a scale that is not positive. The pipelined mask is float32, and any other
  // is read from global memory.
  static constexpr bool kEverything = kName == VariantName::General;

  SDPA_DEVICE static bool drops(const Problem& problem) {
    return kEverything ? problem.has_dropout() : kDropout;
  }
};

struct Plain : VariantTraits<VariantName::Plain> {};
struct Bias : VariantTraits<VariantName::Bias> {};
struct Dropout : VariantTraits<VariantName::Dropout> {};
struct General : VariantTraits<VariantName::General> {};

// kCount buffers that take no room when the count is 0.
template <class T, int kCount>
struct Stages {
  T stages[kCount];
  SDPA_DEVICE T& operator[](uint32_t item) { return stages[item % kCount]; }
};

template <class T>
struct Stages<T, 0> {};

// scores = scores * scale + mask, for a warp whose rows start at `first_row` of the tile. When
// transposed, the warp's rows are keys, and so the tile's columns.
template <bool kTransposed, class Element, int kQueries, int kKeys, int kColumns>
SDPA_DEVICE void add_mask_tile(tile::Fragment<kColumns>& scores, float scale,
                               const SharedTile<Element, kQueries, kKeys>& mask, int first_row) {
  if constexpr (sizeof(Element) == 2) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const int lane = tile::lane();
      uint32_t pairs[4];
      ptx::load_matrices<kTransposed>(
          pairs, kTransposed
                     ? mask.transposed_block(column, first_row)
                     : mask.address() + mask.offset(first_row + lane % 16, column + lane / 16 * 8));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 bias = ptx::unpack<Element>(pairs[i]);
        float* pair = scores.values + column / 2 + 2 * i;
        pair[0] = fmaf(pair[0], scale, bias.x);
        pair[1] = fmaf(pair[1], scale, bias.y);
      }
    }
  } else {
    const tile::Placement<kTransposed> place{first_row, 0};
    scores.for_each([&](float& x, int half, int slot) {
      const uint32_t at = mask.offset(place.query(half, slot), place.key(half, slot));
      x = fmaf(x, scale, *reinterpret_cast<const float*>(mask.bytes + at));
    });
  }
}

// What the general variant adds to scaled and capped scores, but for a pipelined mask.
template <class Element, int kColumns, bool kTransposed>
SDPA_DEVICE void add_unpipelined_terms(tile::Fragment<kColumns>& scores,
                                       tile::Placement<kTransposed> place, const Problem& problem,
                                       const Sequence& sequence, int batch, int head,
                                       bool reads_mask) {
  if (problem.alibi_slopes != nullptr) {
    tile::add_alibi(scores, place, problem.alibi_slopes[head], sequence.diagonal);
  }
  if (reads_mask) tile::add_mask<Element>(scores, place, problem.mask, sequence, batch, head);
}

}  // namespace sdpa_ext::flash
