// Plans dQ's own pass on the host: its tensor maps and its schedule.
#include "cuda/flash/backward_passes.h"
#include "cuda/flash/mask_source.h"
#include "cuda/flash/planning.h"
#include "cuda/runtime.cuh"

namespace sdpa_ext::flash {

void run_grad_query_pass(const CompiledKernel<GradQueryArguments>& kernel,
                         const BackwardArguments& backward, const cuda::Context& context) {
  const Problem& problem = backward.problem;
  const auto map_of = [&](const RowTensor& rows) {
    return make_tensor_map(rows, problem.dtype, problem.value_dim, kernel.queries);
  };
  GradQueryArguments arguments{
      forward_arguments(problem, backward.outputs, for_tiles_of(kernel.queries, backward.mask),
                        kernel.queries, kernel.keys),
      map_of(backward.gradients.out), map_of(backward.outputs.out), backward.gradients,
      backward.blocks};
  const Workload work = tiles_of_queries(problem, backward.mask, kernel.queries);
  const int blocks = count_blocks(work, kernel.blocks_per_multiprocessor, context.hardware);
  arguments.queue.schedule = plan_schedule(work, blocks);
  if (uint32_t* counters = backward.queue.taken) {
    cuda::fill_with_zeros(counters, kMostPasses * sizeof(uint32_t), context);
    arguments.queue.taken = counters + kMostPasses - 1;
  }
  kernel.launch(arguments, blocks, context);
}

}  // namespace sdpa_ext::flash
