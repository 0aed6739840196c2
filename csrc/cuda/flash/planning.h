// What the forward's and the backward's plans have in common: the choice of a kernel, and the grid.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>

#include "core/tile_count.h"
#include "cuda/flash/arguments.h"

namespace sdpa_ext::flash {

template <class Kernel>
const Kernel& choose_kernel(std::span<const Kernel> kernels, const Problem& problem,
                            VariantName variant, const Situation& situation,
                            [[maybe_unused]] const char* override_name) {
#ifdef SDPA_EXT_TUNING
  // The tuning command names the candidate to run.
  if (const char* index = std::getenv(override_name)) return kernels[std::atoi(index)];
#endif
  const Kernel* kernel = find_row(kernels, problem, variant, situation);
  if (kernel == nullptr) kernel = find_row(kernels, problem, VariantName::General, situation);
  if (kernel == nullptr) {
    throw std::runtime_error("sdpa_ext: no row of the tuning table serves head dims " +
                             std::to_string(problem.head_dim) + " and " +
                             std::to_string(problem.value_dim));
  }
  return *kernel;
}

// Whether the batch shares a bias that is too large for the cache to hold all its heads.
inline bool batch_shares_bias(const Problem& problem) {
  const int64_t scores = int64_t{problem.heads} * problem.query_length * problem.key_length;
  return problem.has_mask() && problem.mask.batch_stride == 0 && problem.mask.head_stride != 0 &&
         scores > (2 << 20);
}

inline bool tiles_are_uneven(const Problem& problem, const MaskSource& mask) {
  return problem.window.bounded() || problem.is_ragged() || problem.key_lengths != nullptr ||
         mask.summary.cells != nullptr;
}

// Whether blocks take tickets from a counter, and not in strides. Even tiles need one too if they
// are bound by memory, since multiprocessors get unequal shares of its bandwidth.
inline bool counts_tickets(const Problem& problem, const Workload& work) {
  constexpr double kBytesWorthACounter = 192 << 20;
  const double rows = static_cast<double>(problem.heads) * problem.query_length +
                      static_cast<double>(problem.kv_heads) * problem.key_length;
  const double bytes = 2 * rows * problem.batch * (problem.head_dim + problem.value_dim);
  return work.uneven || (problem.key_length <= 256 && bytes >= kBytesWorthACounter);
}

// These two serve the kernels whose blocks own queries: the forward, and dQ's own pass.
inline ForwardArguments forward_arguments(const Problem& problem, const Outputs& outputs,
                                          const MaskSource& mask, int tile_queries, int tile_keys) {
  return {.query = make_tensor_map(problem.query, problem.dtype, problem.head_dim, tile_queries),
          .key = make_tensor_map(problem.key, problem.dtype, problem.head_dim, tile_keys),
          .value = make_tensor_map(problem.value, problem.dtype, problem.value_dim, tile_keys),
          .mask = mask,
          .problem = problem,
          .outputs = outputs,
          .group_size = Divisor(problem.group_size()),
          .splits = Divisor(1)};
}

inline Workload tiles_of_queries(const Problem& problem, const MaskSource& mask, int tile_queries) {
  return {.batch = problem.batch,
          .heads = problem.heads,
          .tiles = ceil_div(problem.query_length, tile_queries),
          .uneven = tiles_are_uneven(problem, mask),
          .last_tile_first = true,
          .heads_outermost = batch_shares_bias(problem)};
}

inline int count_blocks(const Workload& work, int blocks_per_multiprocessor,
                        const Hardware& hardware) {
  const int tickets = checked_tile_count(int64_t{work.batch} * work.heads * work.tiles);
  return lesser(tickets, hardware.multiprocessors * blocks_per_multiprocessor);
}

}  // namespace sdpa_ext::flash
