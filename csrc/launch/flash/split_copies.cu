#include "launch/flash/split_copies.h"

#include "device/sm90/forward/split_keys.cuh"
#include "launch/flash/planning.h"
#include "launch/runtime.h"

namespace sdpa_ext::flash {
namespace {

RowTensor allocate_rows(const Problem& problem, int heads, int rows, int dim,
                        cuda::Context& context) {
  float* data = context.allocate<float>(int64_t{problem.stored_batch()} * heads * rows * dim);
  return dense_rows(problem, data, heads, rows, dim);
}

}  // namespace

cuda::LaunchOrder split_keys(ForwardArguments& arguments, int dim, int tile_keys,
                             cuda::Context& context, const Gradients& unwritten) {
  const Problem& problem = arguments.problem;
  if (problem.dtype != DType::Float32) return cuda::LaunchOrder::InOrder;
  const auto room = [&](const RowTensor& gradient, int columns) {
    if (gradient.data != nullptr && columns == dim) return gradient;
    return allocate_rows(problem, problem.kv_heads, problem.stored_keys(), dim, context);
  };
  const int tiles = ceil_div(problem.key_length, tile_keys);
  const int per_head = problem.tiles_per_head(problem.stored_keys(), tile_keys);
  const int64_t count =
      checked_tile_count(int64_t{problem.stored_batch()} * problem.kv_heads * per_head);
  const SplitKeysArguments split{problem,
                                 room(unwritten.key, problem.head_dim),
                                 room(unwritten.value, problem.value_dim),
                                 {context.allocate<float>(count * 2 * tile_keys), per_head},
                                 Divisor(tiles),
                                 Divisor(problem.kv_heads)};
  arguments.key = make_tensor_map(split.key, problem.dtype, dim, tile_keys);
  arguments.value = make_tensor_map(split.value, problem.dtype, dim, tile_keys);
  arguments.key_factors = split.factors;

  const dim3 blocks(checked_tile_count(int64_t{problem.batch} * problem.kv_heads * tiles), 2);
  const cuda::LaunchShape shape{blocks, kThreadsPerSplitRow * tile_keys};
  if (dim == 32) cuda::launch<split_keys_kernel<32>>(shape, context, split);
  if (dim == 64) cuda::launch<split_keys_kernel<64>>(shape, context, split);
  if (dim == 128) cuda::launch<split_keys_kernel<128>>(shape, context, split);
  return cuda::LaunchOrder::ProgrammaticDependent;
}

RowTensor allocate_split_queries(const Problem& problem, int dim, cuda::Context& context) {
  return allocate_rows(problem, problem.heads, problem.stored_queries(), dim, context);
}

}  // namespace sdpa_ext::flash
