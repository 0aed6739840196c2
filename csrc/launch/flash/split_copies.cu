#include "launch/flash/split_copies.h"

#include "device/sm90/forward/split_keys.cuh"
#include "launch/flash/planning.h"
#include "launch/runtime.h"
#include "launch/scratch.h"

namespace sdpa_ext::flash {
namespace {

// A quarter of the multiprocessors can keep the memory busy, while the others start on the heads
// that are done. That needs many heads, and many work tiles to make up for the blocks that start
// late.
bool can_run_beside(const ForwardArguments& arguments, const Hardware& hardware) {
  const Problem& problem = arguments.problem;
  return int64_t{problem.batch} * problem.kv_heads >= 8 &&
         arguments.queue.schedule.size() >= 3 * hardware.multiprocessors;
}

}  // namespace

void split_keys(ForwardArguments& arguments, int dim, int tile_keys, cuda::Context& context,
                const Gradients& unwritten) {
  const Problem& problem = arguments.problem;
  if (problem.dtype != DType::Float32) return;
  const auto room = [&](const RowTensor& gradient, int columns) {
    if (gradient.data != nullptr && columns == dim) return gradient;
    return cuda::allocate_rows(problem, problem.kv_heads, problem.stored_keys(), dim, context);
  };
  const RowTensor key = room(unwritten.key, problem.head_dim);
  const RowTensor value = room(unwritten.value, problem.value_dim);
  arguments.key = make_tensor_map(key, problem.dtype, dim, tile_keys);
  arguments.value = make_tensor_map(value, problem.dtype, dim, tile_keys);

  SplitKeys& progress = arguments.split_keys;
  progress.tiles_per_head = problem.tiles_per_head(problem.stored_keys(), tile_keys);
  const int64_t tiles = checked_tile_count(int64_t{problem.stored_batch()} * problem.kv_heads *
                                           progress.tiles_per_head);
  progress.factors = context.allocate<float>(tiles * 2 * tile_keys);

  const Workload runs{.batch = problem.batch,
                      .heads = problem.kv_heads,
                      .tiles = SplitKeys::runs(problem.key_length, tile_keys, dim),
                      .heads_outermost = arguments.queue.schedule.heads_outermost};
  const int count = checked_tile_count(int64_t{runs.batch} * runs.heads * runs.tiles);
  cuda::LaunchShape shape{dim3(ceil_div(count, 2)), 64, cuda::LaunchOrder::Early};
  if (can_run_beside(arguments, context.hardware)) {
    shape.blocks = ceil_div(context.hardware.multiprocessors, 4);
    shape.threads = kMostSplitThreads;
    uint32_t* counters = cuda::allocate_zeros<uint32_t>(1 + runs.batch * runs.heads, context);
    progress.finished = counters + 1;
    if (arguments.queue.taken == nullptr) arguments.queue.taken = counters;
  }
  const SplitKeysArguments split{problem,
                                 key,
                                 value,
                                 progress,
                                 Divisor(tile_keys),
                                 Divisor(runs.tiles),
                                 plan_schedule(runs, 1)};
  if (dim == 32) cuda::launch<split_keys_kernel<32>>(shape, context, split);
  if (dim == 64) cuda::launch<split_keys_kernel<64>>(shape, context, split);
  if (dim == 128) cuda::launch<split_keys_kernel<128>>(shape, context, split);
}

}  // namespace sdpa_ext::flash
