// The passes through memory before and after the flash backward kernel.
#pragma once

#include "cuda/flash/arguments.h"

namespace sdpa_ext::flash {

// Fills the query blocks' terms, and zeroes their sums and the queue's counters.
void prepare_backward(const BackwardArguments&, const Outputs&, const cuda::Context&);

// Turns whichever float sums the kernel added to into gradients.
void finish_backward(const BackwardArguments&, const cuda::Context&);

}  // namespace sdpa_ext::flash
