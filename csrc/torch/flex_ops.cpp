// The ops behind flex_attention: their schemas, and their real and fake kernels.
#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cmath>

#include "portable/mod_values.h"
#include "torch/execute.h"
#include "torch/flex_call.h"
#include "torch/probes.h"
#include "torch/results.h"

namespace sdpa_ext {
namespace {

bool has_scores(const Shape& shape) {
  return c10::multiply_integers(shape.lse()) != 0 && shape.keys != 0;
}

// A call that a mod leaves as it is runs as a plain one, and so waits for no compiler.
Call with_mod(const FlexCall& flex, const Shape& shape, ModOperands& operands) {
  Call call = flex.plain();
  const jit::ModProgram& program = operands.mod.program;
  if (program.changes_scores() || program.masks() || !flex.block_lists.empty() ||
      operands.exact_maximum) {
    const at::ScalarType dtype = call.query.scalar_type();
    if (call.query.is_cuda()) operands.bound = bind_for_cuda(operands, shape, dtype);
    call.mod = &operands;
  }
  return call;
}

Tensor allocate_max_scores(const FlexCall& call, const Shape& shape, bool wanted) {
  const at::TensorOptions wide =
      call.query.options().dtype(accumulator_of(call.query.scalar_type()));
  return wanted ? at::empty_symint(shape.lse(), wide) : uninitialized({0}, wide);
}

FourTensors fake_forward(const FlexCall& call, bool return_max) {
  const Shape shape = check_flex_call(call).first;
  const ForwardResults results = allocate_results(call.plain(), shape);
  return {results.out, results.lse, results.statistics,
          allocate_max_scores(call, shape, return_max)};
}

FourTensors forward(const FlexCall& call, bool return_max) {
  const auto [shape, mod] = check_flex_call(call);
  const c10::OptionalDeviceGuard on_device(call.query.device());
  const Tensor max_scores = poisoned(allocate_max_scores(call, shape, return_max));
  ForwardResults results;
  if (has_scores(shape)) {
    ModOperands operands = mod_operands_of(call, shape, mod);
    operands.exact_maximum = return_max;
    results = execute_forward(with_mod(call, shape, operands));
  } else {
    results = execute_forward(call.plain());
  }
  if (return_max) {
    max_scores.copy_(results.statistics.select(-1, 0))
        .masked_fill_(results.statistics.select(-1, 1).eq(-INFINITY), -INFINITY);
  }
  return {std::move(results.out), std::move(results.lse), std::move(results.statistics),
          max_scores};
}

void check_differentiated(const FlexCall& call, c10::IntArrayRef differentiated) {
  int64_t previous = -1;
  for (const int64_t index : differentiated) {
    TORCH_CHECK(std::exchange(previous, index) < index && index < std::ssize(call.captured) &&
                    call.captured[index].is_floating_point(),
                "sdpa_ext: differentiated must list floating-point captured tensors in order, but "
                "is ",
                differentiated);
  }
}

template <bool kFake>
std::vector<Tensor> backward(const FlexCall& call, const Tensor& out, const Tensor& statistics,
                             const Tensor& grad_out, const OptionalTensor& grad_lse,
                             c10::IntArrayRef differentiated) {
  const auto [shape, mod] = check_flex_call(call);
  const BackwardInputs inputs{out, statistics, {}, grad_out, from_argument(grad_lse)};
  check_backward_inputs(call.plain(), shape, inputs);
  check_differentiated(call, differentiated);

  std::vector<Tensor> gradients(3);
  BackwardResults results;
  if (kFake || !has_scores(shape)) {
    results =
        kFake ? allocate_gradients(call.plain(), false) : execute_backward(call.plain(), inputs);
    for (const int64_t index : differentiated) {
      const Tensor& tensor = call.captured[index];
      gradients.push_back(at::zeros_symint(tensor.sym_sizes(), tensor.options()));
    }
  } else {
    if (!differentiated.empty() && call.query.is_cuda()) {
      at::globalContext().alertNotDeterministic(
          "the gradient of a tensor that a score_mod captures");
    }
    const c10::OptionalDeviceGuard on_device(call.query.device());
    ModOperands operands = mod_operands_of(call, shape, mod, differentiated);
    results = execute_backward(with_mod(call, shape, operands), inputs);
    for (const int64_t index : differentiated) {
      gradients.push_back(operands.gradients[index].to(call.captured[index].scalar_type()));
    }
  }
  std::ranges::move(std::array{results.query, results.key, results.value}, gradients.begin());
  return gradients;
}

std::tuple<Tensor, Tensor> apply_mod(const Tensor& scores, std::string_view program,
                                     at::TensorList captured, c10::SymIntArrayRef integers,
                                     c10::ArrayRef<double> reals) {
  TORCH_CHECK(scores.dim() == 4 && scores.scalar_type() == accumulator_of(scores.scalar_type()),
              "sdpa_ext: scores must have 4 dims and be float32 or float64, but are ",
              scores.scalar_type(), " of shape ", scores.sym_sizes());
  const Mod mod = checked_mod(program, captured, integers, reals, scores.device());
  std::array<Tensor, 4> positions;
  for (int dim = 0; dim < 4; ++dim) {
    at::DimVector sizes(4, 1);
    sizes[dim] = -1;
    positions[dim] =
        at::arange(scores.sym_size(dim), scores.options().dtype(at::kLong)).view(sizes);
  }
  portable::ModValues values(mod, scores, positions);
  return {values[mod.program.score].expand_as(scores).clone(),
          values[mod.program.visible].expand_as(scores).clone()};
}

std::tuple<std::string, std::vector<int64_t>, std::vector<Tensor>> emit_mod(
    const FlexCall& call, c10::IntArrayRef differentiated) {
  const auto [shape, mod] = check_flex_call(call);
  check_differentiated(call, differentiated);
  const ModOperands operands = mod_operands_of(call, shape, mod, differentiated);
  const BoundMod bound = bind_for_cuda(operands, shape, call.query.scalar_type());
  std::vector<Tensor> gradients;
  for (const int64_t index : differentiated) gradients.push_back(operands.gradients[index]);
  return {*bound.source, bound.words, gradients};
}

}  // namespace

// Saved programs name _flex_forward and _flex_backward, so their schemas are frozen.
TORCH_LIBRARY_FRAGMENT(sdpa_ext, library) {
  // A mod program (jit/mod_program.h) and its arguments.
  const std::string mod = "str program, Tensor[] captured, SymInt[] integers, float[] reals";
  // `block_lists` is empty, or a BlockMask's kv_num_blocks and kv_indices, and then perhaps its
  // full ones. Grouped heads are always allowed, and `family` is as for _forward.
  const std::string call = "Tensor query, Tensor key, Tensor value, " + mod +
                           ", Tensor[] block_lists, SymInt query_block, SymInt key_block, "
                           "float? scale, str family";

  // `max_scores` has shape (0) unless `return_max`.
  library.def(
      ("_flex_forward(" + call +
       ", bool return_max) -> (Tensor out, Tensor lse, Tensor statistics, Tensor max_scores)")
          .c_str(),
      {at::Tag::pt2_compliant_tag});
  // The gradients of the query, the key, the value, and the captured tensors at `differentiated`.
  library.def(("_flex_backward(" + call +
               ", Tensor out, Tensor statistics, Tensor grad_out, Tensor? grad_lse, "
               "int[] differentiated) -> Tensor[]")
                  .c_str(),
              {at::Tag::pt2_compliant_tag});

  // A mod on all scores at once, in ATen operations, for the export decomposition.
  library.def(("_apply_mod(Tensor scores, " + mod + ") -> (Tensor scores, Tensor visible)").c_str(),
              &apply_mod);
  // What the CUDA kernels would be given, for tests. The words point into `gradients`.
  library.def(("_emit_mod(" + call +
               ", int[] differentiated) -> (str source, int[] words, Tensor[] gradients)")
                  .c_str(),
              kFlexKernel<emit_mod>);
}

TORCH_LIBRARY_IMPL(sdpa_ext, CompositeExplicitAutograd, library) {
  library.impl("_flex_forward", kFlexKernel<forward>);
  library.impl("_flex_backward", kFlexKernel<backward<false>>);
}

TORCH_LIBRARY_IMPL(sdpa_ext, Meta, library) {
  library.impl("_flex_forward", kFlexKernel<fake_forward>);
  library.impl("_flex_backward", kFlexKernel<backward<true>>);
}

}  // namespace sdpa_ext
