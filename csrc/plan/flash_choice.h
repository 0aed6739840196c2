// Which row of the flash kernels' table runs a problem: its usual one (tuning.h), or an alternative
// that is estimated to be faster.
#pragma once

#include "plan/dq_strategy.h"
#include "plan/estimate.h"
#include "plan/key_splits.h"
#include "plan/packing.h"
#include "plan/query_splits.h"
#include "plan/variant.h"

namespace sdpa_ext::flash {

// clang-format off
constexpr Rates kForwardRates{
    .launch = 5.8, .code = 0.27, .merge = 3.3,
    .step = 0.37, .product = 0.05, .score = 0.16, .mask = 0.14, .dropout = 0.29,
    .own_warpgroup = 0.34, .other_warpgroup = 0.16,
    .work = 0.63, .work_dim = 0.33, .work_warpgroup = 0.28, .memory = 2.8, .cache = 9.1};
constexpr Rates kWideRates{
    .launch = 8.7, .merge = 8,
    .step = 0.13, .product = 0.052, .score = 0.5, .mask = 0.046,
    .work = 3.1, .work_dim = 0.054, .memory = 2.8, .cache = 5.6};
constexpr Rates kBackwardRates{
    .launch = 5.6, .code = 0.3, .merge = 2.6,
    .step = 0.28, .product = 0.21, .mask = 0.47, .dropout = 0.93,
    .own_warpgroup = 0.56, .other_warpgroup = 0.43,
    .work = 1.4, .work_dim = 0.059, .memory = 3.6, .cache = 26};
// clang-format on

// Whether a mask that nothing shares is most of what a call reads.
inline bool streams_mask(const Problem& problem) {
  const ScoreTensor& mask = problem.mask;
  const double scores =
      1.0 * problem.batch * problem.heads * problem.query_length * problem.key_length;
  return problem.has_mask() && mask.dtype != DType::Bool && mask.query_stride != 0 &&
         (mask.batch_stride != 0 || problem.batch == 1) &&
         (mask.head_stride != 0 || problem.heads == 1) &&
         scores * size_of(mask.dtype) >= greater(query_bytes(problem), 1.0 * (192 << 20));
}

// A pass of a row's kernel, in which `rows` are in warpgroups of 64.
inline TiledPass pass_of(const FlashTile& row, const Problem& problem, bool owns_keys, int rows,
                         int columns, double products) {
  TiledPass pass(problem, owns_keys, rows, columns);
  pass.in_rounds = true;
  pass.warpgroups = rows / 64;
  pass.dim = (row.key.head_dim + row.key.value_dim) / 2.0;
  pass.products = products * pass.dim;
  // The general variant's branches and its reader of any mask.
  if (row.key.variant == VariantName::General) pass.step_extra = 0.6 * columns / 64;
  return pass;
}

// Before the kernel's first step, a mask may be turned into bits or copied, and tiles be cleared.
inline double time_to_start(const FlashTile& row, const Problem& problem, double mask_pass,
                            double clearing) {
  const bool rewrites_mask =
      problem.has_mask() && row.key.variant != VariantName::General && !tma_can_read(problem.mask);
  const double tiles = (row.key.head_dim + row.key.value_dim) * (row.queries + 2.0 * row.keys);
  return mask_pass * rewrites_mask +
         clearing * (row.key.head_dim != problem.head_dim) * tiles / (256 * 192);
}

inline double estimate_forward(const FlashTile& row, const Problem& problem,
                               const Hardware& hardware) {
  const Rates& rates = kForwardRates;
  const int splits = choose_key_splits(problem, row.queries, row.keys, hardware.multiprocessors);
  TiledPass pass = pass_of(row, problem, false, row.queries, row.keys, 2);
  pass.blocks_per_sm = row.blocks_per_sm;
  pass.work_extra = row.frees_queries_early ? 0 : 0.22;
  pass.split(splits);
  const PassTime time = time_of(pass, rates, problem, hardware);

  double bytes = query_bytes(problem) * (splits > 1 ? 1 + 2 * splits : 1) + key_bytes(problem);
  if (streams_mask(problem)) {
    // Two buffers do not hide the memory's latency.
    bytes += (row.mask_stages > 2 ? 1.0 : 1.25) * problem.row_count() * problem.key_length *
             size_of(problem.mask.dtype);
  }
  return rates.launch + time.code + time_to_start(row, problem, 2.9, 0.52) +
         0.71 * (row.queries > 64) + rates.merge * (splits > 1) +
         overlapped(time.alone(), time.cache, memory_time(bytes, rates));
}

// Of a row of wide_kernel.cuh.
inline double estimate_wide(const FlashTile& row, const Problem& problem,
                            const Hardware& hardware) {
  const Rates& rates = kWideRates;
  const Packing packing = plan_packing(problem, row.queries, row.keys);
  const int heads = packing.heads.value();
  TiledPass pass = pass_of(row, problem, false, row.queries / heads, row.keys, 2);
  pass.tiles /= heads, pass.streamed_bytes /= heads;
  constexpr int kLeastSteps = 8;
  const int splits =
      greater(lesser(hardware.multiprocessors / pass.tiles, 1.0 * pass.steps / kLeastSteps), 1.0);
  pass.split(splits);
  const PassTime time = time_of(pass, rates, problem, hardware);
  const double memory = memory_time(query_bytes(problem) + key_bytes(problem), rates);
  return rates.launch + rates.merge * (splits > 1) + overlapped(time.alone(), time.cache, memory);
}

inline double estimate_backward(const FlashTile& row, const Problem& problem,
                                const Hardware& hardware) {
  const Rates& rates = kBackwardRates;
  const bool has_bits =
      problem.mask.dtype == DType::Bool && row.key.variant != VariantName::General;
  const bool accumulates = !row.splits_dq && problem.key_length > row.keys;
  const double dim = widest_dim(problem) / 128.0;
  const int splits = choose_splits(problem, ceil_div(problem.key_length, row.keys), row.queries,
                                   problem.window.bounded() || (problem.has_mask() && has_bits),
                                   hardware.multiprocessors * row.blocks_per_sm);
  const double products = 4.0 + row.passes - row.splits_dq;
  TiledPass keys = pass_of(row, problem, true, row.keys, row.queries, products / row.passes);
  keys.blocks_per_sm = row.blocks_per_sm;
  keys.adds_mask &= !has_bits;
  // Gradients that leave from registers.
  if (!row.staging) keys.work_extra = 0.13 * dim;
  if (!row.splits_dq && !(row.staging && accumulates)) {
    keys.step_extra += 0.6 * row.queries / 64 * dim / row.passes;
  }
  keys.split(splits);
  keys.tiles *= row.passes, keys.streamed_bytes *= row.passes;
  const PassTime main = time_of(keys, rates, problem, hardware);

  double start = rates.launch + main.code + time_to_start(row, problem, 4.4, 1.3) +
                 4.7 * (row.keys > 64) + 5.1 * (row.passes - 1) + 3.3 * accumulates +
                 8.5 * (row.key.variant == VariantName::General) + rates.merge * (splits > 1);
  double bytes = 2 * query_bytes(problem) +
                 key_bytes(problem) * (1.5 + row.passes / 2.0 + row.splits_dq + 4 * (splits > 1));
  PassTime of_queries;
  double processing = 0;  // By spare warps, beside the steps.
  const double tiles =
      1.0 * problem.batch * problem.heads * ceil_div(problem.query_length, row.queries);
  const double accumulator = accumulates * tiles * row.queries * problem.head_dim * sizeof(float);
  if (row.splits_dq) {
    TiledPass queries = pass_of(row, problem, false, row.dq_queries, row.dq_keys, 3);
    queries.adds_mask &= !has_bits;
    queries.work_extra = keys.work_extra;
    of_queries = time_of(queries, rates, problem, hardware);
  } else if (row.processes_in_kernel) {
    bytes += 2 * accumulator;
    processing = 2.2 * (1 + accumulates) * tiles * row.queries / 64 *
                 ceil_div(problem.head_dim, 64) / hardware.multiprocessors;
  } else {
    constexpr double kBytesOfABlock = 6000;  // That take as long as starting one.
    start += (query_bytes(problem) + 2.5 * accumulator + kBytesOfABlock * tiles) / 3.1e6;
  }
  return start + of_queries.code +
         overlapped(main.alone() + of_queries.alone(), processing, main.cache + of_queries.cache,
                    memory_time(bytes, rates));
}

template <class Row>
struct Choice {
  const Row* row = nullptr;  // Null if the table has none that serves the problem.
  double microseconds = INFINITY;
};

// usual_of(variant) gives a usual row, or null. Bias rows serve Bits too, and General rows all.
template <class Table, class Usual, class Filter>
auto choose_among(const Table& table, const Problem& problem, VariantName variant, AllowedRows rows,
                  const Hardware& hardware, Usual usual_of, Filter admits, auto estimate) {
  using Chosen = Choice<std::remove_cvref_t<decltype(*table.begin())>>;
  if (rows.forces_one_of(table.size())) return Chosen{&table[rows.forced]};
  const VariantName also = variant == VariantName::Bits ? VariantName::Bias : variant;
  Chosen best{usual_of(variant)};
  if (const auto* other = also != variant ? usual_of(also) : nullptr) {
    if (best.row == nullptr || other->key.width() < best.row->key.width()) best.row = other;
  }
  if (best.row == nullptr) best.row = usual_of(VariantName::General);
  if (best.row != nullptr) best.microseconds = estimate(*best.row, problem, hardware);
  if (!rows.alternatives) return best;
  const auto consider = [&](VariantName wanted) {
    for (const auto& row : rows_for(table, wanted, problem.dtype)) {
      if (!row.key.is_alternative() || !is_near_enough(row.key.head_dim, problem) ||
          !serves(row, problem) || !admits(row)) {
        continue;
      }
      const double microseconds = estimate(row, problem, hardware);
      if (microseconds < best.microseconds) best = {&row, microseconds};
    }
  };
  consider(variant);
  if (also != variant) consider(also);
  return best;
}

template <class Table>
auto choose_forward(const Table& table, const Problem& problem, VariantName variant,
                    const Hardware& hardware, AllowedRows rows = {}) {
  // Blocks that share a multiprocessor hide each other's starts, which long sequences do not need.
  const bool is_long = lesser(problem.query_length, problem.key_length) > 512;
  return choose_among(
      table, problem, variant, rows, hardware,
      [&](VariantName wanted) { return find_row(table, problem, wanted); },
      [&](const FlashTile& row) { return row.blocks_per_sm == 1 || !is_long; }, estimate_forward);
}

// With `avoids_accumulator`, dQ has a pass of its own wherever a row has one.
template <class Table>
auto choose_backward(const Table& table, const Problem& problem, VariantName variant,
                     MaskGradientRoute route, bool avoids_accumulator, const Hardware& hardware,
                     AllowedRows rows = {}) {
  int keys_against = avoids_accumulator ? 0 : keys_against_a_pass(problem);
  // That route stores the dS which the kernel puts in shared memory for the sake of dQ.
  if (route == MaskGradientRoute::Rows) keys_against = kTooManyForAPass;
  const auto admits = [&](const FlashTile& row) {
    return row.splits_dq ? keys_against <= row.dq_most_keys
                         : !avoids_accumulator || problem.key_length <= row.keys;
  };
  return choose_among(
      table, problem, variant, rows, hardware,
      [&](VariantName wanted) { return find_backward_row(table, problem, wanted, keys_against); },
      admits, estimate_backward);
}

}  // namespace sdpa_ext::flash
