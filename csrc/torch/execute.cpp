#include "torch/execute.h"

#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/FunctionRef.h>

#include <cmath>

#include "torch/gpu.h"
#include "torch/probes.h"
#include "torch/record.h"
#include "torch/results.h"

namespace sdpa_ext {
namespace {

struct Plan {
  Problem problem;
  Hardware hardware;
  Selection selection;
};

Plan plan_for(const Operands& operands, Family family, Direction direction,
              bool learns_mask = false) {
  const at::Device device = operands.query.device();
  Plan plan{device.is_cuda() ? gpu::describe(operands) : operands.problem,
            gpu::hardware_of(device),
            {Kernel::Portable, "it was forced"}};
  if (probes.force_portable) return plan;
  gpu::warn_if_not_built_for(plan.hardware);
  const Request request{
      family,      direction,         operands.mod != nullptr, operands.batch_invariant,
      learns_mask, probes.keep_family};
  plan.selection = select_kernel(plan.problem, request, plan.hardware, gpu::this_build());
  return plan;
}

// On the device, so that each replay of a CUDA graph draws anew.
void draw(Tensor random_state) { at::randint_out(random_state, INT64_MAX, {2}); }

void launch_forward(const Operands& operands, Family family, const OutputTensors& outputs,
                    bool draws) {
  const Plan plan = plan_for(operands, family, Direction::Forward);
  Kernel kernel = plan.selection.kernel;
  if (kernel != Kernel::Portable) {
    kernel = gpu::forward(plan.selection, operands, plan.problem, plan.hardware, outputs, draws);
  } else if (draws) {
    draw(operands.random_state);
  }
  if (kernel == Kernel::Portable) portable::forward(with_pages_gathered(operands), outputs);
  ++probes.launches(kernel, Direction::Forward);
}

void launch_backward(const Operands& operands, Family family, const OutputTensors& outputs,
                     const GradientTensors& gradients) {
  const Plan plan = plan_for(operands, family, Direction::Backward, gradients.mask.defined());
  Kernel kernel = plan.selection.kernel;
  if (kernel == Kernel::Portable) {
    portable::backward(operands, outputs, gradients);
  } else {
    if (at::globalContext().deterministicAlgorithms()) family = repeatable(family);
    kernel = gpu::backward(plan.selection, operands, plan.problem, plan.hardware, outputs,
                           gradients, family);
  }
  ++probes.launches(kernel, Direction::Backward);
}

Tangents with_results(Tangents tangents, const Tensor& out, const Tensor& lse) {
  tangents.out = out;
  tangents.lse = lse;
  return tangents;
}

bool has_queries(const Problem& problem) {
  return problem.batch > 0 && problem.heads > 0 && problem.query_length > 0;
}

bool needs_slices(const Call& call, const Shape& shape, const Tangents* tangents) {
  return !mask_flattens(call.mask, shape) ||
         (tangents != nullptr && !mask_flattens(tangents->mask, shape));
}

// One index along a call's first dim.
struct Slice {
  int index;
  Call call;
  Shape shape;
  Problem problem;
  const Tangents* tangents;
};

void for_each_slice(const Call& call, const Shape& shape, const Problem& problem,
                    const Tangents* tangents, c10::function_ref<void(const Slice&)> run) {
  const int count = shape.leading[0].expect_int();
  for (int index = 0; index < count; ++index) {
    Slice slice{index, slice_of(call, shape, index)};
    slice.shape = check_call(slice.call);
    slice.problem = problem_of(slice.call, slice.shape);
    slice.problem.dropout.first_batch =
        problem.dropout.first_batch + index * (problem.batch / count);
    Tangents own_tangents;
    if (tangents != nullptr) slice.tangents = &(own_tangents = slice_of(*tangents, shape, index));
    run(slice);
  }
}

// Dense, and aligned as two of its elements are.
Tensor dense_pairs(const Tensor& tensor) {
  const bool fits = tensor.is_contiguous() && tensor.storage_offset() % 2 == 0;
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

void run_backward_in_slices(const Call& call, const Shape& shape, const Problem& problem,
                            const BackwardInputs& inputs, const Tangents* tangents,
                            const BackwardResults& results) {
  const int64_t rank = shape.leading.size() + 2;
  const std::array finals{results.query, results.key, results.value, results.mask};
  std::vector<Tensor> totals;
  for (int index = 0; index < (inputs.mask_needs_grad ? 4 : 3); ++index) {
    const Tensor& gradient = finals[index];
    const bool shared = gradient.dim() < rank || gradient.size(0) == 1;
    const at::TensorOptions wide = gradient.options().dtype(accumulator_of(gradient.scalar_type()));
    totals.push_back(shared ? at::zeros(gradient.sizes(), wide) : gradient.zero_());
  }
  for_each_slice(call, shape, problem, tangents, [&](const Slice& slice) {
    const int index = slice.index;
    const BackwardResults part = run_backward(
        slice.call, slice.shape, slice.problem,
        {inputs.out[index], inputs.statistics[index], inputs.random_state, inputs.grad_out[index],
         slice_of(inputs.grad_lse, rank - 1, index), inputs.mask_needs_grad},
        slice.tangents);
    const std::array parts{part.query, part.key, part.value, part.mask};
    for (size_t which = 0; which < totals.size(); ++which) {
      slice_of(totals[which], rank, index).add_(parts[which]);
    }
  });
  for (size_t which = 0; which < totals.size(); ++which) finals[which].copy_(totals[which]);
}

}  // namespace

void run_forward(const Call& call, const Shape& shape, const Problem& problem,
                 const ForwardResults& results, const Tangents* tangents, bool draws) {
  if (!has_queries(problem)) {  // A ragged batch may still have rows that no sequence covers.
    results.out.zero_();
    results.lse.fill_(-INFINITY);
    results.statistics.fill_(-INFINITY);
    if (tangents != nullptr) {
      tangents->out.zero_();
      tangents->lse.zero_();
    } else {
      ++probes.launches(Kernel::Portable, Direction::Forward);
    }
    return;
  }
  if (needs_slices(call, shape, tangents)) {
    return for_each_slice(call, shape, problem, tangents, [&](const Slice& slice) {
      const int index = slice.index;
      run_forward(
          slice.call, slice.shape, slice.problem,
          {results.out[index], results.lse[index], results.statistics[index], results.random_state},
          slice.tangents);
    });
  }

  Operands operands = normalize(call, shape, problem);
  if (problem.has_dropout()) operands.random_state = results.random_state.contiguous();
  const c10::IntArrayRef rows = operands.query.sizes();
  const Destination out(results.out, shape, {rows[0], rows[1], rows[2], problem.value_dim});
  const OutputTensors outputs{out.tensor(), results.lse, results.statistics};

  if (tangents != nullptr) {
    const Destination tangent_out(tangents->out, shape, out.tensor().sizes());
    const Tangents all =
        with_results(normalize(*tangents, operands, shape), tangent_out.tensor(), tangents->lse);
    tangents->fused ? gpu::jvp(operands, outputs, all) : portable::forward(operands, outputs, &all);
    tangent_out.finish();
  } else {
    launch_forward(operands, call.family, outputs, draws);
  }
  out.finish();
}

BackwardResults run_backward(const Call& call, const Shape& shape, const Problem& problem,
                             const BackwardInputs& inputs, const Tangents* tangents) {
  const BackwardResults results = allocate_gradients(call, inputs.mask_needs_grad);
  const auto all = {&results.query, &results.key, &results.value, &results.mask};
  for (const Tensor* gradient : all) poisoned(*gradient);
  if (!has_queries(problem) || problem.key_length == 0) {
    for (const Tensor* gradient : all) gradient->zero_();
    if (tangents == nullptr) ++probes.launches(Kernel::Portable, Direction::Backward);
    return results;
  }
  if (needs_slices(call, shape, tangents)) {
    run_backward_in_slices(call, shape, problem, inputs, tangents, results);
    return results;
  }

  Operands operands = normalize(call, shape, problem);
  if (problem.has_dropout()) operands.random_state = inputs.random_state.contiguous();
  const Destination query(results.query, shape, operands.query.sizes());
  const Destination key(results.key, shape, operands.key.sizes());
  const Destination value(results.value, shape, operands.value.sizes());
  std::optional<Destination> mask;
  if (inputs.mask_needs_grad) mask.emplace(results.mask, shape, operands.mask.sizes());

  const OutputTensors outputs{flatten_rows(inputs.out, shape), {}, dense_pairs(inputs.statistics)};
  const GradientTensors gradients{
      flatten_rows(inputs.grad_out, shape),
      inputs.grad_lse.defined() ? inputs.grad_lse.contiguous() : Tensor(),
      query.tensor(),
      key.tensor(),
      value.tensor(),
      mask ? mask->tensor() : Tensor()};

  if (tangents != nullptr) {
    const Tangents all = with_results(normalize(*tangents, operands, shape),
                                      flatten_rows(tangents->out, shape), tangents->lse);
    tangents->fused ? gpu::hvp(operands, call.family, outputs, gradients, all)
                    : portable::backward(operands, outputs, gradients, &all);
  } else {
    launch_backward(operands, call.family, outputs, gradients);
  }
  for (const Destination* gradient : {&query, &key, &value}) gradient->finish();
  if (mask) mask->finish();
  return results;
}

ForwardResults execute_forward(const Call& call) {
  const Shape shape = check_call(call);
  const Problem problem = problem_of(call, shape);
  check_offsets_on_host(call);

  const c10::OptionalDeviceGuard on_device(call.query.device());
  ForwardResults results = allocate_results(call, shape);
  for (const Tensor* result : {&results.out, &results.lse, &results.statistics}) poisoned(*result);
  const bool kernel_draws =
      problem.has_dropout() && has_queries(problem) && !needs_slices(call, shape, nullptr);
  if (call.dropout_p > 0 && !kernel_draws) draw(results.random_state);
  run_forward(call, shape, problem, results, nullptr, kernel_draws);
  if (Recording::any_is_active()) record_served(call);
  return results;
}

BackwardResults execute_backward(const Call& call, const BackwardInputs& inputs) {
  const Shape shape = check_call(call);
  check_backward_inputs(call, shape, inputs);
  const c10::OptionalDeviceGuard on_device(call.query.device());
  return run_backward(call, shape, problem_of(call, shape), inputs);
}

Selection explain_forward(const Call& call, CopyLog& copies) {
  const Shape shape = check_call(call);
  const Problem problem = problem_of(call, shape);
  if (!has_queries(problem)) return select_kernel(problem, {}, {}, {});
  if (!mask_flattens(call.mask, shape)) return explain_forward(slice_of(call, shape, 0), copies);

  const Operands operands = normalize(call, shape, problem, &copies);
  const Plan plan = plan_for(operands, call.family, Direction::Forward);
  if (plan.selection.kernel != Kernel::Portable) gpu::note_copies(operands, plan.problem, &copies);
  return plan.selection;
}

}  // namespace sdpa_ext
