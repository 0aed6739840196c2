// The efficient kernels' entry points.
#include "device/sm80/efficient/mask_gradient.cuh"
#include "device/sm80/efficient/preprocess.cuh"
#include "launch/element.cuh"
#include "launch/merge.h"
#include "launch/probes.h"
#include "launch/rows.h"
#include "launch/runtime.h"
#include "launch/scratch.h"
#include "launch/split_sums.h"
#include "plan/efficient_choice.h"

namespace sdpa_ext::cuda {
namespace {

using namespace efficient;

void check_served(int row, const Problem& problem, const Hardware& hardware) {
  if (row >= 0) return;
  throw std::runtime_error("sdpa_ext: no efficient kernel serves head dim " +
                           std::to_string(problem.widest_dim()) + " in " +
                           std::to_string(hardware.shared_memory) + " bytes of shared memory");
}

Choice choose_rows(const Problem& problem, bool backward, const Context& context) {
  const int selected = context.selected_row;
  AllowedRows rows = backward ? probes.backward_rows(selected) : probes.forward_rows(selected);
  // They read no pages, and each would be one more kernel to compile for a mod.
  rows.alternatives &= !problem.is_paged() && context.mod == nullptr;
  const Choice choice = choose(problem, backward, context.hardware, rows);
  check_served(choice.queries.row, problem, context.hardware);
  return choice;
}

// Of any pass but the mask's gradient.
void run_pass(const PassChoice& pass, Arguments& arguments, const Context& context) {
  const Problem& problem = arguments.problem;
  arguments.grid = plan_grid(problem, kTiles[pass.row], context.hardware);
  efficient_rows()[pass.row]
      .kernel(problem.dtype, problem.is_paged())
      .launch(&arguments, {arguments.grid.blocks(), static_cast<unsigned>(pass.splits)}, context,
              LaunchOrder::Early);
}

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

// Has no address if each pass is to compute its own dS.
ScoreTensor allocate_stored_scores(const Problem& problem, const Choice& choice, Context& context) {
  const Config &of_queries = kTiles[choice.queries.row], &of_keys = kTiles[choice.keys.row];
  if (!of_keys.can_share_grad_scores() || context.spares_memory || context.mod != nullptr ||
      problem.is_ragged() ||
      !(probes.force_extra_passes ||
        repays_stored_scores(problem, of_queries, of_keys, context.hardware))) {
    return {};
  }
  const int64_t count = problem.row_count() * problem.key_length;
  const int64_t head = int64_t{problem.query_length} * problem.key_length;
  // The passes' tiles differ, so one may visit scores that the other has skipped.
  const bool skips = problem.window.bounded() || problem.has_mask();
  float* data = skips ? allocate_zeros(count, context) : context.allocate<float>(count);
  return {data, DType::Float32, problem.heads * head, head, problem.key_length, 1};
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
  const int row = find_tile(Pass::MaskGradient, size_of(problem.dtype), problem.widest_dim(),
                            context.hardware.shared_memory);
  check_served(row, problem, context.hardware);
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
  const PassChoice pass = choose_rows(problem, /*backward=*/false, context).queries;
  arguments.split_results = allocate_split_results(problem, pass.splits, context);
  run_pass(pass, arguments, context);
  merge_splits(problem, outputs, arguments.split_results, context);
}

void efficient_backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                        bool ordered, Context& context) {
  const BlockMap blocks = map_blocks(problem, context);
  const Choice choice = choose_rows(problem, /*backward=*/true, context);
  const PassChoice &queries = choice.queries, &keys = choice.keys;
  const SplitSum query = queries.splits > 1
                             ? split_by_queries(problem, gradients, queries.splits, context)
                             : SplitSum{};
  const auto [key, value] =
      keys.splits > 1 ? split_by_keys(problem, gradients, keys.splits, Parts::Stored, context)
                      : KeySums{};
  MaskPlan mask_plan{};
  ScoreTensor grad_scores{};
  const MaskSum mask_sum = choose_mask_sum(problem, gradients.mask, kTiles[queries.row], ordered);
  if (mask_sum != MaskSum::OwnPass) {
    mask_plan = plan_mask_gradient(problem, gradients.mask, kTiles[queries.row], context.hardware);
  }
  if (mask_sum == MaskSum::OfCopies) {
    grad_scores = as_copies(gradients.mask, mask_plan);
    grad_scores.data = mask_plan.copies =
        allocate_zeros(mask_plan.splits * mask_plan.elements, context);
  } else if (mask_sum == MaskSum::InPlace) {
    grad_scores = gradients.mask;
    fill_bytes(grad_scores.data, 0, mask_plan.elements * sizeof(float), context);
  }
  const ScoreTensor stored_scores = allocate_stored_scores(problem, choice, context);
  Arguments arguments = preprocess(problem, blocks, outputs, gradients, context);
  arguments.stored_scores = stored_scores;
  arguments.mask_plan = mask_plan;
  arguments.grad_scores = grad_scores;
  arguments.parts[0] = key.parts;
  arguments.parts[1] = value.parts;
  run_pass(keys, arguments, context);
  arguments.parts[0] = query.parts;
  run_pass(queries, arguments, context);
  sum_splits({query, key, value}, problem.dtype, context);
  if (mask_sum == MaskSum::OfCopies) {
    sum_mask_copies(arguments, context);
  } else if (mask_sum == MaskSum::OwnPass && gradients.mask.data != nullptr) {
    run_mask_gradient(arguments, context);
  }
}

void efficient_mask_gradient(const Problem& problem, const BlockMap& blocks, const Outputs& outputs,
                             const Gradients& gradients, Context& context) {
  Arguments arguments = preprocess(problem, blocks, outputs, gradients, context);
  run_mask_gradient(arguments, context);
}

}  // namespace sdpa_ext::cuda
