// The real and the fake kernels of sdpa_ext::_forward and sdpa_ext::_backward.
#include <torch/library.h>

#include "torch/execute.h"
#include "torch/results.h"

namespace sdpa_ext {
namespace {

ForwardResults fake_forward(const Call& call) { return allocate_results(call, check_call(call)); }

BackwardResults fake_backward(const Call& call, const BackwardInputs& inputs) {
  check_backward_inputs(call, check_call(call), inputs);
  return allocate_gradients(call, inputs.mask_needs_grad);
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_ext, CompositeExplicitAutograd, library) {
  library.impl("_forward", kForwardKernel<execute_forward>);
  library.impl("_backward", kBackwardKernel<execute_backward>);
}

TORCH_LIBRARY_IMPL(sdpa_ext, Meta, library) {
  library.impl("_forward", kForwardKernel<fake_forward>);
  library.impl("_backward", kBackwardKernel<fake_backward>);
}

}  // namespace sdpa_ext
