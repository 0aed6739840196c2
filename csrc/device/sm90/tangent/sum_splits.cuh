// Adds up, in a fixed order, what the splits of the HVP's pass over keys have left.
#pragma once

#include "device/ptx/math.cuh"
#include "device/sm90/tangent/arguments.h"

namespace sdpa_ext::flash {

constexpr int kSumThreads = 256;

// A thread takes four columns of a row.
template <class Element>
__global__ void __launch_bounds__(kSumThreads)
    sum_splits_kernel(const __grid_constant__ SplitSum sum) {
  const int64_t index = int64_t{blockIdx.x} * kSumThreads + threadIdx.x;
  const int quarters = sum.columns / 4;
  const int column = index % quarters * 4;
  const int key = index / quarters % sum.keys;
  const int head = index / quarters / sum.keys % sum.heads;
  const int batch = index / quarters / sum.keys / sum.heads;
  if (batch >= sum.batch) return;
  float4 total{};
  for (int split = 0; split < sum.splits; ++split) {
    const float* row = sum.parts.row<float>(batch, head * sum.splits + split, key);
    const float4 part = __ldcs(reinterpret_cast<const float4*>(row + column));
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  *reinterpret_cast<uint2*>(sum.total.row<Element>(batch, head, key) + column) = {
      ptx::pack<Element>(total.x, total.y), ptx::pack<Element>(total.z, total.w)};
}

}  // namespace sdpa_ext::flash
