// What the entry points hand to the passes, which are compiled apart.
#pragma once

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

}  // namespace sdpa_ext::cuda::efficient
