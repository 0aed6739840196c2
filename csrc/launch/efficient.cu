// The efficient kernels' entry points.
#include "device/sm80/efficient/mask_gradient.cuh"
#include "device/sm80/efficient/preprocess.cuh"
#include "launch/element.cuh"
#include "launch/merge.h"
#include "launch/rows.h"
#include "launch/runtime.h"
#include "launch/scratch.h"
#include "launch/split_sums.h"
#include "plan/efficient_plan.h"

namespace sdpa_ext::cuda {
namespace {

using namespace efficient;

int row_for(Pass pass, const Problem& problem, const Hardware& hardware) {
  const int dim = greater(problem.head_dim, problem.value_dim);
  const int row = find_tile(pass, size_of(problem.dtype), dim, hardware.shared_memory,
                            suits_tiny_rows(problem, hardware));
  if (row >= 0) return row;
  throw std::runtime_error("sdpa_ext: no efficient kernel serves head dim " + std::to_string(dim) +
                           " in " + std::to_string(hardware.shared_memory) +
                           " bytes of shared memory");
}

// Of any pass but the mask's gradient.
struct PassPlan {
  int row;
  Grid grid;
  int splits;

  PassPlan(Pass pass, const Problem& problem, const Hardware& hardware)
      : row(row_for(pass, problem, hardware)),
        grid(plan_grid(problem, kTiles[row], hardware)),
        splits(count_splits(problem, kTiles[row], grid, hardware)) {}

  void run(Arguments& arguments, const Context& context) const {
    arguments.grid = grid;
    efficient_rows()[row]
        .kernel(arguments.problem.dtype, arguments.problem.is_paged())
        .launch(&arguments, {grid.blocks(), static_cast<unsigned>(splits)}, context,
                LaunchOrder::Early);
  }
};

Arguments preprocess(const Problem& problem, const BlockMap& blocks, const Outputs& outputs,
                     const Gradients& gradients, Context& context) {
  Arguments arguments{problem, blocks, outputs, gradients,
                      context.allocate<LseAndDelta>(problem.row_count())};
  arguments.grid = plain_grid(problem.batch, problem.heads, problem.query_length,
                              kPreprocessThreads / kLanesPerQuery);
  with_any_element(problem.dtype, [&]<class Element>() {
    launch<efficient_preprocess_kernel<Element>>(
        {arguments.grid.blocks(), kPreprocessThreads, LaunchOrder::Early}, context, arguments);
  });
  return arguments;
}

void sum_mask_copies(const Arguments& arguments, const Context& context) {
  constexpr int kThreads = 128;
  const unsigned blocks = ceil_div<int64_t>(arguments.mask_plan.elements, kThreads);
  with_any_element(arguments.problem.dtype, [&]<class Element>() {
    launch<efficient_mask_sum_kernel<Element>>({blocks, kThreads}, context,
                                               arguments.gradients.mask, arguments.mask_plan);
  });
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
  if (plan.splits > 1) sum_mask_copies(arguments, context);
}

}  // namespace

void efficient_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  Arguments arguments{problem, map_blocks(problem, context), outputs};
  const PassPlan pass(Pass::Forward, problem, context.hardware);
  arguments.split_results = allocate_split_results(problem, pass.splits, context);
  pass.run(arguments, context);
  merge_splits(problem, outputs, arguments.split_results, context);
}

void efficient_backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                        Context& context) {
  const BlockMap blocks = map_blocks(problem, context);
  const PassPlan keys(Pass::KeyValueGradient, problem, context.hardware);
  const PassPlan queries(Pass::QueryGradient, problem, context.hardware);
  SplitSum query{}, key{}, value{};
  if (queries.splits > 1) {
    query = split_by_queries(problem, gradients.query, problem.head_dim, queries.splits, context);
  }
  if (keys.splits > 1) {
    key = split_by_keys(problem, gradients.key, problem.head_dim, keys.splits, Parts::Stored,
                        context);
    value = split_by_keys(problem, gradients.value, problem.value_dim, keys.splits, Parts::Stored,
                          context);
  }
  MaskPlan mask_plan{};
  ScoreTensor grad_scores{};
  if (stores_grad_scores(problem, gradients.mask, kTiles[queries.row])) {
    mask_plan = plan_mask_gradient(problem, gradients.mask, kTiles[queries.row], context.hardware);
    grad_scores = as_copies(gradients.mask, mask_plan);
    // The pass writes only the tiles that it visits.
    grad_scores.data = mask_plan.copies =
        allocate_zeros(mask_plan.splits * mask_plan.elements, context);
  }
  Arguments arguments = preprocess(problem, blocks, outputs, gradients, context);
  arguments.mask_plan = mask_plan;
  arguments.grad_scores = grad_scores;
  arguments.parts[0] = key.parts;
  arguments.parts[1] = value.parts;
  keys.run(arguments, context);
  arguments.parts[0] = query.parts;
  queries.run(arguments, context);
  sum_splits({query, key, value}, problem.dtype, context);
  if (grad_scores.data != nullptr) {
    sum_mask_copies(arguments, context);
  } else if (gradients.mask.data != nullptr) {
    run_mask_gradient(arguments, context);
  }
}

void efficient_mask_gradient(const Problem& problem, const BlockMap& blocks, const Outputs& outputs,
                             const Gradients& gradients, Context& context) {
  Arguments arguments = preprocess(problem, blocks, outputs, gradients, context);
  run_mask_gradient(arguments, context);
}

}  // namespace sdpa_ext::cuda
