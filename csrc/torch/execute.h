// The way of every call: check the arguments, normalise them, select a kernel, launch it.
#pragma once

#include "torch/normalize.h"

namespace sdpa_ext {

ForwardResults execute_forward(const Call&);
BackwardResults execute_backward(const Call&, const BackwardInputs&);

// The same on checked arguments, into allocated results. portable/attention.h says what a kernel
// does with tangents. A forward reads the results' random state, unless it `draws` it.
void run_forward(const Call&, const Shape&, const Problem&, const ForwardResults&,
                 const Tangents* = nullptr, bool draws = false);
BackwardResults run_backward(const Call&, const Shape&, const Problem&, const BackwardInputs&,
                             const Tangents* = nullptr);

// What execute_forward would select and copy.
Selection explain_forward(const Call&, CopyLog& copies);

}  // namespace sdpa_ext
