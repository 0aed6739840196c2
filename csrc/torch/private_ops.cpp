// The kernels of sdpa_ext::_forward and sdpa_ext::_backward: real, fake and autograd.
#include <ATen/Context.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <cmath>

#include "torch/dense.h"
#include "torch/execute.h"
#include "torch/results.h"

namespace sdpa_ext {
namespace {

namespace autograd = torch::autograd;

ForwardResults fake_forward(const Call& call) { return allocate_results(call, check_call(call)); }

BackwardResults fake_backward(const Call& call, const BackwardInputs& inputs) {
  check_backward_inputs(call, check_call(call), inputs);
  return allocate_gradients(call, inputs.mask_needs_grad);
}

using TensorPointers = std::initializer_list<const Tensor*>;

bool any_requires_grad(TensorPointers tensors) {
  return at::GradMode::is_enabled() && std::any_of(tensors.begin(), tensors.end(), [](auto tensor) {
           return tensor->defined() && tensor->requires_grad();
         });
}

bool any_has_tangent(TensorPointers tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](auto tensor) {
    return tensor->defined() && tensor->_fw_grad(/*level=*/0).defined();
  });
}

// A sink is a score whose value is 0, so its gradient is weight * (grad_lse - grad_out . out).
Tensor sinks_gradient(const Call& call, const BackwardInputs& inputs, const Tensor& lse) {
  const at::ScalarType dtype = lse.scalar_type();
  Tensor pull = inputs.grad_out.to(dtype).mul(inputs.out).sum(-1).neg();
  if (call.is_ragged()) pull = pull.transpose(0, 1);
  if (inputs.grad_lse.defined()) pull = pull.add(inputs.grad_lse);

  const Tensor sinks = call.sinks.to(dtype).unsqueeze(1);
  const Tensor sees_any = lse.ne(-INFINITY);
  const Tensor weights = sinks.sub(lse.where(sees_any, INFINITY)).exp();
  const Tensor terms = weights.mul(pull.where(sees_any, 0));
  return terms.sum_to_size_symint(sinks.sym_sizes()).squeeze(1).to(call.sinks.scalar_type());
}

// A Node, as in ATen's generated code, because torch.func refuses a C++ autograd::Function.
class AttentionBackward final : public autograd::TraceableFunction {
 public:
  enum Input { kQuery, kKey, kValue, kMask, kSinks };

  explicit AttentionBackward(const Call& call) : options_(call) {
    set_next_edges(
        autograd::collect_next_edges(call.query, call.key, call.value, call.mask, call.sinks));
    if (at::globalContext().deterministicAlgorithms()) options_.family = Family::Efficient;
    const auto tensors = options_.tensors();
    for (size_t index = 0; index < tensors.size(); ++index) {
      inputs_[index] = autograd::SavedVariable(std::exchange(*tensors[index], {}), false);
    }
  }

  // Once the results have their history.
  void save(const ForwardResults& results, bool has_sinks) {
    out_ = autograd::SavedVariable(results.out, true);
    statistics_ = autograd::SavedVariable(results.statistics, false);
    random_state_ = autograd::SavedVariable(results.random_state, false);
    if (has_sinks) lse_ = autograd::SavedVariable(results.lse, true);
  }

  std::string name() const override { return "SdpaExtAttentionBackward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (autograd::SavedVariable& input : inputs_) input.reset_data();
    for (autograd::SavedVariable* saved : {&out_, &lse_, &statistics_, &random_state_}) {
      saved->reset_data();
    }
  }

 private:
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!grads[0].defined() && !grads[1].defined()) return autograd::variable_list(kSinks + 1);

    Call call = options_;
    const auto tensors = call.tensors();
    for (size_t index = 0; index < tensors.size(); ++index)
      *tensors[index] = inputs_[index].unpack();
    const Tensor out = out_.unpack(getptr());
    const BackwardInputs inputs{out,
                                statistics_.unpack(),
                                random_state_.unpack(),
                                grads[0].defined() ? grads[0] : at::zeros_like(out),
                                grads[1],
                                task_should_compute_output(kMask)};

    BackwardResults results = dispatch_backward(call, inputs);
    return {std::move(results.query), std::move(results.key), std::move(results.value),
            inputs.mask_needs_grad ? std::move(results.mask) : Tensor(),
            task_should_compute_output(kSinks) ? sinks_gradient(call, inputs, lse_.unpack(getptr()))
                                               : Tensor()};
  }

  Call options_;  // Its tensors are in `inputs_`.
  std::array<autograd::SavedVariable, std::tuple_size_v<decltype(Call().tensors())>> inputs_;
  autograd::SavedVariable out_, lse_, statistics_, random_state_;
};

// Nodes are held by shared_ptr in older releases of PyTorch, and by intrusive_ptr in newer ones.
template <class Node = AttentionBackward>
auto make_node(const Call& call) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(call);
  } else {
    // deleteNode frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(call), [](auto* node) { deleteNode(node); });
  }
}

ForwardResults forward_below_autograd(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch_forward(call);
}

ForwardResults autograd_forward(const Call& call) {
  TORCH_CHECK(!any_requires_grad({&call.alibi_slopes}),
              "sdpa_ext: alibi_slopes has no gradient, but requires one; detach it, or pass a "
              "learned bias as attn_mask");
  if (any_has_tangent(
          {&call.query, &call.key, &call.value, &call.mask, &call.sinks, &call.alibi_slopes})) {
    return dense_forward(call);
  }
  ForwardResults results = forward_below_autograd(call);
  if (any_requires_grad({&call.query, &call.key, &call.value, &call.mask, &call.sinks})) {
    const auto node = make_node(call);
    autograd::set_history(results.out, node);
    autograd::set_history(results.lse, node);
    node->save(results, call.sinks.defined());
  }
  return results;
}

BackwardResults autograd_backward(const Call& call, const BackwardInputs& inputs) {
  const TensorPointers differentiable = {&call.query, &call.key,        &call.value,     &call.mask,
                                         &call.sinks, &inputs.grad_out, &inputs.grad_lse};
  if (any_requires_grad(differentiable) || any_has_tangent(differentiable)) {
    return dense_backward(call, inputs);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return dispatch_backward(call, inputs);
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

TORCH_LIBRARY_IMPL(sdpa_ext, Autograd, library) {
  library.impl("_forward", kForwardKernel<autograd_forward>);
  library.impl("_backward", kBackwardKernel<autograd_backward>);
}

}  // namespace sdpa_ext
