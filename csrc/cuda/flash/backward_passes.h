// The kernels before and after the flash backward kernel.
#pragma once

#include "cuda/flash/arguments.h"

namespace sdpa_ext::flash {

// Each pass of a backward takes its tickets from a counter of its own. The last is for dQ's.
constexpr int kMostPasses = 3;

struct Counters {
  uint32_t* data;
  int size;
};

// Zeroes the counters, and prepares the query tiles that the main kernel will not.
void prepare_backward(const BackwardArguments&, Counters, const cuda::Context&);

// In its place, for a row that has this kernel: computes dQ and the row terms.
void run_grad_query_pass(const CompiledKernel<GradQueryArguments>&, const BackwardArguments&,
                         const cuda::Context&);

// Rounds the float sums that are left into the gradients.
void finish_backward(const BackwardArguments&, const cuda::Context&);

}  // namespace sdpa_ext::flash
