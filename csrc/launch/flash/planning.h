// What the forward's and the backward's plans have in common: the choice of a kernel, and the grid.
#pragma once

#include <cstdlib>
#include <string>

#include "device/sm90/forward/arguments.h"
#include "launch/flash/tensor_map.h"
#include "launch/kernels.h"
#include "launch/rows.h"
#include "plan/schedule.h"
#include "plan/tile_count.h"

namespace sdpa_ext::flash {

// find(variant) gives the best of `rows` for a variant, or null. A general row serves any.
template <class Row, class Find>
const Row& choose_row([[maybe_unused]] std::span<const Row> rows, const Problem& problem,
                      VariantName variant, [[maybe_unused]] const char* override_name,
                      const cuda::Context& context, Find find) {
#ifdef SDPA_EXT_TUNING
  // The tuning command names the candidate to run.
  if (const char* index = std::getenv(override_name)) return rows[std::atoi(index)];
#endif
  if (context.tabulated_mod != nullptr) variant = VariantName::Bits;
  const Row* row = find(context.mod != nullptr ? VariantName::Mod : variant);
  if (const Row* other = variant == VariantName::Bits ? find(VariantName::Bias) : nullptr) {
    if (row == nullptr || other->key.waste() < row->key.waste()) row = other;
  }
  // The general rows have smaller tiles, which leave a mod more registers.
  constexpr int kTolerableSpill = 320;
  if (row != nullptr && context.mod != nullptr && row->spilled_bytes(context) > kTolerableSpill) {
    const Row* smaller = find(VariantName::General);
    if (smaller != nullptr && smaller->spilled_bytes(context) < row->spilled_bytes(context))
      row = smaller;
  }
  if (row == nullptr) row = find(VariantName::General);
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

constexpr double kBytesWorthACounter = 192 << 20;

// Whether blocks take work tiles from a counter, and not in strides. Even tiles need one too if
// they are bound by memory, since multiprocessors get unequal shares of its bandwidth.
inline bool schedules_dynamically(const Problem& problem, const Workload& work) {
  const double rows = static_cast<double>(problem.heads) * problem.query_length +
                      static_cast<double>(problem.kv_heads) * problem.key_length;
  const double bytes = 2 * rows * problem.batch * (problem.head_dim + problem.value_dim);
  return work.uneven || (problem.key_length <= 256 && bytes >= kBytesWorthACounter);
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
          .last_tile_first = true,
          .heads_outermost = batch_shares_bias(problem)};
}

inline int count_blocks(const Workload& work, int blocks_per_sm, const Hardware& hardware) {
  const int work_tiles = checked_tile_count(int64_t{work.batch} * work.heads * work.tiles);
  return lesser(work_tiles, hardware.multiprocessors * blocks_per_sm);
}

}  // namespace sdpa_ext::flash
