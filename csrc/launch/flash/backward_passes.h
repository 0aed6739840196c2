// The kernels before and after the flash backward kernel.
#pragma once

#include "device/sm90/backward/arguments.h"
#include "launch/kernels.h"
#include "launch/rows.h"

namespace sdpa_ext::flash {

// Each pass of a backward takes its work tiles from a counter of its own. The last is for dQ's.
constexpr int kMostPasses = 3;

// Zeroes the counters, and preprocesses the query tiles that the main kernel will not.
void preprocess_backward(const ProcessArguments&, Counters, const cuda::Context&);

// In its place, for a row that has this kernel: computes dQ and the LSE and delta.
void run_grad_query_pass(const cuda::FlashRow&, const BackwardArguments&, const SplitQueries&,
                         cuda::Context&);

// Follows the main kernel, for a row that has this one: computes a broadcast bias's `gradient`.
void run_grad_bias_pass(const cuda::FlashRow&, const BackwardArguments&,
                        const ScoreTensor& gradient, cuda::Context&);

// Rounds the accumulators that are left into the gradients.
void postprocess_backward(const BackwardArguments&, const cuda::Context&);

}  // namespace sdpa_ext::flash
