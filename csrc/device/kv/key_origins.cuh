// Finds where a mask's padding ends in each batch entry. A batch-invariant forward starts its tiles
// of keys there, so that its sums take the keys in the same groups as with no padding.
#pragma once

#include "device/score/mask_reader.cuh"

namespace sdpa_ext::origins {

constexpr int kThreads = 256;
constexpr float kHighestPadding = -8192.f;

// The first key that any head shows to any query. `origins` starts as all ones, and stays so where
// there is none. A batch entry has gridDim.y blocks, and each of their warps takes whole rows.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    find_key_origins_kernel(const __grid_constant__ Problem problem, uint32_t* origins) {
  const ScoreTensor& mask = problem.mask;
  const int batch = blockIdx.x;
  const int queries = mask.query_stride != 0 ? problem.query_length : 1;
  const int64_t rows = int64_t{mask.head_stride != 0 ? problem.heads : 1} * queries;
  int origin = problem.key_length;
  score::with_entry_type<Element>(mask, [&]<class Entry>() {
    for (int64_t row = (blockIdx.y * kThreads + threadIdx.x) / 32; row < rows;
         row += gridDim.y * kThreads / 32) {
      for (int first = 0; first < origin; first += 32) {
        const int key = lesser(first + tile::lane(), problem.key_length - 1);
        const Entry entry =
            load_read_only<Entry>(static_cast<const Entry*>(mask.data) +
                                  mask.offset(batch, row / queries, row % queries, key));
        const uint32_t shown =
            __ballot_sync(tile::kWholeWarp, score::add_entry(0.f, 1.f, entry) > kHighestPadding);
        if (shown != 0) origin = lesser(origin, first + __ffs(shown) - 1);
      }
    }
  });
  if (origin < problem.key_length && tile::lane() == 0) atomicMin(origins + batch, origin);
}

}  // namespace sdpa_ext::origins
