#include "torch/execute_tangents.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>

#include "launch/kernels.h"
#include "plan/tangent_plan.h"
#include "torch/chooser.h"
#include "torch/dense.h"
#include "torch/execute.h"
#include "torch/gpu.h"
#include "torch/probes.h"
#include "torch/record.h"
#include "torch/results.h"
#include "torch/sinks.h"

namespace sdpa_ext {
namespace {

// The portable kernel reads lengths on the host, which a CUDA graph forbids.
bool needs_formula(const Call& call, const Selection& selection) {
  return selection.kernel == Kernel::Portable && (call.is_ragged() || call.key_lengths.defined()) &&
         gpu::is_capturing(call.query.device());
}

bool shares_mask_along_keys(const Call& call, const Shape& shape) {
  return shape.keys.expect_int() > 1 && (call.mask.dim() == 0 || call.mask.size(-1) == 1);
}

// Gives the formula's results the strides that the fake kernel promises.
template <class Results>
Results copied(Results from, Results to) {
  std::apply(
      [&](const auto&... destinations) {
        std::apply([&](const auto&... sources) { (destinations.copy_(sources), ...); },
                   std::move(from).tuple());
      },
      Results(to).tuple());
  return to;
}

// The flash kernels read tangents as they do their primals.
bool have_usual_dtypes(const Call& call, const Tangents& tangents) {
  const auto usual = [&](const Tensor& tangent) {
    return !tangent.defined() || tangent.dtype() == call.query.dtype();
  };
  return usual(tangents.query) && usual(tangents.key) && usual(tangents.value) &&
         (usual(tangents.mask) || tangents.mask.scalar_type() == at::kFloat);
}

Selection select_for_tangents(const Call& call, const Shape& shape, const Tangents& tangents) {
  if (probes.force_portable) return {Kernel::Portable, "it was forced"};
  const Selection selection = select_tangent_kernel(
      problem_of(call, shape), gpu::hardware_of(call.query.device()), gpu::this_build());
  if (selection.kernel == Kernel::Flash && !have_usual_dtypes(call, tangents)) {
    return {Kernel::Portable, "a tangent has another dtype than the query"};
  }
  return selection;
}

// Calls run(fused) for the selected kernel, and again for the portable one if the driver refuses.
// Returns the one that ran.
template <class Run>
Selection run_selected(Selection selection, Run run) {
  if (selection.kernel == Kernel::Flash) {
    try {
      run(true);
      return selection;
    } catch (const cuda::TensorMapRefused& refusal) {
      TORCH_WARN_ONCE("sdpa_ext: ", refusal.what(), ", so tangents run the slow portable kernel");
      selection = {Kernel::Portable, "the driver refused a tensor map"};
    }
  }
  run(false);
  return selection;
}

// Returns the inputs' tangents with those of the results.
Tangents run_jvp(const Call& call, const Shape& shape, const JvpInputs& inputs,
                 const JvpResults& results, bool fused) {
  const auto& [out, lse, statistics, tangent_out, tangent_lse] = results;
  for (const Tensor* result : {&out, &lse, &statistics, &tangent_out, &tangent_lse}) {
    poisoned(*result);
  }
  Tangents tangents = inputs.tangents;
  tangents.out = tangent_out;
  tangents.lse = tangent_lse;
  tangents.fused = fused;
  run_forward(call, shape, problem_of(call, shape), {out, lse, statistics, inputs.random_state},
              &tangents);
  return tangents;
}

HvpResults run_hvp(const Call& call, const Shape& shape, const HvpInputs& inputs, bool fused) {
  JvpResults forward = allocate_jvp_results(call, shape);
  if (!fused) {  // The portable backward is as exact as the sums that it takes of these.
    for (Tensor* rows : {&forward.out, &forward.tangent_out}) {
      *rows = at::empty_like(*rows, forward.lse.options());
    }
  }
  const Tangents tangents = run_jvp(call, shape, inputs, forward, fused);
  const BackwardInputs backward{forward.out,     forward.statistics, inputs.random_state,
                                inputs.grad_out, inputs.grad_lse,    inputs.mask_needs_grad};
  const auto [query, key, value, mask] =
      run_backward(call, shape, problem_of(call, shape), backward, &tangents);
  const Tensor sinks = call.sinks.defined()
                           ? sinks_gradient_tangent(call, backward, forward.lse, tangents)
                           : at::empty({0}, call.query.options());
  return {query, key, value, mask, sinks, tangents.out.to(call.query.dtype()), tangents.lse};
}

}  // namespace

JvpResults execute_jvp(const Call& call, const JvpInputs& inputs) {
  const Shape shape = check_call(call);
  check_jvp_inputs(call, inputs);
  check_offsets_on_host(call);

  const c10::OptionalDeviceGuard on_device(call.query.device());
  const JvpResults results = allocate_jvp_results(call, shape);
  Selection selection = select_for_tangents(call, shape, inputs.tangents);
  if (selection.kernel == Kernel::Flash && current_switch().batch_invariant) {
    selection = {Kernel::Portable, "no CUDA kernel with tangents is batch invariant"};
  }
  if (needs_formula(call, selection)) return copied(dense_jvp(call, inputs), results);
  selection =
      run_selected(selection, [&](bool fused) { run_jvp(call, shape, inputs, results, fused); });
  ++probes.jvp_launches[static_cast<int>(selection.kernel)];
  if (Recording::any_is_active()) record_served(call, selection);
  return results;
}

HvpResults execute_hvp(const Call& call, const HvpInputs& inputs) {
  const Shape shape = check_call(call);
  check_hvp_inputs(call, shape, inputs);

  const c10::OptionalDeviceGuard on_device(call.query.device());
  Selection selection = select_for_tangents(call, shape, inputs.tangents);
  if (inputs.mask_needs_grad && shares_mask_along_keys(call, shape)) {
    selection = {Kernel::Portable, "the flash kernels would sum its gradient in no fixed order"};
  }
  if (needs_formula(call, selection)) {
    return copied(dense_hvp(call, inputs),
                  allocate_hvp_results(call, shape, inputs.mask_needs_grad));
  }
  HvpResults results;
  selection =
      run_selected(selection, [&](bool fused) { results = run_hvp(call, shape, inputs, fused); });
  ++probes.hvp_launches[static_cast<int>(selection.kernel)];
  return results;
}

}  // namespace sdpa_ext
