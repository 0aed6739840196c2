// The kernel that splits float32 keys and values into the copies that the forward and dQ's pass
// stream. A warp takes a run of rows of either tensor at a time, and never waits.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/forward/arguments.h"
#include "device/sm90/pipeline/split_tile.cuh"

namespace sdpa_ext::flash {

constexpr int kMostSplitThreads = 512;

struct SplitKeysArguments {
  Problem problem;
  RowTensor key, value;  // The copies, whose rows are padded to the kernels' head dim.
  SplitKeys progress;
  Divisor tile_keys;
  Divisor runs_per_head;  // Of both tensors, in the longest sequence.
  Schedule order;         // Of the (batch, KV head) pairs, with their runs as tiles.
};

template <int kDim>
SDPA_DEVICE void split_run(const SplitKeysArguments& arguments, const Sequence& sequence, int batch,
                           int head, int first_key, bool of_value) {
  constexpr int kTurns = SplitKeys::rows_in_run(kDim) / 8;
  const Problem& problem = arguments.problem;
  const int tile_keys = arguments.tile_keys.value();
  const auto key_of = [&](int turn) { return first_key + 8 * turn + tile::first_row_of_lane(); };
  const auto row_of = [&](const RowTensor& tensor, int turn) {
    return tensor.row<float>(batch, head, sequence.key_begin + key_of(turn));
  };

  RowShare<kDim> shares[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const float* source = row_of(of_value ? problem.value : problem.key, turn);
    const int columns = of_value ? problem.value_dim : problem.head_dim;
    shares[turn].load(key_of(turn) < sequence.key_length ? columns : 0, [&](int column) {
      return __ldcs(reinterpret_cast<const float4*>(source + column));
    });
  }
  float* factors = arguments.progress.factors_of(problem, sequence, batch, head, 0, tile_keys);
  const int end = SplitKeys::rows_with_factors(sequence.key_length, tile_keys);
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int key = key_of(turn);
    float* copy = row_of(of_value ? arguments.value : arguments.key, turn);
    const float factor = shares[turn].split([&](int column, uint4 bits) {
      if (key < sequence.key_length) *reinterpret_cast<uint4*>(copy + column) = bits;
    });
    if (key < end && tile::lane() % 4 == 0) {
      const int tile = key / arguments.tile_keys;
      factors[(2 * tile + of_value) * tile_keys + column_position(key - tile * tile_keys)] = factor;
    }
  }
}

template <int kDim>
__global__ void __launch_bounds__(kMostSplitThreads, 1)
    split_keys_kernel(const __grid_constant__ SplitKeysArguments arguments) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const uint32_t warps = blockDim.x / 32;
  for (uint32_t index = blockIdx.x * warps + threadIdx.x / 32; index < arguments.order.size();
       index += gridDim.x * warps) {
    const auto [batch, head, run, batch_head] = arguments.order.in_batch_head(
        index / arguments.runs_per_head, index % arguments.runs_per_head);
    const Sequence sequence = sequence_of(arguments.problem, batch);
    if (run >= SplitKeys::runs(sequence.key_length, arguments.tile_keys.value(), kDim)) continue;
    split_run<kDim>(arguments, sequence, batch, head, run / 2 * SplitKeys::rows_in_run(kDim),
                    run % 2);
    __syncwarp();
    if (arguments.progress.finished != nullptr && tile::lane() == 0) {
      ptx::increment_releasing(arguments.progress.finished_of(arguments.problem, batch, head));
    }
  }
}

}  // namespace sdpa_ext::flash
