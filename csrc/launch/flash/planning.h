// What the forward's and the backward's plans have in common: the choice of a kernel, and the grid.
#pragma once

#include <string>

#include "device/sm90/forward/arguments.h"
#include "launch/flash/tensor_map.h"
#include "launch/kernels.h"
#include "launch/rows.h"
#include "launch/scratch.h"
#include "plan/flash_choice.h"
#include "plan/schedule.h"
#include "plan/tile_count.h"

namespace sdpa_ext::flash {

// find(variant) gives the row that plan/flash_choice.h chooses, or null.
template <class Find>
const cuda::FlashRow& choose_row(const Problem& problem, VariantName variant,
                                 const cuda::Context& context, Find find) {
  if (context.tabulated_mod != nullptr) variant = VariantName::Bits;
  const cuda::FlashRow* row = find(context.mod != nullptr ? VariantName::Mod : variant);
  // The general rows have smaller tiles, which leave a mod more registers.
  constexpr int kTolerableSpill = 320;
  if (row != nullptr && context.mod != nullptr && row->spilled_bytes(context) > kTolerableSpill) {
    const cuda::FlashRow* smaller = find(VariantName::General);
    if (smaller != nullptr && smaller->spilled_bytes(context) < row->spilled_bytes(context))
      row = smaller;
  }
  if (row == nullptr) {
    throw cuda::FlashRefused("no row of the tuning table serves this dtype at head dims " +
                             std::to_string(problem.head_dim) + " and " +
                             std::to_string(problem.value_dim));
  }
  return *row;
}

// Whether the batch shares a bias that is too large for the cache to hold all its heads.
inline bool batch_shares_bias(const Problem& problem) {
  const int64_t scores = int64_t{problem.heads} * problem.query_length * problem.key_length;
  return problem.has_mask() && problem.mask.batch_stride == 0 && problem.mask.head_stride != 0 &&
         scores > (2 << 20);
}

inline bool batch_heads_differ(const Problem& problem, const MaskSource& mask) {
  return problem.is_ragged() || problem.key_lengths != nullptr || mask.skips_tiles();
}

inline bool tiles_are_uneven(const Problem& problem, const MaskSource& mask) {
  return problem.window.bounded() || batch_heads_differ(problem, mask);
}

// Whether only the device learns how long each tile takes. That holds for even tiles too if they
// are bound by memory, since multiprocessors get unequal shares of its bandwidth.
inline bool tiles_are_unforeseen(const Problem& problem, const MaskSource& mask) {
  constexpr double kBytesWorthACounter = 128 << 20;
  const double bytes = 2 * (query_bytes(problem) + key_bytes(problem)) / size_of(problem.dtype);
  return batch_heads_differ(problem, mask) || streams_mask(problem) ||
         (problem.key_length <= 256 && bytes >= kBytesWorthACounter);
}

// These two serve the kernels whose blocks own queries: the forward, and dQ's own pass. split_keys
// must follow.
inline ForwardArguments forward_arguments(const Problem& problem, const Outputs& outputs,
                                          const MaskSource& mask, int tile_queries, int tile_keys) {
  const auto streamed = [&](const RowTensor& rows, int dim) {
    return size_of(problem.dtype) == 2 ? make_tensor_map(rows, problem.dtype, dim, tile_keys)
                                       : TensorMap{};
  };
  return {.query = make_tensor_map(problem.query, problem.dtype, problem.head_dim, tile_queries),
          .key = streamed(problem.key, problem.head_dim),
          .value = streamed(problem.value, problem.value_dim),
          .mask = mask,
          .problem = problem,
          .outputs = outputs,
          .group_size = Divisor(problem.group_size()),
          .splits = Divisor(1)};
}

inline Workload tiles_of_queries(const Problem& problem, const MaskSource& mask, int tile_queries) {
  const int tiles = ceil_div(problem.query_length, tile_queries);
  return {.batch = problem.batch,
          .heads = problem.heads,
          .tiles = tiles,
          .uneven = tiles > 1 ? tiles_are_uneven(problem, mask) : batch_heads_differ(problem, mask),
          .unforeseen = tiles_are_unforeseen(problem, mask),
          .last_tile_first = true,
          .heads_outermost = batch_shares_bias(problem)};
}

inline int count_blocks(const Workload& work, int blocks_per_sm, const Hardware& hardware) {
  const int work_tiles = checked_tile_count(int64_t{work.batch} * work.heads * work.tiles);
  return lesser(work_tiles, hardware.multiprocessors * blocks_per_sm);
}

inline WorkQueue plan_queue(const Workload& work, int blocks, cuda::Context& context) {
  return {plan_schedule(work, blocks),
          needs_counter(work, blocks) ? cuda::allocate_zeros<uint32_t>(1, context) : nullptr};
}

}  // namespace sdpa_ext::flash
