// The autograd kernels of sdpa_ext::_flex_forward and sdpa_ext::_flex_backward.
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "torch/flex_call.h"
#include "torch/node_support.h"

namespace sdpa_ext {
namespace {

// The derivative of _flex_forward, with the call's arguments that are no tensors.
struct OfFlex {
  // The saved tensors are these, then the captured ones, then the block lists.
  enum Slot { kOut, kStatistics, kQuery, kKey, kValue, kCaptured };

  std::string program, family;
  c10::SmallVector<c10::SymInt, 8> integers;
  c10::SmallVector<double, 4> reals;
  c10::SymInt query_block, key_block;
  std::optional<double> scale;
  std::vector<int64_t> differentiated;  // Among the captured tensors.

  variable_list operator()(const variable_list& grads, at::TensorList saved) const {
    const size_t count = jit::ModProgram::of(program).tensors.size();
    variable_list results(3 + count);
    if (!grads[0].defined() && !grads[1].defined()) return results;
    const FlexCall call{saved[kQuery],
                        saved[kKey],
                        saved[kValue],
                        program,
                        saved.slice(kCaptured, count),
                        integers,
                        reals,
                        saved.slice(kCaptured + count),
                        query_block,
                        key_block,
                        scale,
                        family};
    const std::vector<Tensor> gradients = dispatch_flex_backward(
        call, saved[kOut], saved[kStatistics],
        grads[0].defined() ? grads[0] : at::zeros_like(saved[kOut]),
        grads[1].defined() ? OptionalTensor(grads[1]) : std::nullopt, differentiated);
    std::copy_n(gradients.begin(), 3, results.begin());
    for (size_t index = 0; index < differentiated.size(); ++index) {
      results[3 + differentiated[index]] = gradients[3 + index];
    }
    return results;
  }
};

// A Node, since an autograd::Function takes microseconds more.
class FlexNode final : public autograd::TraceableFunction {
 public:
  explicit FlexNode(const FlexCall& call)
      : options_{std::string(call.program),
                 std::string(call.family),
                 {call.integers.begin(), call.integers.end()},
                 {call.reals.begin(), call.reals.end()},
                 call.query_block,
                 call.key_block,
                 call.scale} {
    set_next_edges(autograd::collect_next_edges(call.query, call.key, call.value, call.captured));
  }

  // `out` must have its history first.
  void save(const FlexCall& call, const Tensor& out, const Tensor& statistics) {
    saved_.reserve(OfFlex::kCaptured + call.captured.size() + call.block_lists.size());
    const auto add = [&](const Tensor& x) {
      saved_.emplace_back(x, saved_.size() == OfFlex::kOut);
    };
    for (const Tensor* x : {&out, &statistics, &call.query, &call.key, &call.value}) add(*x);
    std::ranges::for_each(call.captured, add);
    std::ranges::for_each(call.block_lists, add);
  }

  std::string name() const override { return "SdpaExtFlexAttentionBackward"; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
  }

  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(saved_.size());
    for (const autograd::SavedVariable& saved : saved_) {
      key.collect(saved, &saved == &saved_[OfFlex::kOut]);
    }
    key.collect(options_.program);
    key.collect(options_.family);
    for (const c10::SymInt& number : options_.integers) key.collect(number.expect_int());
    for (const double number : options_.reals) key.collect(number);
    key.collect(options_.query_block.expect_int());
    key.collect(options_.key_block.expect_int());
    key.collect(options_.scale);
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& proxies) override {
    return trace_derivative(*this, derivative(), saved_, [&] { return unpack(); }, grads, proxies);
  }

 private:
  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return derivative()(grads, unpack());
  }

  OfFlex derivative() const {
    OfFlex derivative = options_;
    const jit::ModProgram& program = jit::ModProgram::of(options_.program);
    for (size_t index = 0; index < program.tensors.size(); ++index) {
      if (task_should_compute_output(3 + index) && program.has_gradient(index)) {
        derivative.differentiated.push_back(index);
      }
    }
    return derivative;
  }

  variable_list unpack() {
    const auto self = getptr();
    variable_list tensors;
    for (const autograd::SavedVariable& saved : saved_) tensors.push_back(saved.unpack(self));
    return tensors;
  }

  OfFlex options_;
  std::vector<autograd::SavedVariable> saved_;
};

bool is_differentiated(const Tensor& tensor) {
  return (at::GradMode::is_enabled() && tensor.requires_grad()) ||
         tensor._fw_grad(/*level=*/0).defined();
}

void refuse_other_modes(const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor._fw_grad(/*level=*/0).defined() &&
                                  !tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper),
                              "sdpa_ext: flex_attention has no forward-mode derivative, and no "
                              "rule for torch.func; sdpa_ext.attention has both");
}

FourTensors below_autograd(const FlexCall& call, bool return_max) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return dispatch_flex_forward(call, return_max);
}

FourTensors autograd_forward(const FlexCall& call, bool return_max) {
  if (!is_differentiated(call.query) && !is_differentiated(call.key) &&
      !is_differentiated(call.value) && std::ranges::none_of(call.captured, is_differentiated)) {
    return below_autograd(call, return_max);
  }
  for (const Tensor* tensor : {&call.query, &call.key, &call.value}) refuse_other_modes(*tensor);
  std::ranges::for_each(call.captured, refuse_other_modes);
  FourTensors results = below_autograd(call, return_max);
  const auto& [out, lse, statistics, max_scores] = results;
  const auto node = new_node<FlexNode>(call);
  autograd::set_history(out, node);
  autograd::set_history(lse, node);
  node->save(call, out, statistics);
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_ext, Autograd, library) {
  library.impl("_flex_forward", kFlexKernel<autograd_forward>);
  library.impl("_flex_backward", autograd::autogradNotImplementedFallback());
}

}  // namespace sdpa_ext
