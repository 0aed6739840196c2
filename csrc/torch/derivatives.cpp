#include "torch/derivatives.h"

#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "torch/dense.h"
#include "torch/sinks.h"
#include "torch/vjp.h"

namespace sdpa_ext {
namespace {

Tangents tangents_in(c10::ArrayRef<Tensor> by_edge) {
  return {by_edge[kQueryEdge], by_edge[kKeyEdge], by_edge[kValueEdge], by_edge[kMaskEdge],
          by_edge[kSinksEdge]};
}

Tensor if_wanted(bool wanted, Tensor gradient) { return wanted ? std::move(gradient) : Tensor(); }

bool are_absent(const TensorVector& grads) { return std::ranges::none_of(grads, &Tensor::defined); }

Tensor grad_out_of(const TensorVector& grads, c10::ArrayRef<Tensor> saved) {
  return grads[0].defined() ? grads[0] : at::zeros_like(saved[kOut]);
}

// J'g, for the primals.
TensorVector pull_back(const Call& call, const TensorVector& grads, c10::ArrayRef<Tensor> saved,
                       bool wants_mask, bool wants_sinks) {
  const BackwardInputs inputs{
      saved[kOut], saved[kStatistics], saved[kRandomState], grad_out_of(grads, saved),
      grads[1],    wants_mask};
  BackwardResults results = dispatch_backward(call, inputs);
  return {std::move(results.query), std::move(results.key), std::move(results.value),
          if_wanted(wants_mask, std::move(results.mask)),
          wants_sinks ? sinks_gradient(call, inputs, saved[kLse]) : Tensor()};
}

// The forward's output again, with a history, since the sinks' gradient is differentiated through
// it. Only the JVP can be given the state of its dropout.
Tensor recomputed_out(const Call& call, const Tensor& random_state) {
  return call.dropout_p > 0 ? dispatch_jvp(call, {random_state, {}}).out
                            : dispatch_forward(call).out;
}

// H u for the primals, then J u for grad_out and grad_lse.
TensorVector hessian_product(const Derivative& derivative, c10::ArrayRef<Tensor> saved,
                             const Tangents& tangents, const Tensor& grad_out,
                             const Tensor& grad_lse) {
  const auto& wanted = derivative.wanted;
  const HvpResults results =
      dispatch_hvp(derivative.call_of(saved),
                   {{saved[kRandomState], tangents}, grad_out, grad_lse, wanted[kMaskEdge]});
  return {results.query,
          results.key,
          results.value,
          if_wanted(wanted[kMaskEdge], results.mask),
          if_wanted(wanted[kSinksEdge], results.sinks),
          if_wanted(wanted[kGradOutEdge], results.tangent_out),
          if_wanted(wanted[kGradLseEdge], results.tangent_lse)};
}

}  // namespace

Call Derivative::call_of(c10::ArrayRef<Tensor> saved) const {
  Call call = options;
  const auto tensors = call.tensors();
  for (size_t slot = 0; slot < tensors.size(); ++slot) *tensors[slot] = saved[slot];
  return call;
}

TensorVector OfForward::operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const {
  if (are_absent(grads)) return TensorVector(kPrimals);
  const Call call = call_of(saved);
  TensorVector completed;
  if (!saved[kOut].defined()) {
    completed = saved.vec();
    completed[kOut] = recomputed_out(call, saved[kRandomState]);
    saved = completed;
  }
  return pull_back(call, grads, saved, wanted[kMaskEdge], wanted[kSinksEdge]);
}

TensorVector OfBackward::operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const {
  if (are_absent(grads)) return TensorVector(kTangentEdges);
  TensorVector seeds = grads;
  seeds.resize(kPrimals);
  return hessian_product(*this, saved, tangents_in(seeds), saved[kGradOut], saved[kGradLse]);
}

TensorVector OfJvp::operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const {
  TensorVector results(wanted.size());
  if (are_absent(grads)) return results;
  const auto any_wanted = [&](size_t first) {
    return std::bitset<kPrimals>((wanted >> first).to_ulong()).any();
  };
  if (any_wanted(0)) {
    std::ranges::copy(hessian_product(*this, saved, tangents_in(saved.slice(kTangentSlots)),
                                      grad_out_of(grads, saved), grads[1]),
                      results.begin());
  }
  if (any_wanted(kTangentEdges)) {
    std::ranges::copy(pull_back(call_of(saved), grads, saved, wanted[kTangentEdges + kMaskEdge],
                                wanted[kTangentEdges + kSinksEdge]),
                      results.begin() + kTangentEdges);
  }
  for (size_t edge = 0; edge < results.size(); ++edge) {
    if (!wanted[edge]) results[edge].reset();
  }
  return results;
}

TensorVector OfHvp::operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const {
  Call call = call_of(saved);
  TensorVector inputs{call.query, call.key,        call.value,     call.mask,
                      call.sinks, saved[kGradOut], saved[kGradLse]};
  inputs.insert(inputs.end(), saved.begin() + kTangentSlots, saved.end());
  const auto formula = [&](c10::ArrayRef<Tensor> given) -> TensorVector {
    call.query = given[kQueryEdge];
    call.key = given[kKeyEdge];
    call.value = given[kValueEdge];
    call.mask = given[kMaskEdge];
    call.sinks = given[kSinksEdge];
    const HvpResults results =
        dense_hvp(call, {{saved[kRandomState], tangents_in(given.slice(kTangentEdges))},
                         given[kGradOutEdge],
                         given[kGradLseEdge],
                         grads[kMaskEdge].defined()});
    return {results.query, results.key,         results.value,      results.mask,
            results.sinks, results.tangent_out, results.tangent_lse};
  };
  return vjp(formula, inputs, [&](size_t edge) { return wanted[edge]; }, grads);
}

}  // namespace sdpa_ext
