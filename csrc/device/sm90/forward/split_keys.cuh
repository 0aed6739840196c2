// The kernel that splits float32 keys and values into the copies that the forward and dQ's pass
// stream. A block takes one tile of the keys, or of the values if blockIdx.y is 1.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/forward/arguments.h"
#include "device/sm90/pipeline/split_tile.cuh"

namespace sdpa_ext::flash {

constexpr int kThreadsPerSplitRow = 4;

struct SplitKeysArguments {
  Problem problem;
  RowTensor key, value;  // The copies, whose rows are padded to the kernels' head dim.
  KeyFactors factors;
  Divisor tiles, kv_heads;
};

template <int kDim>
__global__ void split_keys_kernel(const __grid_constant__ SplitKeysArguments arguments) {
  ptx::allow_next_kernel();
  const Problem& problem = arguments.problem;
  const int tile_keys = blockDim.x / kThreadsPerSplitRow;
  // From the last, so that the next kernel finds the first in the L2 cache.
  const uint32_t index = gridDim.x - 1 - blockIdx.x;
  const int first_key = index / arguments.kv_heads % arguments.tiles * tile_keys;
  const int head = index % arguments.kv_heads;
  const int batch = index / arguments.kv_heads / arguments.tiles;
  const Sequence sequence = sequence_of(problem, batch);
  if (first_key > 0 && first_key >= sequence.key_length) return;

  const bool of_value = blockIdx.y == 1;
  const int own = threadIdx.x / kThreadsPerSplitRow;
  const bool exists = first_key + own < sequence.key_length;
  const int row = sequence.key_begin + first_key + own;
  const float* source = (of_value ? problem.value : problem.key).row<float>(batch, head, row);
  float* copy = (of_value ? arguments.value : arguments.key).row<float>(batch, head, row);
  const float factor = split_row<kDim>(
      exists ? (of_value ? problem.value_dim : problem.head_dim) : 0,
      [&](int column) { return __ldcs(reinterpret_cast<const float4*>(source + column)); },
      [&](int column, uint4 bits) {
        if (exists) *reinterpret_cast<uint4*>(copy + column) = bits;
      });
  float* factors = arguments.factors.of(problem, sequence, batch, head, first_key, tile_keys);
  if (threadIdx.x % kThreadsPerSplitRow == 0) {
    factors[blockIdx.y * tile_keys + column_position(own)] = factor;
  }
}

}  // namespace sdpa_ext::flash
