// The real and the fake kernels of sdpa_ext::_forward, _backward, _jvp and _hvp.
#include <torch/library.h>

#include "torch/execute.h"
#include "torch/execute_tangents.h"
#include "torch/results.h"

namespace sdpa_ext {
namespace {

BackwardResults fake_backward(const Call& call, const BackwardInputs& inputs) {
  check_backward_inputs(call, check_call(call), inputs);
  return allocate_gradients(call, inputs.mask_needs_grad);
}

JvpResults fake_jvp(const Call& call, const JvpInputs& inputs) {
  const Shape shape = check_call(call);
  check_jvp_inputs(call, inputs);
  return allocate_jvp_results(call, shape);
}

HvpResults fake_hvp(const Call& call, const HvpInputs& inputs) {
  const Shape shape = check_call(call);
  check_hvp_inputs(call, shape, inputs);
  return allocate_hvp_results(call, shape, inputs.mask_needs_grad);
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_ext, CompositeExplicitAutograd, library) {
  library.impl("_forward", kForwardKernel<execute_forward>);
  library.impl("_backward", kBackwardKernel<execute_backward>);
  library.impl("_jvp", kJvpKernel<execute_jvp>);
  library.impl("_hvp", kHvpKernel<execute_hvp>);
}

TORCH_LIBRARY_IMPL(sdpa_ext, Meta, library) {
  library.impl("_forward", kForwardKernel<fake_results>);
  library.impl("_backward", kBackwardKernel<fake_backward>);
  library.impl("_jvp", kJvpKernel<fake_jvp>);
  library.impl("_hvp", kHvpKernel<fake_hvp>);
}

}  // namespace sdpa_ext
