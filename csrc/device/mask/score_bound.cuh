// The scan may presume that the scores are too small to make up for a near-inf value. This checks
// that against the norms of the queries and keys, and where it fails turns every empty mask block
// into a partial one.
#pragma once

#include "device/mask/arguments.h"
#include "device/ptx/math.cuh"

namespace sdpa_ext::scan {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kLanesPerRow = 8;
constexpr int kRowsInFlight = 6;
constexpr int kRowsPerPass = kThreads / kLanesPerRow * kRowsInFlight;

template <class Element>
SDPA_DEVICE float sum_of_squares(uint4 vector) {
  float sum = 0.f;
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  for (const uint32_t word : words) {
    if constexpr (sizeof(Element) == 4) {
      sum += __uint_as_float(word) * __uint_as_float(word);
    } else {
      const float2 pair = ptx::unpack<Element>(word);
      sum += pair.x * pair.x + pair.y * pair.y;
    }
  }
  return sum;
}

// Whether a row in this thread's share of a tensor breaks the bound, or holds a NaN. Two scores
// differ by at most 2 * |scale| * n^2, where n is the largest norm of a query or key.
template <class Element>
SDPA_DEVICE bool has_large_row(const Problem& problem, const RowTensor& tensor, int heads,
                               int length, float widest_spread) {
  constexpr int kWidth = sizeof(uint4) / sizeof(Element);
  // Rows are taken in the order of memory, by loads that ask the cache not to keep them.
  const bool heads_inner = tensor.head_stride < tensor.row_stride;
  const uint32_t inner = heads_inner ? heads : length;
  const int64_t inner_stride = heads_inner ? tensor.head_stride : tensor.row_stride;
  const int64_t outer_stride = heads_inner ? tensor.row_stride : tensor.head_stride;
  const uint32_t count = heads * length;
  const int passes_per_entry = ceil_div<uint32_t>(count, kRowsPerPass);
  bool found = false;
  for (int pass = problem.batch * passes_per_entry - 1 - blockIdx.x; pass >= 0; pass -= gridDim.x) {
    const Element* rows[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      const uint32_t first = pass % passes_per_entry * kRowsPerPass + i * (kThreads / kLanesPerRow);
      const uint32_t row = lesser(first + threadIdx.x / kLanesPerRow, count - 1);
      rows[i] = tensor.row<Element>(pass / passes_per_entry, 0, 0) + row / inner * outer_stride +
                row % inner * inner_stride;
    }
    float squares[kRowsInFlight] = {};
    for (int column = threadIdx.x % kLanesPerRow * kWidth; column < problem.head_dim;
         column += kLanesPerRow * kWidth) {
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        squares[i] +=
            sum_of_squares<Element>(__ldcs(reinterpret_cast<const uint4*>(rows[i] + column)));
      }
    }
#pragma unroll
    for (float square : squares) {
      for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
        square += __shfl_xor_sync(~0u, square, distance);
      }
      found |= !(2.f * fabsf(problem.scale) * square <= widest_spread);
    }
  }
  return found;
}

// Any block that finds a large row rewrites the whole map, so blocks need not meet.
template <class Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    score_bound_kernel(const __grid_constant__ Scan scan) {
  const Problem& problem = scan.problem;
  int relied_on = 0;
  for (int64_t band = threadIdx.x; band < scan.plan.band_count(); band += kThreads) {
    relied_on |= scan.relied_on[band];
  }
  const float spread = __syncthreads_or(relied_on & kShallow) ? scan.format.shallow.widest_spread
                       : __syncthreads_or(relied_on)          ? scan.format.deep.widest_spread
                                                              : 0.f;
  if (spread == 0.f) return;
  const bool large_key =
      has_large_row<Element>(problem, problem.key, problem.kv_heads, problem.key_length, spread);
  const bool large_query =
      has_large_row<Element>(problem, problem.query, problem.heads, problem.query_length, spread);
  if (!__syncthreads_or(large_key || large_query)) return;
  for (int64_t mask_block = threadIdx.x; mask_block < scan.plan.entry_count();
       mask_block += kThreads) {
    if (scan.entries[mask_block] == kEmpty) scan.entries[mask_block] = kPartial;
  }
}

}  // namespace sdpa_ext::scan
