// Plans a flash forward on the host: the kernel, its tensor maps, its splits and its schedule.
#include "launch/flash/mask_source.h"
#include "launch/flash/packed_forward.h"
#include "launch/flash/planning.h"
#include "launch/flash/split_copies.h"
#include "launch/merge.h"
#include "launch/probes.h"
#include "launch/user_mod.h"

namespace sdpa_ext::flash {
namespace {

const cuda::FlashRow& choose_forward_row(const Problem& problem, const cuda::Context& context) {
  return choose_row(problem, variant_for(problem), context, [&](VariantName variant) {
    const AllowedRows rows = cuda::probes.forward_rows(context.selected_row);
    return choose_forward(cuda::flash_forward_rows(), problem, variant, context.hardware, rows).row;
  });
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
  const FlashRow& row = choose_forward_row(problem, context);
  const int splits = choose_key_splits(problem, row.queries, row.keys,
                                       context.hardware.multiprocessors, probes.force_extra_passes);
  const MaskSource mask =
      prepare_mask(problem, row.key.variant, row.queries, context, /*transposed_too=*/false);
  ForwardArguments arguments = forward_arguments(problem, outputs, mask, row.queries, row.keys);
  arguments.splits = Divisor(splits);
  arguments.split_results = allocate_split_results(problem, splits, context);

  const Workload work = tiles_of_queries(problem, mask, row.queries);
  const int blocks = count_blocks(work, row.blocks_per_sm, context.hardware);
  arguments.queue = plan_queue(work, blocks, context);
  split_keys(arguments, row.key.head_dim, row.keys, context);
  const Grid2D grid{static_cast<unsigned>(blocks), static_cast<unsigned>(splits)};
  row.kernel->launch(&arguments, grid, context, LaunchOrder::Early);
  merge_splits(problem, outputs, arguments.split_results, context);
}

}  // namespace sdpa_ext::cuda
