// The shapes and strides of results. Real and fake kernels both allocate here, and so agree.
#pragma once

#include "torch/arguments.h"

namespace sdpa_ext {

// Uninitialised.
// at::empty, but for the current GPU it goes straight to the allocator. That is quicker, and in
// deterministic mode spares a pass that would fill the tensor with NaN.
Tensor uninitialized(c10::SymIntArrayRef sizes, const at::TensorOptions&);

ForwardResults allocate_results(const Call&, const Shape&);
inline ForwardResults fake_results(const Call& call) {
  return allocate_results(call, check_call(call));
}
BackwardResults allocate_gradients(const Call&, bool mask_needs_grad);
JvpResults allocate_jvp_results(const Call&, const Shape&);
HvpResults allocate_hvp_results(const Call&, const Shape&, bool mask_needs_grad);

}  // namespace sdpa_ext
