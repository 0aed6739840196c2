// The autograd kernels of sdpa_ext::_forward and sdpa_ext::_backward.
#include <ATen/Context.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/library.h>

#include <cmath>

#include "torch/dense.h"

namespace sdpa_ext {
namespace {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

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
  // addcmul multiplies in the wide dtype without a wide copy of either factor.
  Tensor pull = lse.new_zeros({1}).addcmul(inputs.grad_out, inputs.out, -1).sum(-1);
  if (call.is_ragged()) pull = pull.transpose(0, 1);
  if (inputs.grad_lse.defined()) pull = pull.add(inputs.grad_lse);

  const Tensor sinks = call.sinks.to(dtype).unsqueeze(1);
  const Tensor sees_any = lse.ne(-INFINITY);
  const Tensor weights = sinks.sub(lse.where(sees_any, INFINITY)).exp();
  const Tensor terms = weights.mul(pull.where(sees_any, 0));
  return terms.sum_to_size_symint(sinks.sym_sizes()).squeeze(1).to(call.sinks.scalar_type());
}

enum Differentiable { kQuery, kKey, kValue, kMask, kSinks };

// What a node keeps: the call's tensors, then these.
enum Slot { kOut = std::tuple_size_v<decltype(Call().tensors())>, kLse, kStatistics, kRandomState };
constexpr size_t kSlots = kRandomState + 1;

// The backward, as a function of nothing but tensors.
struct Derivative {
  Call options;  // Without its tensors.
  bool mask_needs_grad;
  bool sinks_need_grad;

  variable_list operator()(const variable_list& grads, c10::ArrayRef<Tensor> saved) const {
    if (!grads[0].defined() && !grads[1].defined()) return variable_list(kSinks + 1);
    Call call = options;
    const auto tensors = call.tensors();
    for (size_t slot = 0; slot < tensors.size(); ++slot) *tensors[slot] = saved[slot];
    const Tensor grad_out = grads[0].defined() ? grads[0] : at::zeros_like(saved[kOut]);
    const BackwardInputs inputs{saved[kOut], saved[kStatistics], saved[kRandomState],
                                grad_out,    grads[1],           mask_needs_grad};

    BackwardResults results = dispatch_backward(call, inputs);
    return {std::move(results.query), std::move(results.key), std::move(results.value),
            mask_needs_grad ? std::move(results.mask) : Tensor(),
            sinks_need_grad ? sinks_gradient(call, inputs, saved[kLse]) : Tensor()};
  }
};

// A Node, as in ATen's generated code, because torch.func refuses a C++ autograd::Function.
class AttentionBackward final : public autograd::TraceableFunction {
 public:
  explicit AttentionBackward(const Call& call) : options_(call) {
    set_next_edges(
        autograd::collect_next_edges(call.query, call.key, call.value, call.mask, call.sinks));
    if (at::globalContext().deterministicAlgorithms()) options_.family = Family::Efficient;
    const auto tensors = options_.tensors();
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      saved_[slot] = autograd::SavedVariable(std::exchange(*tensors[slot], {}), false);
    }
  }

  // Once the results have their history.
  void save(const ForwardResults& results, bool has_sinks) {
    saved_[kOut] = autograd::SavedVariable(results.out, true);
    saved_[kStatistics] = autograd::SavedVariable(results.statistics, false);
    saved_[kRandomState] = autograd::SavedVariable(results.random_state, false);
    if (has_sinks) saved_[kLse] = autograd::SavedVariable(results.lse, true);
  }

  std::string name() const override { return "SdpaExtAttentionBackward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
  }

  // Compiled autograd keys its graphs on the options, and traces the derivative.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    for (size_t slot = 0; slot < kSlots; ++slot) {
      key.collect(saved_[slot], slot == kOut || slot == kLse);
    }
    const Window& window = options_.window;
    key.collect(std::vector<int64_t>{options_.max_queries.expect_int(),
                                     options_.max_keys.expect_int(), window.left, window.right,
                                     window.lower_right, static_cast<int64_t>(options_.family)});
    key.collect(options_.dropout_p);
    key.collect(options_.scale);
    key.collect(options_.softcap);
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& proxies) override {
    const auto traced = [derivative = derivative()](const variable_list& grads,
                                                    const std::vector<c10::IValue>& values) {
      variable_list saved;
      for (const c10::IValue& value : values) saved.push_back(value.toTensor());
      return derivative(grads, saved);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(proxies.get_py_compiler(), name(), traced,
                                std::vector<at::TypePtr>(kSlots, at::TensorType::get()),
                                /*is_custom_function=*/true);

    for (autograd::SavedVariable& saved : saved_) proxies.before(saved);
    const std::array<Tensor, kSlots> tensors = unpack();
    const auto metadata = compiled::get_input_metadata(next_edges());
    variable_list results = compiler->call_function(
        proxies.get_py_compiler(), "apply_functional", function, grads,
        std::vector<c10::IValue>(tensors.begin(), tensors.end()),
        compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
    for (autograd::SavedVariable& saved : saved_) proxies.after(saved);
    return results;
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return derivative()(grads, unpack());
  }

  Derivative derivative() const {
    return {options_, task_should_compute_output(kMask), task_should_compute_output(kSinks)};
  }

  std::array<Tensor, kSlots> unpack() {
    const auto self = getptr();
    std::array<Tensor, kSlots> tensors;
    for (size_t slot = 0; slot < kSlots; ++slot) tensors[slot] = saved_[slot].unpack(self);
    return tensors;
  }

  Call options_;  // Its tensors are in `saved_`.
  std::array<autograd::SavedVariable, kSlots> saved_;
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

TORCH_LIBRARY_IMPL(sdpa_ext, Autograd, library) {
  library.impl("_forward", kForwardKernel<autograd_forward>);
  library.impl("_backward", kBackwardKernel<autograd_backward>);
}

}  // namespace sdpa_ext
