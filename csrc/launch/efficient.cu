// The efficient kernels' entry points.
#include "device/sm80/efficient/mask_gradient.cuh"
#include "device/sm80/efficient/preprocess.cuh"
#include "launch/element.cuh"
#include "launch/rows.h"
#include "launch/runtime.h"
#include "plan/efficient_plan.h"

namespace sdpa_ext::cuda {
namespace {

using namespace efficient;

int row_for(Pass pass, const Problem& problem, const Hardware& hardware) {
  const int dim = greater(problem.head_dim, problem.value_dim);
  const int row = find_tile(pass, size_of(problem.dtype), dim, hardware.shared_memory);
  if (row >= 0) return row;
  throw std::runtime_error("sdpa_ext: no efficient kernel serves head dim " + std::to_string(dim) +
                           " in " + std::to_string(hardware.shared_memory) +
                           " bytes of shared memory");
}

void run_pass(Pass pass, Arguments& arguments, const Context& context) {
  const Problem& problem = arguments.problem;
  const int row = row_for(pass, problem, context.hardware);
  arguments.grid = plan_grid(problem, kTiles[row], context.hardware);
  efficient_rows()[row]
      .kernel(problem.dtype, problem.is_paged())
      .launch(&arguments, {arguments.grid.blocks()}, context);
}

Arguments preprocess(const Problem& problem, const BlockMap& blocks, const Outputs& outputs,
                     const Gradients& gradients, Context& context) {
  Arguments arguments{problem, blocks, outputs, gradients,
                      context.allocate<LseAndDelta>(problem.row_count())};
  arguments.grid = plain_grid(problem.batch, problem.heads, problem.query_length,
                              kPreprocessThreads / kLanesPerQuery);
  with_any_element(problem.dtype, [&]<class Element>() {
    launch<efficient_preprocess_kernel<Element>>({arguments.grid.blocks(), kPreprocessThreads},
                                                 context, arguments);
  });
  return arguments;
}

void run_mask_gradient(Arguments& arguments, Context& context) {
  const Problem& problem = arguments.problem;
  const ScoreTensor& gradient = arguments.gradients.mask;
  const int row = row_for(Pass::MaskGradient, problem, context.hardware);
  MaskPlan& plan = arguments.mask_plan;
  plan = plan_mask_gradient(problem, gradient, kTiles[row], context.hardware);
  if (plan.splits > 1) plan.copies = context.allocate<float>(plan.splits * plan.elements);
  const unsigned blocks = plan.splits * plan.kept.count();
  efficient_rows()[row].kernel(problem.dtype).launch(&arguments, {blocks}, context);
  if (plan.splits == 1) return;
  constexpr int kThreads = 128;
  const unsigned sum_blocks = ceil_div<int64_t>(plan.elements, kThreads);
  with_any_element(problem.dtype, [&]<class Element>() {
    launch<efficient_mask_sum_kernel<Element>>({sum_blocks, kThreads}, context, gradient, plan);
  });
}

}  // namespace

void efficient_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  Arguments arguments{problem, map_blocks(problem, context), outputs};
  run_pass(Pass::Forward, arguments, context);
}

void efficient_backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                        Context& context) {
  Arguments arguments =
      preprocess(problem, map_blocks(problem, context), outputs, gradients, context);
  run_pass(Pass::KeyValueGradient, arguments, context);
  run_pass(Pass::QueryGradient, arguments, context);
  if (gradients.mask.data != nullptr) run_mask_gradient(arguments, context);
}

void efficient_mask_gradient(const Problem& problem, const BlockMap& blocks, const Outputs& outputs,
                             const Gradients& gradients, Context& context) {
  Arguments arguments = preprocess(problem, blocks, outputs, gradients, context);
  run_mask_gradient(arguments, context);
}

}  // namespace sdpa_ext::cuda
