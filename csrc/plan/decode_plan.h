// Which problems the decoding kernel serves, and how it divides one among blocks.
//
// A KV head's query heads times queries are its rows. A unit is as many of these rows as a block
// takes, of one batch entry. The keys that a unit sees are cut into tiles, and dealt in turn to
// `splits` blocks.
#pragma once

#include <iterator>

#include "device/problem/problem.h"
#include "device/problem/sequence.h"
#include "plan/estimate.h"
#include "plan/sm80_tiles.h"

namespace sdpa_ext {

// The narrowest row of the table that covers the head dims and fits the GPU, or -1.
inline int decode_row(const Problem& problem, const Hardware& hardware, bool alternative = false) {
  constexpr int kStaticSharedMemory = 1024;
  for (int row = 0; row < std::ssize(kDecodeTiles); ++row) {
    const DecodeTiling& tiling = kDecodeTiles[row];
    if (tiling.is_alternative == alternative && tiling.element_bytes == size_of(problem.dtype) &&
        tiling.dim >= greater(problem.head_dim, problem.value_dim) &&
        tiling.shared_memory() + kStaticSharedMemory <= hardware.shared_memory) {
      return row;
    }
  }
  return -1;
}

// Looks at sizes, dtype and which options are present, and follows no pointer.
inline bool decode_serves(const Problem& problem, const Hardware& hardware) {
  const int row = decode_row(problem, hardware);
  if (hardware.architecture < 80 || problem.has_dropout() || row < 0) return false;
  const DecodeTiling& tiling = kDecodeTiles[row];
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

inline int choose_decode_splits(const Problem& problem, const DecodeTiling& tiling,
                                const Hardware& hardware, int64_t units) {
  const int tiles = most_decode_tiles(problem, tiling);
  // Merging is a second launch, which takes as long as a block needs to read this much.
  constexpr int kBytesWorthAMerge = 192 << 10;
  if (tiles <= kBytesWorthAMerge / tiling.stage_bytes()) return 1;

  // With this much on its way to each multiprocessor the memory is busy, and more only slows it.
  constexpr int kBytesInFlight = 64 << 10;
  const int loaded = tiling.keys * (problem.head_dim + problem.value_dim) * tiling.element_bytes;
  const int64_t resident =
      hardware.multiprocessors * greater(hardware.shared_memory / tiling.shared_memory(), 1);
  const int64_t enough = lesser<int64_t>(
      hardware.multiprocessors * ceil_div(kBytesInFlight, (tiling.stages - 1) * loaded), resident);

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

inline DecodePlan plan_with_row(int row, const Problem& problem, const Hardware& hardware) {
  const int rows = problem.group_size() * problem.query_length;
  const DecodeTiling& tiling = kDecodeTiles[row];
  const int warps =
      ceil_div(tiling.slices() > 1 ? tiling.rows() : rows, DecodeTiling::kRowsPerWarp);
  DecodePlan plan{.row = row};
  plan.units_per_kv_head = ceil_div(rows, tiling.rows());
  plan.units = int64_t{problem.batch} * problem.kv_heads * plan.units_per_kv_head;
  plan.splits = choose_decode_splits(problem, tiling, hardware, plan.units);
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

// Of 16 bits and up to a few thousand keys.
inline double estimate_decode(const DecodePlan& plan, const Problem& problem,
                              const Hardware& hardware) {
  // clang-format off
  constexpr Rates kRates{
      .launch = 5.6, .merge = 3.6, .step = 0.19, .product = 0.024, .score = 2.2, .mask = 0.16,
      .other_warpgroup = 0.14, .work_dim = 2.9, .work_warpgroup = 0.52, .memory = 2.6, .cache = 5.5};
  // clang-format on
  const DecodeTiling& tiling = kDecodeTiles[plan.row];
  const int rows = lesser(problem.group_size() * problem.query_length, tiling.rows());
  TiledPass pass(problem, /*owns_keys=*/false, problem.query_length, tiling.keys);
  pass.tiles = plan.units;
  pass.streamed_bytes = 1.0 * plan.units * pass.steps * tiling.stage_bytes();
  pass.warpgroups = tiling.warps / 4.0;
  pass.blocks_per_sm = tiling.blocks_per_sm();
  pass.columns *= 1.0 * plan.row_warps / tiling.warps;
  pass.products = 2 * tiling.dim;
  pass.dim = tiling.dim * (1 + 1.0 * rows / tiling.rows());  // The merge writes a row at a time.
  pass.split(plan.splits);
  const PassTime time = time_of(pass, kRates, problem, hardware);
  const double memory = memory_time(query_bytes(problem) + key_bytes(problem), kRates);
  return kRates.launch + kRates.merge * (plan.splits > 1) +
         overlapped(time.longest, time.load, time.cache, memory);
}

// An alternative has a single warp, so that many blocks with few keys each share a multiprocessor.
// It reads no pages.
inline DecodePlan plan_decode(const Problem& problem, const Hardware& hardware,
                              AllowedRows rows = {}) {
  if (rows.forces_one_of(std::size(kDecodeTiles)))
    return plan_with_row(rows.forced, problem, hardware);
  const DecodePlan usual = plan_with_row(decode_row(problem, hardware), problem, hardware);
  if (!rows.alternatives || problem.key_length > 512 || problem.is_paged()) return usual;
  const int row = decode_row(problem, hardware, /*alternative=*/true);
  if (row < 0) return usual;
  const DecodePlan other = plan_with_row(row, problem, hardware);
  return estimate_decode(other, problem, hardware) < estimate_decode(usual, problem, hardware)
             ? other
             : usual;
}

}  // namespace sdpa_ext
