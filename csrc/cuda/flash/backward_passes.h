// The short kernels before and after the flash backward kernel.
#pragma once

#include "cuda/flash/arguments.h"

namespace sdpa_ext::flash {

struct Counters {
  uint32_t* data;
  int size;
};

// Zeroes the counters, and prepares the query tiles that the main kernel will not.
void prepare_backward(const BackwardArguments&, Counters, const cuda::Context&);

// Rounds the float sums that are left into the gradients.
void finish_backward(const BackwardArguments&, const cuda::Context&);

}  // namespace sdpa_ext::flash
