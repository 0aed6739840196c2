// The short kernel that opens a backward, with each query's LSE and delta.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm80/efficient/arguments.h"
#include "device/tile/softmax.cuh"

namespace sdpa_ext::efficient {

constexpr int kPreprocessThreads = 256;
constexpr int kLanesPerQuery = 4;

template <class Element>
struct alignas(16) Chunk {
  static constexpr int kSize = 16 / sizeof(Element);
  Element values[kSize];
};

template <class Element>
__global__ __launch_bounds__(kPreprocessThreads) void efficient_preprocess_kernel(
    const __grid_constant__ Arguments arguments) {
  const ptx::BesidePreviousKernel beside;
  const Problem& problem = arguments.problem;
  const Work work = arguments.grid.work(problem, blockIdx.x);
  const int query = work.first_row + threadIdx.x / kLanesPerQuery;
  const int row = work.sequence.query_begin + query;
  const bool exists = query < work.sequence.query_length;

  const auto chunks_of = [&](const RowTensor& tensor) {
    return reinterpret_cast<const Chunk<Element>*>(tensor.row<Element>(work.batch, work.head, row));
  };
  const int chunks = exists ? problem.value_dim / Chunk<Element>::kSize : 0;
  const int64_t index = problem.row_index(work.batch, work.head, row);
  const RowStatistics statistics = exists ? arguments.outputs.statistics[index] : RowStatistics{};
  float delta = 0.f;
#pragma unroll 8
  for (int chunk = threadIdx.x % kLanesPerQuery; chunk < chunks; chunk += kLanesPerQuery) {
    const Chunk<Element> out = chunks_of(arguments.outputs.out)[chunk];
    const Chunk<Element> grad_out = chunks_of(arguments.gradients.out)[chunk];
#pragma unroll
    for (int i = 0; i < Chunk<Element>::kSize; ++i) {
      delta =
          fmaf(static_cast<float>(out.values[i]), static_cast<float>(grad_out.values[i]), delta);
    }
  }
  delta = tile::quad_sum(delta);
  if (!exists || threadIdx.x % kLanesPerQuery != 0) return;

  if (arguments.gradients.lse != nullptr) delta -= arguments.gradients.lse[index];
  const auto lse = tile::to_log2_lse<Element>(statistics);
  // A query that sees nothing adds nothing, even if the gradient of its LSE of -inf is NaN.
  if (lse.offset == tile::kInfinity) delta = 0.f;
  *reinterpret_cast<float4*>(arguments.lse_delta + index) = {lse.offset, delta, lse.shift, 0.f};
}

}  // namespace sdpa_ext::efficient
