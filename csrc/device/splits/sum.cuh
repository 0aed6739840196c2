// Adds up the parts of gradients in a fixed order, and rounds them.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/ordering.cuh"
#include "device/splits/sum.h"

namespace sdpa_ext {

struct SplitSums {
  static constexpr int kMost = 3;

  SplitSum each[kMost];
  int threads_per_row;  // Each takes four columns.
};

constexpr int kSumThreads = 256;

// blockIdx.y names the gradient.
template <class Element>
__global__ void __launch_bounds__(kSumThreads)
    sum_splits_kernel(const __grid_constant__ SplitSums sums) {
  ptx::allow_next_kernel();
  const SplitSum& sum = sums.each[blockIdx.y];
  const uint32_t index =
      blockIdx.x * (kSumThreads / sums.threads_per_row) + threadIdx.x / sums.threads_per_row;
  const int column = threadIdx.x % sums.threads_per_row * 4;
  const int row = index % sum.rows;
  const int head = index / sum.rows % sum.heads;
  const int batch = index / sum.rows / sum.heads;
  ptx::wait_for_previous_kernel();
  if (batch >= sum.batch || column >= sum.columns) return;
  float4 total{};
#pragma unroll 4
  for (int part = 0; part < sum.count; ++part) {
    const float* source = sum.parts.row<float>(batch, head * sum.count + part, row) + column;
    const float4 addend = __ldcs(reinterpret_cast<const float4*>(source));
    total = {total.x + addend.x, total.y + addend.y, total.z + addend.z, total.w + addend.w};
  }
  Element* target = sum.total.row<Element>(batch, head, row) + column;
  if constexpr (sizeof(Element) == 4) {
    *reinterpret_cast<float4*>(target) = total;
  } else {
    *reinterpret_cast<uint2*>(target) = {ptx::pack<Element>(total.x, total.y),
                                         ptx::pack<Element>(total.z, total.w)};
  }
}

}  // namespace sdpa_ext
