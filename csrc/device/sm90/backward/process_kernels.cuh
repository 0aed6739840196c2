// The short kernels before and after the flash backward kernel.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/backward/query_tile.cuh"

namespace sdpa_ext::flash {

constexpr int kPassThreads = 256;
constexpr int kPassWarps = kPassThreads / 32;

SDPA_DEVICE WarpTeam whole_block() {
  return {static_cast<int>(threadIdx.x / 32), static_cast<int>(blockDim.x / 32)};
}

// Blocks take the query tiles from the last to the first. The main kernel goes the other way, and
// so each finds in the L2 cache what the one before it touched last.
template <class Element>
__global__ void __launch_bounds__(kPassThreads)
    preprocess_kernel(const __grid_constant__ ProcessArguments arguments, Counters counters) {
  const ptx::BesidePreviousKernel beside;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < counters.size;
       i += gridDim.x * blockDim.x) {
    counters.data[i] = 0;
  }
  const QueryTilePass<Element> pass(arguments, gridDim.x - 1 - blockIdx.x);
  if (!pass.exists()) return;
  pass.prefetch(threadIdx.x, blockDim.x);
  const bool any_shift = __syncthreads_or(pass.preprocess(whole_block(), ReadAhead<1>()));
  if (threadIdx.x == 0) pass.record_shift(any_shift);
}

template <class Element>
__global__ void __launch_bounds__(kPassThreads)
    postprocess_query_kernel(const __grid_constant__ ProcessArguments arguments) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const ProcessQueue& processing = arguments.processing;
  for (int number = processing.tiles - 1 - blockIdx.x; number >= 0; number -= gridDim.x) {
    if (processing.warps > 0 && number < __ldcg(processing.unfinished + number % processing.warps))
      continue;
    QueryTilePass<Element>(arguments, number).postprocess(whole_block(), ReadAhead<1>());
  }
}

// A warp takes eight queries of one chunk of 16 keys. The gradient's rows need not be aligned.
template <class Target>
__global__ void __launch_bounds__(kPassThreads)
    postprocess_mask_kernel(const ScoreTensor target, const MaskGradient plan, int queries,
                            int keys, int tile_queries, int64_t parts) {
  const int64_t part = int64_t{blockIdx.x} * kPassWarps + threadIdx.x / 32;
  ptx::wait_for_previous_kernel();
  if (part >= parts) return;
  const int groups = tile_queries / 8;
  const int tiles = ceil_div(queries, tile_queries);
  const int chunk = part % plan.chunks;
  const int group = part / plan.chunks % groups;
  const int block = part / plan.chunks / groups;
  const int64_t index = accumulator_index(block, plan.chunks, chunk, tile_queries, 8 * group);
  const float4 sum =
      __ldcs(reinterpret_cast<const float4*>(plan.accumulator) + index + tile::lane());
  const float values[] = {sum.x, sum.y, sum.z, sum.w};
  Target* batch_head = static_cast<Target*>(target.data) + int64_t{block / tiles} * queries * keys;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int query =
        block % tiles * tile_queries + 8 * group + tile::first_column_of_lane() + i % 2;
    const int key = 16 * chunk + tile::first_row_of_lane() + i / 2 * 8;
    if (query < queries && key < keys) batch_head[int64_t{query} * keys + key] = Target(values[i]);
  }
}

template <class Element>
__global__ void __launch_bounds__(kPassThreads)
    round_kernel(const float* source, Element* target, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kPassThreads + threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (index < count) target[index] = Element(source[index]);
}

}  // namespace sdpa_ext::flash
