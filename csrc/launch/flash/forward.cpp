// Plans a flash forward on the host: the kernel, its tensor maps, its splits and its schedule.
#include "launch/flash/mask_source.h"
#include "launch/flash/packed_forward.h"
#include "launch/flash/planning.h"
#include "launch/flash/split_copies.h"
#include "launch/merge.h"
#include "launch/probes.h"
#include "launch/scratch.h"
#include "launch/user_mod.h"
#include "plan/key_splits.h"
#include "plan/packing.h"

namespace sdpa_ext::flash {
namespace {

struct ForwardPlan {
  const cuda::FlashRow* row;
  KeySplits splits;
};

// A small call with few keys would end sooner than a pass over its mask repays.
VariantName forward_variant(const Problem& problem, const Situation& situation) {
  const bool reads_mask_itself = situation.small && problem.key_length <= 128 &&
                                 size_of(problem.dtype) == 2 && needs_a_pass_before(problem);
  return reads_mask_itself ? VariantName::General : variant_for(problem);
}

ForwardPlan plan_with(const Problem& problem, const Situation& situation,
                      const cuda::Context& context) {
  const auto rows = cuda::flash_forward_rows();
  const cuda::FlashRow& row = choose_row(
      rows, problem, forward_variant(problem, situation), "SDPA_EXT_FORWARD_ROW", context,
      [&](VariantName variant) { return find_row(rows, problem, variant, situation); });
  return {&row, plan_key_splits(problem, row.queries, row.keys, context.hardware.multiprocessors,
                                cuda::probes.force_extra_passes)};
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
  const bool must_pack = needs_packing(problem, context.batch_invariant);
  if (must_pack || (context.mod == nullptr && gains_by_packing(problem))) {
    const FlashRow* row = find_packed_row(problem, context.batch_invariant);
    if (row != nullptr) return packed_forward(*row, problem, outputs, context);
    if (must_pack) throw FlashRefused("the tuning table has no row that packs heads for this call");
  }
  clear_uncovered_rows(problem, outputs, context);
  const MaskTabulation tabulation(problem, context);
  const auto [row, splits] = plan_forward(problem, context);
  const MaskSource mask =
      prepare_mask(problem, row->key.variant, row->queries, context, /*transposed_too=*/false);
  ForwardArguments arguments = forward_arguments(problem, outputs, mask, row->queries, row->keys);
  arguments.splits = Divisor(splits.count);
  arguments.split_results = allocate_split_results(problem, splits.count, context);

  const Workload work = tiles_of_queries(problem, mask, row->queries);
  const int blocks = count_blocks(work, row->blocks_per_sm, context.hardware);
  arguments.queue.schedule = plan_schedule(work, blocks);
  if (schedules_dynamically(problem, work) && arguments.queue.schedule.size() > blocks) {
    arguments.queue.taken = allocate_zeros<uint32_t>(1, context);
  }
  split_keys(arguments, row->key.head_dim, row->keys, context);
  const Grid2D grid{static_cast<unsigned>(blocks), static_cast<unsigned>(splits.count)};
  row->kernel->launch(&arguments, grid, context, LaunchOrder::Early);
  merge_splits(problem, outputs, arguments.split_results, context);
}

}  // namespace sdpa_ext::cuda
