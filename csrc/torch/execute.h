// The way of every call: check the arguments, normalise them, select a kernel, launch it.
#pragma once

#include "torch/normalize.h"

namespace sdpa_ext {

ForwardResults execute_forward(const Call&);
BackwardResults execute_backward(const Call&, const BackwardInputs&);

// What execute_forward would select and copy.
Selection explain_forward(const Call&, CopyLog& copies);

}  // namespace sdpa_ext
