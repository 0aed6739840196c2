// Plans a flash forward on the host: the kernel, its tensor maps, its splits and its schedule.
#include "core/key_splits.h"
#include "cuda/flash/mask_source.h"
#include "cuda/flash/planning.h"
#include "cuda/runtime.cuh"

namespace sdpa_ext::flash {
namespace {

struct ForwardPlan {
  const ForwardKernel* kernel;
  KeySplits splits;
};

ForwardPlan plan_with(const Problem& problem, const Situation& situation,
                      const cuda::Context& context) {
  const ForwardKernel& kernel = choose_kernel(forward_kernels(), problem, variant_for(problem),
                                              situation, "SDPA_EXT_FORWARD_ROW");
  return {&kernel, plan_key_splits(problem, kernel.queries, kernel.keys,
                                   context.hardware.multiprocessors, context.forces_extra_passes)};
}

// Short tiles and split keys are two ways to fill the chip. With many keys, the second alone is
// the faster.
ForwardPlan plan_forward(const Problem& problem, const cuda::Context& context) {
  Situation situation = forward_situation(problem, context.hardware);
  if (!situation.small) return plan_with(problem, situation, context);
  const ForwardPlan small = plan_with(problem, situation, context);
  situation.small = false;
  const ForwardPlan usual = plan_with(problem, situation, context);
  const bool usual_wins =
      usual.splits.count > 1 && usual.splits.microseconds < small.splits.microseconds;
  return usual_wins ? usual : small;
}

}  // namespace
}  // namespace sdpa_ext::flash

namespace sdpa_ext::cuda {

using namespace flash;

void flash_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  const auto [kernel, splits] = plan_forward(problem, context);
  const MaskSource mask = prepare_mask(problem, kernel->key.variant, kernel->queries, context);
  ForwardArguments arguments =
      forward_arguments(problem, outputs, mask, kernel->queries, kernel->keys);
  arguments.splits = Divisor(splits.count);
  arguments.split_results = allocate_split_results(problem, splits.count, context);

  const Workload work = tiles_of_queries(problem, mask, kernel->queries);
  const int blocks = count_blocks(work, kernel->blocks_per_multiprocessor, context.hardware);
  arguments.queue.schedule = plan_schedule(work, blocks);
  if (counts_tickets(problem, work) && arguments.queue.schedule.size() > blocks) {
    arguments.queue.taken = context.allocate<uint32_t>(1);
    fill_with_zeros(arguments.queue.taken, sizeof(uint32_t), context);
  }
  kernel->launch(arguments, blocks, context);
  merge_splits(problem, outputs, arguments.split_results, context);
}

}  // namespace sdpa_ext::cuda
