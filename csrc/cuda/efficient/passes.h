// What the entry points hand to the passes, which are compiled apart.
#pragma once

#include <climits>
#include <stdexcept>
#include <string>

#include "cuda/efficient/config.h"
#include "cuda/kernels.h"

namespace sdpa_ext::cuda::efficient {

struct Arguments {
  Problem problem;
  MaskSummary summary;
  Outputs outputs;
  Gradients gradients;          // Of a backward.
  QueryTerms* terms = nullptr;  // Of a backward, by Problem::row_index.
};

// Runs the first configuration in the table that serves the problem on this device.
template <Pass kPass, class Element>
void run_pass(const Arguments&, Context&);

// Grids are flat, since only a grid's first dim may pass 65535.
inline unsigned checked_block_count(int64_t blocks) {
  if (blocks <= INT_MAX) return static_cast<unsigned>(blocks);
  throw std::runtime_error("sdpa_ext: batch, heads and length come to " + std::to_string(blocks) +
                           " tiles, and at most " + std::to_string(INT_MAX) + " fit a launch");
}

}  // namespace sdpa_ext::cuda::efficient
