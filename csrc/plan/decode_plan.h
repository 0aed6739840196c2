// Which problems the decoding kernel serves, and how it divides one among blocks.
//
// A KV head's query heads times queries are its rows. A unit is as many of these rows as a block
// takes, of one batch entry. The keys that a unit sees are cut into tiles, and dealt in turn to
// `splits` blocks.
#pragma once

#include <iterator>

#include "device/problem/problem.h"
#include "device/problem/sequence.h"
#include "plan/hardware.h"
#include "plan/sm80_tiles.h"

namespace sdpa_ext {

// The narrowest row of the table that covers the head dims and fits the GPU, or -1.
inline int decode_row(const Problem& problem, const Hardware& hardware) {
  constexpr int kStaticSharedMemory = 1024;
  for (int row = 0; row < std::ssize(kDecodeTiles); ++row) {
    const DecodeTiling& tiling = kDecodeTiles[row];
    if (!tiling.is_tiny && tiling.element_bytes == size_of(problem.dtype) &&
        tiling.dim >= greater(problem.head_dim, problem.value_dim) &&
        tiling.shared_memory() + kStaticSharedMemory <= hardware.shared_memory) {
      return row;
    }
  }
  return -1;
}

inline DecodeTiling decode_tiling(const Problem& problem, const Hardware& hardware) {
  return kDecodeTiles[decode_row(problem, hardware)];
}

// Looks at sizes, dtype and which options are present, and follows no pointer.
inline bool decode_serves(const Problem& problem, const Hardware& hardware) {
  if (hardware.architecture < 80 || problem.has_dropout() || decode_row(problem, hardware) < 0) {
    return false;
  }
  const DecodeTiling tiling = decode_tiling(problem, hardware);
  // With more rows, arithmetic takes longer than reading the keys, and the other kernels win.
  const int64_t rows = int64_t{problem.group_size()} * problem.query_length;
  if (problem.query_length <= DecodeTiling::kRowsPerWarp) return rows <= 4 * tiling.rows();
  return rows <= tiling.rows() && problem.key_length >= 1024;
}

// The most tiles that a unit sees.
inline int most_decode_tiles(const Problem& problem, const DecodeTiling& tiling) {
  const Interval keys = longest_sequence(problem).keys_seen_by({0, problem.query_length});
  return ceil_div(keys.size(), tiling.keys);
}

inline int choose_decode_splits(const Problem& problem, const Hardware& hardware, int64_t units) {
  const DecodeTiling tiling = decode_tiling(problem, hardware);
  const int tiles = most_decode_tiles(problem, tiling);
  // Merging is a second launch, which takes as long as a block needs to read this much.
  constexpr int kBytesWorthAMerge = 192 << 10;
  if (tiles <= kBytesWorthAMerge / tiling.stage_bytes()) return 1;

  // With this much on its way to each multiprocessor the memory is busy, and more only slows it.
  constexpr int kBytesInFlight = 64 << 10;
  const int64_t enough = hardware.multiprocessors *
                         ceil_div(kBytesInFlight, (tiling.stages - 1) * tiling.stage_bytes());
  const int64_t resident =
      hardware.multiprocessors * greater(hardware.shared_memory / tiling.shared_memory(), 1);

  // Blocks of equal work run best as one wave.
  int64_t splits = lesser<int64_t>(enough / units, tiles / 2);

  // Otherwise they are made small and many, so that the GPU hands them out as multiprocessors fall
  // free and the last of them ends soon after the rest.
  constexpr int kWaves = 6;
  constexpr int kLeastBytesPerBlock = 256 << 10;
  const bool lengths_differ = problem.key_lengths != nullptr || problem.is_ragged() ||
                              (problem.has_mask() && problem.mask.batch_stride != 0);
  const bool last_wave_is_thin = units > resident && (units - 1) % resident < enough * 3 / 4;
  if (last_wave_is_thin || (lengths_differ && problem.batch > 1)) {
    const int most = tiles / (kLeastBytesPerBlock / tiling.stage_bytes());
    splits = greater(splits, lesser<int64_t>(ceil_div(kWaves * resident, units), most));
  }
  const int least = problem.has_mask() ? ceil_div(tiles, DecodeTiling::kMostMaskedTiles) : 1;
  return greater(static_cast<int>(splits), least);
}

inline DecodePlan plan_decode(const Problem& problem, const Hardware& hardware) {
  const int rows = problem.group_size() * problem.query_length;
  const DecodeTiling tiling = decode_tiling(problem, hardware);
  const int warps =
      ceil_div(tiling.slices() > 1 ? tiling.rows() : rows, DecodeTiling::kRowsPerWarp);
  DecodePlan plan{};
  plan.units_per_kv_head = ceil_div(rows, tiling.rows());
  plan.units = int64_t{problem.batch} * problem.kv_heads * plan.units_per_kv_head;
  plan.splits = choose_decode_splits(problem, hardware, plan.units);
  plan.row_warps = warps <= 2 ? lesser(warps, tiling.warps) : tiling.warps;
  const bool batch_shares_keys =
      problem.batch > 1 && problem.key.batch_stride == 0 && !problem.is_ragged();
  const bool heads_share_keys = problem.kv_heads > 1 && problem.key.head_stride == 0;
  // Past several times the cache's size, sparing the cache saves less than the hint costs.
  const double bytes = 1.0 * tiling.element_bytes * plan.units * problem.key_length *
                       (problem.head_dim + problem.value_dim);
  const bool is_long = plan.splits == 1 && bytes > 6.0 * hardware.l2_cache;
  plan.streams = plan.units_per_kv_head == 1 && !batch_shares_keys && !heads_share_keys && !is_long;
  return plan;
}

}  // namespace sdpa_ext
