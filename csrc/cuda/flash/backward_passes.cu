#include "cuda/flash/backward_passes.h"

#include "cuda/element.cuh"
#include "cuda/flash/query_tile.cuh"
#include "cuda/ptx/ordering.cuh"
#include "cuda/runtime.cuh"

namespace sdpa_ext::flash {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

SDPA_DEVICE Crew whole_block() { return {static_cast<int>(threadIdx.x / 32), kWarps}; }

// Blocks take the query tiles from the last to the first. The main kernel goes the other way, and
// so each finds in the L2 cache what the one before it touched last.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ BackwardArguments arguments, Counters counters) {
  ptx::allow_next_kernel();
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < counters.size; i += gridDim.x * kThreads) {
    counters.data[i] = 0;
  }
  const QueryTilePass<Element> pass(arguments, gridDim.x - 1 - blockIdx.x);
  if (!pass.exists()) return;
  const bool any_shift = __syncthreads_or(pass.prepare(whole_block(), ReadAhead<1>()));
  if (threadIdx.x == 0) pass.record_shift(any_shift);
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    finish_query_kernel(const __grid_constant__ BackwardArguments arguments) {
  ptx::wait_for_previous_kernel();
  const Chores& chores = arguments.chores;
  for (int number = chores.tiles - 1 - blockIdx.x; number >= 0; number -= gridDim.x) {
    if (chores.warps > 0 && number < __ldcg(chores.unfinished + number % chores.warps)) continue;
    QueryTilePass<Element>(arguments, number).finish(whole_block(), ReadAhead<1>());
  }
}

// A warp takes eight queries of one chunk of 16 keys. The gradient's rows need not be aligned.
template <class Target>
__global__ void __launch_bounds__(kThreads)
    finish_mask_kernel(const ScoreTensor target, const MaskGradient plan, int queries, int keys,
                       int tile_queries, int64_t parts) {
  const int64_t part = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (part >= parts) return;
  const int groups = tile_queries / 8;
  const int tiles = ceil_div(queries, tile_queries);
  const int chunk = part % plan.sum_chunks;
  const int group = part / plan.sum_chunks % groups;
  const int block = part / plan.sum_chunks / groups;
  const int64_t index = sum_index(block, plan.sum_chunks, chunk, tile_queries, 8 * group);
  const float4 sum = __ldcs(reinterpret_cast<const float4*>(plan.sums) + index + tile::lane());
  const float values[] = {sum.x, sum.y, sum.z, sum.w};
  Target* plane = static_cast<Target*>(target.data) + int64_t{block / tiles} * queries * keys;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int query =
        block % tiles * tile_queries + 8 * group + tile::first_column_of_lane() + i % 2;
    const int key = 16 * chunk + tile::first_row_of_lane() + i / 2 * 8;
    if (query < queries && key < keys) plane[int64_t{query} * keys + key] = Target(values[i]);
  }
}

// Rounds dense (planes, rows, columns) sums into a tensor, four columns to a thread.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    finish_rows_kernel(const float4* sums, const RowTensor target, int heads, int rows, int columns,
                       int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= count) return;
  const int64_t row = index / (columns / 4);
  const int plane = row / rows;
  Element* start = target.row<Element>(plane / heads, plane % heads, row % rows);
  const float4 sum = sums[index];
  reinterpret_cast<uint2*>(start)[index % (columns / 4)] = {ptx::pack<Element>(sum.x, sum.y),
                                                            ptx::pack<Element>(sum.z, sum.w)};
}

template <class Element>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const float* source, Element* target, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) target[index] = Element(source[index]);
}

cuda::LaunchShape shape_for(int64_t items, int64_t items_per_block) {
  return {dim3(ceil_div(items, items_per_block)), kThreads};
}

template <class Target>
void finish_mask(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const MaskGradient& plan = arguments.mask_gradient;
  if (plan.route == MaskGradientRoute::Tiles) {
    const int64_t parts = plan.floats / 128;
    cuda::launch<finish_mask_kernel<Target>>(shape_for(parts, kWarps), context,
                                             arguments.gradients.mask, plan, problem.query_length,
                                             problem.key_length, arguments.blocks.queries, parts);
  } else if (plan.route == MaskGradientRoute::Scatter) {
    cuda::launch<round_kernel<Target>>(shape_for(plan.floats, kThreads), context, plan.sums,
                                       static_cast<Target*>(arguments.gradients.mask.data),
                                       plan.floats);
  }
}

template <class Element>
void finish_rows(const Problem& problem, const RowTensor& sums, const RowTensor& target,
                 int columns, const cuda::Context& context) {
  const int64_t count =
      int64_t{problem.stored_batch()} * problem.kv_heads * problem.stored_keys() * columns / 4;
  cuda::launch<finish_rows_kernel<Element>>(
      shape_for(count, kThreads), context, static_cast<const float4*>(sums.data), target,
      problem.kv_heads, problem.stored_keys(), columns, count);
}

}  // namespace

void prepare_backward(const BackwardArguments& arguments, Counters counters,
                      const cuda::Context& context) {
  cuda::with_element(arguments.problem.dtype, [&]<class Element>() {
    cuda::launch<prepare_kernel<Element>>({dim3(arguments.chores.prepared_before), kThreads},
                                          context, arguments, counters);
  });
}

void finish_backward(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Gradients& gradients = arguments.gradients;
  const Splits& splits = arguments.splits;
  cuda::with_element(problem.dtype, [&]<class Element>() {
    if (arguments.blocks.sums != nullptr) {
      const dim3 blocks(lesser<int>(arguments.chores.tiles, 6 * context.hardware.multiprocessors));
      cuda::launch<finish_query_kernel<Element>>({blocks, kThreads, 0, cuda::Start::Early}, context,
                                                 arguments);
    }
    if (splits.count.value() > 1) {
      finish_rows<Element>(problem, splits.key_sums, gradients.key, problem.head_dim, context);
      finish_rows<Element>(problem, splits.value_sums, gradients.value, problem.value_dim, context);
    }
    if (gradients.mask.dtype == DType::Float32) {
      finish_mask<float>(arguments, context);
    } else {
      finish_mask<Element>(arguments, context);
    }
  });
}

}  // namespace sdpa_ext::flash
