// Which rows of the efficient kernels' table run a problem, and with how many splits: the usual
// ones (efficient_plan.h), or alternatives that are estimated to be faster.
#pragma once

#include "plan/efficient_plan.h"
#include "plan/estimate.h"

namespace sdpa_ext::efficient {

// By direction, and then for 16 bits and for float32.
// clang-format off
constexpr Rates kRates[2][2] = {
    {{.launch = 4.3, .code = 0.55, .merge = 2.5,
      .step = 0.66, .product = 0.29, .score = 0.13, .mask = 0.8, .dropout = 0.46,
      .own_warpgroup = 0.34, .other_warpgroup = 0.035,
      .work = 0.8, .work_dim = 1.1, .work_warpgroup = 0.65, .memory = 2.1, .cache = 5.8},
     {.launch = 4.5, .merge = 2.9,
      .step = 0.62, .product = 1.6, .score = 0.17, .mask = 0.74, .dropout = 0.37,
      .own_warpgroup = 0.38, .other_warpgroup = 0.35,
      .work = 1.8, .work_dim = 2.3, .work_warpgroup = 0.069, .memory = 1.9, .cache = 3.4}},
    {{.launch = 7, .code = 0.54, .merge = 2.7,
      .step = 0.44, .product = 0.53, .score = 0.24, .mask = 0.55, .dropout = 0.69,
      .own_warpgroup = 0.7, .other_warpgroup = 0.39,
      .work = 0.98, .work_dim = 1.4, .work_warpgroup = 0.091, .memory = 2.4, .cache = 3},
     {.launch = 4.5, .code = 3.2, .merge = 5.3,
      .step = 1, .product = 0.79, .score = 0.37, .mask = 0.73, .dropout = 0.98,
      .own_warpgroup = 0.85, .other_warpgroup = 0.39,
      .work = 0.16, .work_dim = 3.7, .work_warpgroup = 0.38, .memory = 2.1, .cache = 2.2}}};
// clang-format on

struct PassChoice {
  int row = -1;  // If the table has none that serves the problem.
  int splits = 1;
};

struct Choice {
  PassChoice queries;  // The forward, or the pass for dQ.
  PassChoice keys;     // Of a backward.
  double microseconds = INFINITY;
};

// The two passes of a backward run side by side.
inline double estimate(const Choice& choice, const Problem& problem, const Hardware& hardware) {
  const bool backward = choice.keys.row >= 0, is_float32 = problem.dtype == DType::Float32;
  const Rates& rates = kRates[backward][is_float32];
  PassTime total;
  for (const auto& [row, splits] : {choice.queries, choice.keys}) {
    if (row < 0) continue;
    const Config& config = kTiles[row];
    TiledPass pass(problem, config.transposed(), config.rows, config.columns);
    pass.warpgroups = config.warps() / 4.0;
    pass.blocks_per_sm = config.blocks_per_sm;
    pass.columns *= config.warp_rows / 16;
    pass.products = config.products() * config.dim / config.slices;
    pass.dim = config.dim * config.warp_rows / 16 / config.slices;
    // With one stage, a step waits for its own tiles.
    if (config.stages == 1) pass.step_extra = is_float32 && !backward ? 0.93 : 0.55;
    pass.split(splits);
    const PassTime time = time_of(pass, rates, problem, hardware);
    total = {greater(total.longest, time.longest), total.load + time.load, total.code + time.code,
             total.cache + time.cache};
  }
  const double bytes = (query_bytes(problem) + key_bytes(problem)) * (backward ? 3 : 1);
  const bool merges = choice.queries.splits > 1 || choice.keys.splits > 1;
  return rates.launch + total.code + rates.merge * merges +
         overlapped(total.longest, total.load, total.cache, memory_time(bytes, rates));
}

// What the mask's gradient adds to a 16-bit backward.
inline double estimate_mask_gradient(const Problem& problem) {
  constexpr double kLaunch = 4.8, kMultiplyAddsPerMicrosecond = 23e6;
  const double scores = 1.0 * problem.row_count() * problem.key_length;
  return kLaunch + scores * greater(problem.head_dim, 64) / kMultiplyAddsPerMicrosecond;
}

// In 16 bits, alternatives have small tiles, and only short sequences repay them.
inline bool is_short(const Problem& problem, bool backward) {
  return backward ? lesser(problem.query_length, problem.key_length) <= 512
                  : problem.key_length <= 1024;
}

// An alternative may also be split until two blocks share each multiprocessor, or each is left with
// 64 columns.
inline int most_splits(const Problem& problem, const Config& config, const Hardware& hardware) {
  const TiledPass pass(problem, config.transposed(), config.rows, config.columns);
  const double most = pass.steps * config.columns / 64;
  return greater(lesser(2 * hardware.multiprocessors / pass.tiles, most), 1.0);
}

inline Choice choose(const Problem& problem, bool backward, const Hardware& hardware,
                     AllowedRows rows = {}) {
  const Pass pass = backward ? Pass::QueryGradient : Pass::Forward;
  const int bytes = size_of(problem.dtype), dim = problem.widest_dim();
  Choice best;
  const auto consider = [&](int of_queries, int of_keys) {
    const auto planned = [&](int row) {
      return PassChoice{row, row < 0 ? 1 : count_splits(problem, kTiles[row], hardware)};
    };
    Choice choice{planned(of_queries), planned(of_keys)};
    PassChoice& divisible = backward ? choice.keys : choice.queries;
    const Config& config = kTiles[divisible.row];
    const int fewer = divisible.splits;
    const int more = config.is_alternative ? most_splits(problem, config, hardware) : fewer;
    for (divisible.splits = fewer;; divisible.splits = more) {
      choice.microseconds = estimate(choice, problem, hardware);
      if (choice.microseconds < best.microseconds) best = choice;
      if (divisible.splits >= more) break;
    }
  };

  const auto consider_with_partner = [&](int row) {
    const int of_keys = backward ? partner_of(kTiles[row], hardware.shared_memory) : -1;
    if (!backward || of_keys >= 0) consider(row, of_keys);
  };
  if (rows.forces_one_of(std::size(kTiles))) {
    consider_with_partner(rows.forced);
    return best;
  }

  const int of_queries = find_tile(pass, bytes, dim, hardware.shared_memory);
  const int of_keys = find_tile(Pass::KeyValueGradient, bytes, dim, hardware.shared_memory);
  if (of_queries >= 0 && of_keys >= 0) consider(of_queries, backward ? of_keys : -1);
  if (!rows.alternatives || (bytes == 2 && !is_short(problem, backward))) return best;
  for (int row = 0; row < std::ssize(kTiles); ++row) {
    const Config& config = kTiles[row];
    if (config.is_alternative && config.pass == pass && config.element_bytes == bytes &&
        is_near_enough(config.dim, problem) && config.shared_memory() <= hardware.shared_memory) {
      consider_with_partner(row);
    }
  }
  return best;
}

}  // namespace sdpa_ext::efficient
