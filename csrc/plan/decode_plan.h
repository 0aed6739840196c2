// Which problems the decoding kernel serves, and how it divides one among blocks.
//
// A KV head's query heads times queries are its rows. A unit is as many of these rows as a block
// takes, of one batch entry. The keys that a unit sees are cut into tiles, and dealt in turn to
// `splits` blocks.
#pragma once

#include <bit>
#include <iterator>

#include "device/problem/problem.h"
#include "device/problem/sequence.h"
#include "plan/estimate.h"
#include "plan/sm80_tiles.h"

namespace sdpa_ext {

// The usual row: the narrowest that covers the head dims and fits the GPU, or -1.
inline int decode_row(const Problem& problem, const Hardware& hardware) {
  constexpr int kStaticSharedMemory = 1024;
  for (int row = 0; row < std::ssize(kDecodeTiles); ++row) {
    const DecodeTiling& tiling = kDecodeTiles[row];
    if (!tiling.is_alternative && tiling.element_bytes == size_of(problem.dtype) &&
        tiling.dim >= problem.widest_dim() &&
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
  if (tiling.has_one_tile()) return greater(tiles, 1);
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
  const int warps = ceil_div(tiling.slices() > 1 ? tiling.rows() : lesser(rows, tiling.rows()),
                             DecodeTiling::kRowsPerWarp);
  DecodePlan plan{.row = row};
  plan.units_per_kv_head = ceil_div(rows, tiling.rows());
  plan.units = int64_t{problem.batch} * problem.kv_heads * plan.units_per_kv_head;
  plan.splits = choose_decode_splits(problem, tiling, hardware, plan.units);
  plan.row_warps = std::bit_ceil<unsigned>(warps);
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
  static constexpr Rates kRing{
      .launch = 4.3, .merge = 2, .step = 0.24, .product = 0.25, .score = 1.3, .mask = 1.7,
      .other_warpgroup = 0.11, .work_dim = 2.2, .work_warpgroup = 0.57, .memory = 2.6, .cache = 8};
  static constexpr Rates kOneTile{
      .launch = 5, .merge = 1.3, .mask = 1.3,
      .other_warpgroup = 0.17, .work_dim = 1.5, .work_warpgroup = 0.59, .memory = 2.2, .cache = 44};
  // clang-format on
  const DecodeTiling& tiling = kDecodeTiles[plan.row];
  const Rates& rates = tiling.has_one_tile() ? kOneTile : kRing;
  const int rows = lesser(problem.group_size() * problem.query_length, tiling.rows());
  TiledPass pass(problem, /*owns_keys=*/false, problem.query_length, tiling.keys);
  pass.tiles = plan.units;
  pass.streamed_bytes = 1.0 * plan.units * pass.steps * tiling.stage_bytes();
  pass.warpgroups = tiling.warps / 4.0;
  pass.blocks_per_sm = tiling.blocks_per_sm();
  pass.columns *= 1.0 * plan.row_warps / tiling.warps;
  pass.products = 2 * tiling.dim;
  // The block's threads share the writing of its rows.
  pass.dim = tiling.dim * (1 + 1.0 * rows / (tiling.warps * DecodeTiling::kRowsPerWarp));
  pass.split(plan.splits);
  const PassTime time = time_of(pass, rates, problem, hardware);
  const double memory = memory_time(forward_bytes(problem, plan.splits), rates);
  return rates.launch + rates.merge * (plan.splits > 1) +
         overlapped(time.longest, time.load, time.cache, memory);
}

constexpr int kMostKeysForOneWarp = 512;

// Whether the time that a block takes to start and end matters beside that of reading the keys.
inline bool is_short_for_decoding(const Problem& problem) {
  return problem.key_length <= kMostKeysForOneWarp || key_bytes(problem) <= 16 << 20;
}

// An alternative has the usual row's dim and smaller tiles. It reads no pages.
inline DecodePlan plan_decode(const Problem& problem, const Hardware& hardware,
                              AllowedRows rows = {}) {
  if (rows.forces_one_of(std::size(kDecodeTiles)))
    return plan_with_row(rows.forced, problem, hardware);
  DecodePlan best = plan_with_row(decode_row(problem, hardware), problem, hardware);
  if (!rows.alternatives || !is_short_for_decoding(problem) || problem.is_paged()) return best;
  const DecodeTiling& usual = kDecodeTiles[best.row];
  double least = estimate_decode(best, problem, hardware);
  for (int row = 0; row < std::ssize(kDecodeTiles); ++row) {
    const DecodeTiling& tiling = kDecodeTiles[row];
    if (!tiling.is_alternative || tiling.dim != usual.dim ||
        tiling.element_bytes != usual.element_bytes ||
        (tiling.warps == 1 && problem.key_length > kMostKeysForOneWarp)) {
      continue;
    }
    const DecodePlan plan = plan_with_row(row, problem, hardware);
    const double microseconds = estimate_decode(plan, problem, hardware);
    if (microseconds < least) best = plan, least = microseconds;
  }
  return best;
}

}  // namespace sdpa_ext
