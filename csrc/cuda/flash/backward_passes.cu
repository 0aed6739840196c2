#include "cuda/flash/backward_passes.h"

#include "cuda/flash/element.cuh"
#include "cuda/flash/row_terms.cuh"
#include "cuda/flash/transposed_sums.cuh"
#include "cuda/runtime.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_ext::flash {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// Takes one query tile of one head. Blocks run from the last tile to the first: the main kernel
// goes the other way, and so each finds in the L2 cache what the one before it touched last.
struct QueryTile {
  int batch, head, tile;

  SDPA_DEVICE QueryTile(int heads, int tiles) {
    const int index = gridDim.x - 1 - blockIdx.x;
    head = index % heads;
    tile = index / heads % tiles;
    batch = index / heads / tiles;
  }
};

template <class Element>
SDPA_DEVICE float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = ptx::unpack<Element>(left[i]), y = ptx::unpack<Element>(right[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

// A quad takes a row at a time.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const Problem problem, const Outputs outputs, const Gradients gradients,
                   const QueryBlocks blocks, uint32_t* counters) {
  if (counters != nullptr && blockIdx.x == 0 && threadIdx.x < 2) counters[threadIdx.x] = 0;
  const auto [batch, head, tile] =
      QueryTile(problem.heads, ceil_div(problem.query_length, blocks.queries));
  const Sequence sequence = sequence_of(problem, batch);
  const int first_query = tile * blocks.queries;
  if (first_query >= sequence.query_length) return;
  const int block = blocks.index(problem, sequence, batch, head, tile);

  if (blocks.sums != nullptr) {
    float4* sums = blocks.sums + sum_index(block, blocks.sum_chunks, 0, blocks.queries, 0);
    for (int i = threadIdx.x; i < blocks.sum_chunks * blocks.queries * 4; i += kThreads) sums[i] = {};
  }

  float* terms = blocks.terms + int64_t{block} * floats_in_row_terms(blocks.queries);
  bool any_shift = false;
  for (int query = threadIdx.x / 4; query < blocks.queries; query += kThreads / 4) {
    const int row = sequence.query_begin + first_query + query;
    tile::WeightRecipe recipe{0.f, tile::kInfinity};
    float delta = 0.f;
    if (first_query + query < sequence.query_length) {
      const int64_t index = problem.row_index(batch, head, row);
      const RowStatistics statistics = outputs.statistics[index];
      if (gradients.lse != nullptr && threadIdx.x % 4 == 0) delta = -gradients.lse[index];
      const auto* out = reinterpret_cast<const uint4*>(outputs.out.row<Element>(batch, head, row));
      const auto* grad = reinterpret_cast<const uint4*>(gradients.out.row<Element>(batch, head, row));
#pragma unroll 4
      for (int i = threadIdx.x % 4; i < problem.value_dim / 8; i += 4) {
        delta += dot<Element>(__ldg(out + i), __ldg(grad + i));
      }
      recipe = tile::weight_recipe<Element>(statistics);
    }
    delta = tile::quad_sum(delta);
    any_shift |= recipe.shift != 0.f;
    // A row that sees nothing adds nothing, whatever gradient its LSE of -inf was given.
    if (recipe.offset == tile::kInfinity) delta = 0.f;
    const int term = threadIdx.x % 4;
    const float value = term == 0 ? recipe.offset : term == 1 ? delta : recipe.shift;
    if (term < 3) terms[term * blocks.queries + term_position(query)] = value;
  }
  any_shift = __syncthreads_or(any_shift);
  if (threadIdx.x < 4) reinterpret_cast<int*>(terms)[3 * blocks.queries + threadIdx.x] = any_shift;
}

// A warp takes eight queries at a time, and 64 of their columns.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    finish_query_kernel(const Problem problem, const RowTensor target, const QueryBlocks blocks) {
  const auto [batch, head, tile] =
      QueryTile(problem.heads, ceil_div(problem.query_length, blocks.queries));
  const Sequence sequence = sequence_of(problem, batch);
  const int rows = lesser(sequence.query_length - tile * blocks.queries, blocks.queries);
  const int block = blocks.index(problem, sequence, batch, head, tile);
  const int panels = ceil_div(blocks.sum_chunks, 4);
  for (int part = threadIdx.x / 32; part < ceil_div(rows, 8) * panels; part += kWarps) {
    const int first_query = part / panels * 8;
    const int first_chunk = part % panels * 4;
    float4 sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_chunk + i >= blocks.sum_chunks) continue;
      const int64_t index =
          sum_index(block, blocks.sum_chunks, first_chunk + i, blocks.queries, first_query);
      sums[i] = __ldcs(blocks.sums + index + tile::lane());
    }
    const int query = first_query + tile::first_row_of_lane();
    const int row = sequence.query_begin + tile * blocks.queries + query;
    Element* start = target.row<Element>(batch, head, row) + 16 * first_chunk;
    tile::store_pairs<64>(
        query < rows ? start : nullptr, problem.head_dim - 16 * first_chunk, [&](int j) {
          const float4 sum = sums[j / 2];
          const float2 pair = j % 2 == 0 ? float2{sum.x, sum.y} : float2{sum.z, sum.w};
          return ptx::transpose_matrix(
              ptx::pack<Element>(pair.x * problem.scale, pair.y * problem.scale));
        });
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
    const int query = block % tiles * tile_queries + 8 * group + tile::first_column_of_lane() + i % 2;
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

cuda::LaunchShape block_for_each_query_tile(const BackwardArguments& arguments) {
  const Problem& problem = arguments.problem;
  const int tiles = ceil_div(problem.query_length, arguments.blocks.queries);
  return shape_for(int64_t{problem.batch} * problem.heads * tiles, 1);
}

template <class Target>
void finish_mask(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const MaskGradient& plan = arguments.mask_gradient;
  if (plan.route == MaskGradientRoute::Tiles) {
    const int64_t parts = plan.floats / 128;
    cuda::launch<finish_mask_kernel<Target>>(
        shape_for(parts, kWarps), context, arguments.gradients.mask, plan, problem.query_length,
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
  const int64_t count = int64_t{problem.stored_batch()} * problem.kv_heads * problem.stored_keys() * columns / 4;
  cuda::launch<finish_rows_kernel<Element>>(shape_for(count, kThreads), context,
                                            static_cast<const float4*>(sums.data), target,
                                            problem.kv_heads, problem.stored_keys(), columns, count);
}

}  // namespace

void prepare_backward(const BackwardArguments& arguments, const Outputs& outputs,
                      const cuda::Context& context) {
  with_element(arguments.problem.dtype, [&]<class Element>() {
    cuda::launch<prepare_kernel<Element>>(block_for_each_query_tile(arguments), context,
                                          arguments.problem, outputs, arguments.gradients,
                                          arguments.blocks, arguments.queue.taken);
  });
}

void finish_backward(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Gradients& gradients = arguments.gradients;
  const Splits& splits = arguments.splits;
  with_element(problem.dtype, [&]<class Element>() {
    if (arguments.blocks.sums != nullptr) {
      cuda::launch<finish_query_kernel<Element>>(block_for_each_query_tile(arguments), context,
                                                 problem, gradients.query, arguments.blocks);
    }
    if (splits.count() > 1) {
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
