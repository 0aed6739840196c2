// Plans dQ's own pass on the host: its tensor maps and its schedule.
#include "launch/flash/backward_passes.h"
#include "launch/flash/mask_source.h"
#include "launch/flash/planning.h"
#include "launch/flash/split_copies.h"
#include "launch/scratch.h"

namespace sdpa_ext::flash {

void run_grad_query_pass(const cuda::FlashRow& row, const BackwardArguments& backward,
                         const SplitQueries& copies, cuda::Context& context) {
  const Problem& problem = backward.problem;
  const auto map_of = [&](const RowTensor& rows) {
    return make_tensor_map(rows, problem.dtype, problem.value_dim, row.dq_queries);
  };
  GradQueryArguments arguments{
      forward_arguments(problem, backward.outputs, for_tiles_of(row.dq_queries, backward.mask),
                        row.dq_queries, row.dq_keys),
      map_of(backward.gradients.out),
      map_of(backward.outputs.out),
      backward.gradients,
      backward.blocks,
      copies};
  const Workload work = tiles_of_queries(problem, backward.mask, row.dq_queries);
  const int blocks = count_blocks(work, 1, context.hardware);
  if (uint32_t* counters = backward.queue.taken) {
    cuda::clear_scratch(counters, kMostPasses * sizeof(uint32_t), context);
    arguments.queue = {plan_schedule(work, blocks), counters + kMostPasses - 1};
  } else {
    arguments.queue = plan_queue(work, blocks, context);
  }
  split_keys(arguments, row.key.head_dim, row.dq_keys, context, backward.gradients);
  row.dq_kernel->launch(&arguments, {static_cast<unsigned>(blocks)}, context,
                        cuda::LaunchOrder::Early);
}

}  // namespace sdpa_ext::flash
