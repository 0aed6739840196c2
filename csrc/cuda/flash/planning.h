// What the forward's and the backward's plans have in common: the choice of a kernel, and the grid.
#pragma once

#include <climits>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cuda/flash/arguments.h"

namespace sdpa_ext::flash {

// Whether tiles of 64 rows would all run at once.
inline bool is_small(int64_t planes, int rows, const Hardware& hardware) {
  return planes * ceil_div(rows, 64) <= hardware.multiprocessors;
}

template <class Kernel>
const Kernel& choose_kernel(std::span<const Kernel> kernels, const Problem& problem,
                            VariantName variant, bool small,
                            [[maybe_unused]] const char* override_name) {
#ifdef SDPA_EXT_TUNING
  // The tuning command names the candidate to run.
  if (const char* index = std::getenv(override_name)) return kernels[std::atoi(index)];
#endif
  const Kernel* kernel = find_row(kernels, problem, variant, small);
  if (kernel == nullptr) kernel = find_row(kernels, problem, VariantName::General, small);
  if (kernel == nullptr) {
    throw std::runtime_error("sdpa_ext: no row of the tuning table serves head dims " +
                             std::to_string(problem.head_dim) + " and " +
                             std::to_string(problem.value_dim));
  }
  return *kernel;
}

inline int checked_count(int64_t tiles) {
  if (tiles > INT_MAX) {
    throw std::runtime_error(
        "sdpa_ext: the flash kernels take at most 2^31 tiles, but this call has " +
        std::to_string(tiles));
  }
  return static_cast<int>(tiles);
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

inline int count_blocks(const Workload& work, int blocks_per_multiprocessor,
                        const Hardware& hardware) {
  const int tickets = checked_count(int64_t{work.batch} * work.heads * work.tiles);
  return lesser(tickets, hardware.multiprocessors * blocks_per_multiprocessor);
}

}  // namespace sdpa_ext::flash
