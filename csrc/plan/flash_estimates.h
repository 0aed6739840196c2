// How long each flash kernel takes with a row of its table. Times are in microseconds (estimate.h).
#pragma once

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
         !is_shared(mask, problem) &&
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

// What a row may add to a kernel's start.
struct StartCosts {
  double mask_pass;   // That turns the mask into bits, or copies it.
  double clearing;    // Of tiles of 64 by 64 at head dim 128, if the call's is less than the row's.
  double warpgroups;  // More than one, which trade registers with the producer.
};

inline double time_to_start(const FlashTile& row, const Problem& problem, int owned_rows,
                            const StartCosts& costs) {
  const bool rewrites_mask =
      problem.has_mask() && row.key.variant != VariantName::General && !tma_can_read(problem.mask);
  const double tiles = row.key.width() / 256.0 * (row.queries + 2 * row.keys) / 192;
  return costs.mask_pass * rewrites_mask + costs.warpgroups * (owned_rows > 64) +
         costs.clearing * (row.key.head_dim != problem.head_dim) * tiles;
}

inline double estimate_forward(const FlashTile& row, const Problem& problem,
                               const Hardware& hardware) {
  constexpr StartCosts kStart{.mask_pass = 2.9, .clearing = 0.52, .warpgroups = 0.71};
  constexpr double kWaitForQueries = 0.22;
  const Rates& rates = kForwardRates;
  const int splits = choose_key_splits(problem, row.queries, row.keys, hardware.multiprocessors);
  TiledPass pass = pass_of(row, problem, /*owns_keys=*/false, row.queries, row.keys, 2);
  pass.blocks_per_sm = row.blocks_per_sm;
  pass.work_extra = row.loads_ahead ? 0 : kWaitForQueries;
  pass.split(splits);
  const PassTime time = time_of(pass, rates, problem, hardware);

  double bytes = forward_bytes(problem, splits);
  if (streams_mask(problem)) {
    // Two buffers do not hide the memory's latency.
    bytes += (row.mask_stages > 2 ? 1.0 : 1.25) * problem.row_count() * problem.key_length *
             size_of(problem.mask.dtype);
  }
  return rates.launch + time.code + time_to_start(row, problem, row.queries, kStart) +
         rates.merge * (splits > 1) +
         overlapped(time.alone(), time.cache, memory_time(bytes, rates));
}

// Of a row of wide_kernel.cuh.
inline double estimate_wide(const FlashTile& row, const Problem& problem,
                            const Hardware& hardware) {
  const Rates& rates = kWideRates;
  const Packing packing = plan_packing(problem, row.queries, row.keys);
  const int heads = packing.heads.value();
  TiledPass pass = pass_of(row, problem, /*owns_keys=*/false, row.queries / heads, row.keys, 2);
  pass.tiles /= heads, pass.streamed_bytes /= heads;
  constexpr int kLeastSteps = 8;
  const int splits =
      greater(lesser(hardware.multiprocessors / pass.tiles, 1.0 * pass.steps / kLeastSteps), 1.0);
  pass.split(splits);
  const PassTime time = time_of(pass, rates, problem, hardware);
  const double memory = memory_time(query_bytes(problem) + key_bytes(problem), rates);
  return rates.launch + rates.merge * (splits > 1) + overlapped(time.alone(), time.cache, memory);
}

// A backward's preprocess and postprocess, when dQ has no pass of its own.
struct Processing {
  double alone = 0;   // In kernels of their own.
  double beside = 0;  // By spare warps.
  double bytes = 0;   // That those move.
};

inline Processing estimate_processing(const FlashTile& row, const Problem& problem,
                                      bool accumulates, const Hardware& hardware) {
  const double tiles =
      1.0 * problem.batch * problem.heads * ceil_div(problem.query_length, row.queries);
  const double accumulator = accumulates * tiles * row.queries * problem.head_dim * sizeof(float);
  if (row.processes_in_kernel) {
    constexpr double kSquare = 2.2;  // Of 64 queries by 64 columns, each way.
    const double squares = tiles * row.queries / 64 * ceil_div(problem.head_dim, 64);
    return {.beside = kSquare * (1 + accumulates) * squares / hardware.multiprocessors,
            .bytes = 2 * accumulator};
  }
  constexpr double kBytesWorthABlock = 6000, kBytesPerMicrosecond = 3.1e6;
  const double bytes = query_bytes(problem) + 2.5 * accumulator + kBytesWorthABlock * tiles;
  return {.alone = bytes / kBytesPerMicrosecond};
}

inline double estimate_backward(const FlashTile& row, const Problem& problem,
                                const Hardware& hardware) {
  constexpr StartCosts kStart{.mask_pass = 4.4, .clearing = 1.3, .warpgroups = 4.7};
  // Starting a second pass, the postprocess, and fetching the long code of two variants.
  constexpr double kSecondPass = 5.1, kPostprocess = 3.3, kGeneral = 8.5, kDropout = 4;
  // Gradients that leave from registers, at head dim 128: dK and dV, and 64 queries' dQ.
  constexpr double kWriteKeys = 0.13, kWriteQueries = 0.6;
  constexpr double kWaitForKeys = 3;  // Likewise. Small tiles and dropout's long steps hide it.
  const Rates& rates = kBackwardRates;
  const bool is_general = row.key.variant == VariantName::General;
  const bool has_bits = problem.has_mask() && problem.mask.dtype == DType::Bool && !is_general;
  const bool accumulates = !row.splits_dq && problem.key_length > row.keys;
  const double dim = problem.widest_dim() / 128.0;
  const int splits = choose_splits(problem, ceil_div(problem.key_length, row.keys), row.queries,
                                   problem.window.bounded() || has_bits,
                                   hardware.multiprocessors * row.blocks_per_sm);
  const auto pass_with = [&](bool owns_keys, int rows, int columns, double products) {
    TiledPass pass = pass_of(row, problem, owns_keys, rows, columns, products);
    pass.adds_mask &= !has_bits;
    pass.work_extra = row.staging ? 0 : kWriteKeys * dim;
    return pass;
  };

  const double products = 4.0 + row.passes - row.splits_dq;
  TiledPass keys = pass_with(/*owns_keys=*/true, row.keys, row.queries, products / row.passes);
  keys.blocks_per_sm = row.blocks_per_sm;
  if (!row.splits_dq && !(row.staging && accumulates)) {
    keys.step_extra += kWriteQueries * row.queries / 64 * dim / row.passes;
  }
  keys.split(splits);
  if (!row.loads_ahead && row.keys > 64 && !problem.has_dropout()) {
    const double after_first_round = greater(1 - hardware.multiprocessors / keys.tiles, 0.0);
    keys.work_extra += kWaitForKeys * dim * after_first_round;
  }
  keys.tiles *= row.passes, keys.streamed_bytes *= row.passes;
  const PassTime of_keys = time_of(keys, rates, problem, hardware);
  PassTime of_queries;
  Processing processing;
  if (row.splits_dq) {
    const TiledPass queries = pass_with(/*owns_keys=*/false, row.dq_queries, row.dq_keys, 3);
    of_queries = time_of(queries, rates, problem, hardware);
  } else {
    processing = estimate_processing(row, problem, accumulates, hardware);
  }

  const double start = rates.launch + of_keys.code + of_queries.code + processing.alone +
                       time_to_start(row, problem, row.keys, kStart) + rates.merge * (splits > 1) +
                       kSecondPass * (row.passes - 1) + kPostprocess * accumulates +
                       kGeneral * is_general + kDropout * (row.key.variant == VariantName::Dropout);
  const double key_trips = 1.5 + row.passes / 2.0 + row.splits_dq + 4 * (splits > 1);
  const double bytes = 2 * query_bytes(problem) + key_trips * key_bytes(problem) + processing.bytes;
  // Under an edge each of two passes ends unevenly, which lone warpgroups hide worst.
  const double tails = row.splits_dq && row.keys == 64 && problem.window.bounded() ? 1.08 : 1;
  return start + overlapped(tails * (of_keys.alone() + of_queries.alone()), processing.beside,
                            of_keys.cache + of_queries.cache, memory_time(bytes, rates));
}

}  // namespace sdpa_ext::flash
