// The autograd kernels of the private ops, for reverse and forward mode.
#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "torch/dense.h"
#include "torch/node.h"

namespace sdpa_ext {
namespace {

bool needs_grad(const Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); }

const Tensor& tangent_of(const Tensor& tensor) {
  return tensor.defined() ? tensor._fw_grad(/*level=*/0) : tensor;
}

bool has_tangent(const Tensor& tensor) { return tangent_of(tensor).defined(); }

// Tests a tensor, or the differentiable ones of a Call or of Tangents until one passes.
template <auto kTest, class Holder>
bool holds_for(const Holder& holder) {
  if constexpr (std::is_same_v<Holder, Tensor>) {
    return kTest(holder);
  } else {
    return kTest(holder.query) || kTest(holder.key) || kTest(holder.value) || kTest(holder.mask) ||
           kTest(holder.sinks);
  }
}

bool any_needs_grad(const auto&... holders) {
  return at::GradMode::is_enabled() && (holds_for<needs_grad>(holders) || ...);
}

bool any_has_tangent(const auto&... holders) { return (holds_for<has_tangent>(holders) || ...); }

Tensor primal_of(const Tensor& tensor) {
  return has_tangent(tensor) ? tensor._fw_primal(/*level=*/0) : tensor;
}

Call primal_of(Call call) {
  for (Tensor* tensor : call.tensors()) *tensor = primal_of(*tensor);
  return call;
}

Tangents tangents_of(const Call& call) {
  return {tangent_of(call.query), tangent_of(call.key), tangent_of(call.value),
          tangent_of(call.mask), tangent_of(call.sinks)};
}

void set_tangent(const Tensor& result, const Tensor& tangent) {
  result._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

// The vmap inside torch.autograd.functional would batch the primal results along with the tangents.
bool is_legacy_batched(const Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(c10::DispatchKey::Batched);
}

// The kernels differentiate no per-head option but the sinks. Refuses a gradient for any other, and
// says whether one has a tangent, which only the formula can follow.
bool has_other_tangent(const Call& call) {
  bool found = false;
  for_each_option(
      [&](auto option, const auto& given) {
        if constexpr (option.kKind == OptionKind::PerHead) {
          if (&given == &call.sinks) return;
          TORCH_CHECK(
              !any_needs_grad(given), "sdpa_ext: ", option.name,
              " has no gradient, but requires one; detach it, or pass a learned bias as attn_mask");
          found |= has_tangent(given);
        }
      },
      call);
  return found;
}

Tensor draw_random_state(const Call& call) {
  const at::TensorOptions options = call.query.options().dtype(at::kLong);
  return call.dropout_p > 0 ? at::randint(INT64_MAX, {2}, options) : at::empty({0}, options);
}

template <auto kDispatch>
auto below_autograd(const Call& call, const auto&... inputs) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return kDispatch(call, inputs...);
}

template <class Of>
auto make_node_with_tangents(const Call& call, const JvpInputs& inputs, const Tensor& grad_out = {},
                             const Tensor& grad_lse = {}) {
  const auto& [query, key, value, mask, sinks, out, lse, fused] = inputs.tangents;
  const auto node = make_node<Of>(call, grad_out, grad_lse, query, key, value, mask, sinks);
  size_t slot = kRandomState;
  for (const Tensor* tensor :
       {&inputs.random_state, &grad_out, &grad_lse, &query, &key, &value, &mask, &sinks}) {
    node->save(slot++, *tensor);
  }
  return node;
}

// Gives a forward's results their history. `finish` runs before they are saved, so that any
// tangents that it gives them are saved too.
void record_forward(const Call& call, const ForwardResults& results, auto finish) {
  if (!any_needs_grad(call)) return finish();
  const auto node = make_node<OfForward>(call);
  autograd::set_history(results.out, node);
  autograd::set_history(results.lse, node);
  finish();
  node->save(kOut, results.out);
  node->save(kStatistics, results.statistics);
  node->save(kRandomState, results.random_state);
  if (call.sinks.defined()) node->save(kLse, results.lse);
}

// Counts the JVPs whose results a node has saved, at whichever level of torch.func.
thread_local uint64_t saved_jvps = 0;

// With `makes_duals`, the tangents are the call's own, and the results get theirs.
JvpResults run_jvp(const Call& call, const JvpInputs& inputs, bool makes_duals) {
  const Call primal = primal_of(call);
  const JvpResults results = below_autograd<dispatch_jvp>(primal, inputs);
  record_forward(call, {results.out, results.lse, results.statistics, inputs.random_state}, [&] {
    if (any_needs_grad(call, inputs.tangents)) {
      ++saved_jvps;
      const auto node = make_node_with_tangents<OfJvp>(primal, inputs);
      autograd::set_history(results.tangent_out, node);
      autograd::set_history(results.tangent_lse, node);
      node->save(kOut, results.out);
      node->save(kLse, results.lse);
      node->save(kStatistics, results.statistics);
    }
    if (!makes_duals) return;
    set_tangent(results.out, results.tangent_out);
    set_tangent(results.lse, results.tangent_lse);
  });
  return results;
}

ForwardResults autograd_forward(const Call& call) {
  if (has_other_tangent(call)) return dense_forward(call, draw_random_state(call));
  if (any_has_tangent(call)) {
    const JvpInputs inputs{draw_random_state(call), tangents_of(call)};
    if (holds_for<is_legacy_batched>(inputs.tangents)) {
      return dense_forward(call, inputs.random_state);
    }
    const uint64_t saved_before = saved_jvps;
    const JvpResults results = run_jvp(call, inputs, /*makes_duals=*/true);
    // As with MATH, the only stock backend with forward mode, the results may be changed in place.
    const bool saved = saved_jvps != saved_before;
    const auto unsaved = [&](const Tensor& result) { return saved ? result.clone() : result; };
    return {unsaved(results.out), unsaved(results.lse), results.statistics, inputs.random_state};
  }
  ForwardResults results = below_autograd<dispatch_forward>(call);
  record_forward(call, results, [] {});
  return results;
}

// The tangent of J'g is H u, plus J' times the tangent of g.
void set_tangents(const Call& call, const BackwardInputs& inputs, const BackwardResults& results) {
  const Call primal = primal_of(call);
  std::vector<BackwardResults> terms;
  if (any_has_tangent(call)) {
    const HvpResults product = dispatch_hvp(primal, {{inputs.random_state, tangents_of(call)},
                                                     primal_of(inputs.grad_out),
                                                     primal_of(inputs.grad_lse),
                                                     inputs.mask_needs_grad});
    terms.push_back({product.query, product.key, product.value, product.mask});
  }
  if (any_has_tangent(inputs.grad_out, inputs.grad_lse)) {
    BackwardInputs moved = inputs;
    moved.grad_out = has_tangent(inputs.grad_out)
                         ? tangent_of(inputs.grad_out).to(inputs.grad_out.dtype())
                         : at::zeros_like(inputs.grad_out);
    moved.grad_lse = has_tangent(inputs.grad_lse)
                         ? tangent_of(inputs.grad_lse).to(inputs.grad_lse.dtype())
                         : Tensor();
    terms.push_back(dispatch_backward(primal, moved));
  }
  const auto set = [&](Tensor BackwardResults::* gradient) {
    const Tensor& first = terms[0].*gradient;
    set_tangent(results.*gradient, terms.size() > 1 ? first.add(terms[1].*gradient) : first);
  };
  set(&BackwardResults::query);
  set(&BackwardResults::key);
  set(&BackwardResults::value);
  if (inputs.mask_needs_grad) set(&BackwardResults::mask);
}

// An HVP recomputes `out` and `statistics`, so no derivative flows through them.
BackwardResults autograd_backward(const Call& call, const BackwardInputs& inputs) {
  if (has_other_tangent(call)) return dense_backward(call, inputs);
  BackwardResults results = below_autograd<dispatch_backward>(call, inputs);
  if (any_needs_grad(call, inputs.grad_out, inputs.grad_lse)) {
    const auto node = make_node<OfBackward>(call, inputs.grad_out, inputs.grad_lse);
    for (const Tensor* gradient : {&results.query, &results.key, &results.value}) {
      autograd::set_history(*gradient, node);
    }
    if (inputs.mask_needs_grad) autograd::set_history(results.mask, node);
    node->save(kRandomState, inputs.random_state);
    node->save(kGradOut, inputs.grad_out);
    node->save(kGradLse, inputs.grad_lse);
  }
  if (any_has_tangent(call, inputs.grad_out, inputs.grad_lse)) set_tangents(call, inputs, results);
  return results;
}

JvpResults autograd_jvp(const Call& call, const JvpInputs& inputs) {
  if (has_other_tangent(call) || any_has_tangent(call, inputs.tangents)) {
    return dense_jvp(call, inputs);
  }
  return run_jvp(call, inputs, /*makes_duals=*/false);
}

HvpResults autograd_hvp(const Call& call, const HvpInputs& inputs) {
  if (has_other_tangent(call) ||
      any_has_tangent(call, inputs.tangents, inputs.grad_out, inputs.grad_lse)) {
    return dense_hvp(call, inputs);
  }
  HvpResults results = below_autograd<dispatch_hvp>(call, inputs);
  if (any_needs_grad(call, inputs.tangents, inputs.grad_out, inputs.grad_lse)) {
    const auto node =
        make_node_with_tangents<OfHvp>(call, inputs, inputs.grad_out, inputs.grad_lse);
    std::apply([&](const auto&... each) { (autograd::set_history(each, node), ...); },
               HvpResults(results).tuple());
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_ext, Autograd, library) {
  library.impl("_forward", kForwardKernel<autograd_forward>);
  library.impl("_backward", kBackwardKernel<autograd_backward>);
  library.impl("_jvp", kJvpKernel<autograd_jvp>);
  library.impl("_hvp", kHvpKernel<autograd_hvp>);
}

}  // namespace sdpa_ext
