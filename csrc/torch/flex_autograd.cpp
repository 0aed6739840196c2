// The autograd kernels of sdpa_ext::_flex_forward and sdpa_ext::_flex_backward.
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "torch/flex_call.h"

namespace sdpa_ext {

namespace autograd = torch::autograd;

// Outside the unnamed namespace, since its name is what `grad_fn` shows.
struct FlexAttention : autograd::Function<FlexAttention> {
  static constexpr bool is_traceable = true;

  // The saved tensors are these, then the captured ones, then the block lists.
  enum Slot { kQuery, kKey, kValue, kOut, kStatistics, kCaptured };

  // Autograd must see the differentiable tensors as arguments, though `call` has them too. It is
  // shown only the differentiable results, since compiled autograd refuses a mark on the others.
  static autograd::variable_list forward(autograd::AutogradContext* context, const Tensor& query,
                                         const Tensor& key, const Tensor& value,
                                         at::TensorList captured, const FlexCall* call,
                                         bool return_max, FourTensors* results) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    *results = dispatch_flex_forward(*call, return_max);
    const auto& [out, lse, statistics, max_scores] = *results;
    context->set_materialize_grads(false);

    autograd::variable_list saved{query, key, value, out, statistics};
    saved.insert(saved.end(), captured.begin(), captured.end());
    saved.insert(saved.end(), call->block_lists.begin(), call->block_lists.end());
    context->save_for_backward(std::move(saved));
    context->saved_data = {{"program", call->program},     {"integers", call->integers},
                           {"reals", call->reals},         {"query_block", call->query_block},
                           {"key_block", call->key_block}, {"scale", call->scale},
                           {"family", call->family}};
    return {out, lse};
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& grads) {
    auto& data = context->saved_data;
    const std::string_view text = data["program"].toStringView();
    const jit::ModProgram& program = jit::ModProgram::of(text);
    const size_t count = program.tensors.size();
    autograd::variable_list results(3 + count + 3);
    if (!grads[0].defined() && !grads[1].defined()) return results;

    const autograd::variable_list saved = context->get_saved_variables();
    const std::vector<c10::SymInt> integers = data["integers"].toSymIntVector();
    const std::vector<double> reals = data["reals"].toDoubleVector();
    const FlexCall call{saved[kQuery],
                        saved[kKey],
                        saved[kValue],
                        text,
                        at::TensorList(saved).slice(kCaptured, count),
                        integers,
                        reals,
                        at::TensorList(saved).slice(kCaptured + count),
                        data["query_block"].toSymInt(),
                        data["key_block"].toSymInt(),
                        data["scale"].toOptional<double>(),
                        data["family"].toStringView()};
    std::vector<int64_t> differentiated;
    for (size_t index = 0; index < count; ++index) {
      if (context->needs_input_grad(3 + index) && program.has_gradient(index)) {
        differentiated.push_back(index);
      }
    }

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

namespace {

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

FourTensors autograd_forward(const FlexCall& call, bool return_max) {
  if (!is_differentiated(call.query) && !is_differentiated(call.key) &&
      !is_differentiated(call.value) && std::ranges::none_of(call.captured, is_differentiated)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return dispatch_flex_forward(call, return_max);
  }
  for (const Tensor* tensor : {&call.query, &call.key, &call.value}) refuse_other_modes(*tensor);
  std::ranges::for_each(call.captured, refuse_other_modes);
  FourTensors all;
  const autograd::variable_list differentiable = FlexAttention::apply(
      call.query, call.key, call.value, call.captured, &call, return_max, &all);
  return {differentiable[0], differentiable[1], std::get<2>(all), std::get<3>(all)};
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_ext, Autograd, library) {
  library.impl("_flex_forward", kFlexKernel<autograd_forward>);
  library.impl("_flex_backward", autograd::autogradNotImplementedFallback());
}

}  // namespace sdpa_ext
