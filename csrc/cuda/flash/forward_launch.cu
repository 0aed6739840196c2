// Plans a flash forward on the host: the kernel, its tensor maps and its schedule.
#include "cuda/flash/mask_source.h"
#include "cuda/flash/planning.h"
#include "cuda/flash/tensor_map.h"
#include "cuda/runtime.cuh"

namespace sdpa_ext::cuda {

using namespace flash;

void flash_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  const bool small =
      is_small(int64_t{problem.batch} * problem.heads, problem.query_length, context.hardware);
  const auto& kernel = choose_kernel(forward_kernels(), problem, variant_for(problem), small,
                                     "SDPA_EXT_FORWARD_ROW");
  ForwardArguments arguments{
      .query = make_tensor_map(problem.query, problem.dtype, problem.head_dim, kernel.queries),
      .key = make_tensor_map(problem.key, problem.dtype, problem.head_dim, kernel.keys),
      .value = make_tensor_map(problem.value, problem.dtype, problem.value_dim, kernel.keys),
      .mask = prepare_mask(problem, kernel.key.variant, kernel.queries, context),
      .problem = problem,
      .outputs = outputs,
      .group_size = Divisor(problem.group_size())};

  const Workload work{.batch = problem.batch,
                      .heads = problem.heads,
                      .tiles = ceil_div(problem.query_length, kernel.queries),
                      .uneven = tiles_are_uneven(problem, arguments.mask),
                      .last_tile_first = true,
                      .heads_outermost = batch_shares_bias(problem)};
  const int blocks = count_blocks(work, kernel.blocks_per_multiprocessor, context.hardware);
  arguments.queue.schedule = plan_schedule(work, blocks);
  if (work.uneven && arguments.queue.schedule.size() > blocks) {
    arguments.queue.taken = context.allocate<uint32_t>(1);
    fill_with_zeros(arguments.queue.taken, sizeof(uint32_t), context);
  }
  kernel.launch(arguments, blocks, context);
}

}  // namespace sdpa_ext::cuda
