// What the host hands to the flash backward's kernels.
#pragma once

#include "device/sm90/forward/arguments.h"

// Only for the host compiler: declared again, it is lost to NVRTC inside templates.
#ifndef __CUDACC__
struct float4;
#endif

namespace sdpa_ext::flash {

// The backward keeps its per-query data in blocks of one query tile each.
struct QueryBlocks {
  int queries;          // In a block.
  Divisor tiles;        // In the longest sequence.
  int per_head;         // In a ragged batch, over all sequences.
  int chunks;           // Of 16 columns, in a block's sum of dQ.
  float* lse_delta;     // A StoredLseAndDelta for each block.
  float4* accumulator;  // dQ, laid out as accumulator.cuh says. Null when dQ is stored directly.

  SDPA_HOST_DEVICE int index(const Problem& problem, const Sequence& sequence, int batch, int head,
                             int tile) const {
    return problem.first_tile(per_head, problem.heads, batch, head,
                              sequence.query_begin / queries) +
           tile;
  }
};

// The size of a StoredLseAndDelta or a LseDeltaAndFactors, for a tile size known at run time.
SDPA_HOST_DEVICE constexpr int floats_in_lse_and_delta(int queries, bool with_factors = false) {
  return 4 + (with_factors ? 5 : 3) * queries;
}

// How the mask's gradient leaves the backward kernel.
enum class MaskGradientRoute : uint8_t {
  None,
  Rows,      // Stored by TMA: the mask is not broadcast, and has aligned 16-bit rows.
  Tiles,     // Added to an accumulator: the mask is broadcast over batch or heads alone.
  Elements,  // Stored one by one. General variant only.
  Scatter,   // Added one by one to floats laid out like the gradient. General variant only.
};

struct MaskGradient {
  MaskGradientRoute route;
  float* accumulator;
  int64_t floats;
  // Of that accumulator, in blocks of one query tile.
  int batch_stride;
  int head_stride;
  int chunks;
};

// When key tiles are too few to fill the chip, several blocks share one. Its steps are dealt to
// them in rotation, and each adds its dK and dV to accumulators.
struct Splits {
  Divisor count;
  RowTensor key_accumulator, value_accumulator;
};

// The words through which blocks take turns at the accumulators (turn.cuh). They start at 0, and
// are null unless the sums must have a fixed order.
struct TurnWords {
  static constexpr int kEach = 8;  // One for each consumer warp.

  uint32_t* of_queries;  // For each of the QueryBlocks.
  uint32_t* of_keys;     // For dK and then dV of each split tile of keys.

  SDPA_HOST_DEVICE bool any() const { return of_queries != nullptr || of_keys != nullptr; }
  SDPA_HOST_DEVICE static uint32_t* word(uint32_t* words, uint64_t index, uint32_t warp) {
    return words != nullptr ? words + (index * kEach | warp) : nullptr;
  }
};

// How the kernel's spare warps (process_warp.cuh) share the query tiles with the passes before and
// after it. The counters start at 0.
struct ProcessQueue {
  static constexpr int kWarps = 2;  // In a block, at most.

  uint32_t tiles;  // Of all (batch, head) pairs.
  Divisor tiles_per_batch_head;
  uint32_t preprocessed_before;  // By the first pass: the tiles of some whole (batch, head) pairs.
  uint32_t warps;                // In all blocks; 0 if the kernel has no process warps.
  uint32_t* claimed;             // Tiles that warps have begun to preprocess.
  uint32_t* preprocessed;        // Tiles, for each (batch, head).
  uint32_t* retired;             // Work tiles whose dQ is accumulated, for each (batch, head).
  uint32_t* unfinished;  // For each warp, the first of its tiles that it left to the last pass.
};

// Of the work queue and the preprocess, in one allocation.
struct Counters {
  uint32_t* data;
  int size;
};

// All that the preprocess and the postprocess need, which spares their launches the tensor maps.
struct ProcessArguments {
  Problem problem;
  Outputs outputs;
  Gradients gradients;
  QueryBlocks blocks;
  ProcessQueue processing;
  WorkQueue queue;
};

struct BackwardArguments : ProcessArguments {
  MaskGradient mask_gradient;
  Divisor group_size;
  Splits splits;
  TurnWords turns;
  int store_warps;  // 1 or 2. The second takes the place of a process warp.
  TensorMap query, key, value, grad_out, grad_key, grad_value;
  TensorMap grad_mask;  // For MaskGradientRoute::Rows.
  MaskSource mask;

  SDPA_HOST_DEVICE int process_warps() const { return ProcessQueue::kWarps + 1 - store_warps; }
};

// In float32, the copies that dQ's pass splits for the backward kernel to stream.
struct SplitQueries {
  RowTensor query, grad_out;
};

// Of dQ's own pass, which runs on the forward's producer.
struct GradQueryArguments : ForwardArguments {
  TensorMap grad_out, out;
  Gradients gradients;
  QueryBlocks blocks;
  SplitQueries copies;
};

// Of the own pass of a broadcast bias's gradient (bias_kernel.cuh).
struct GradBiasArguments {
  static constexpr int kQueries = 128;  // In a tile.
  static constexpr int kStepKeys = 64;

  TensorMap query, grad_out, key, value;
  MaskSource mask;
  Problem problem;
  QueryBlocks blocks;
  ScoreTensor gradient;
  RowTensor parts;  // Null, or for each split a head of floats that is laid out like `gradient`.
  uint32_t works;
  int sharers;
  // The radices of a work's index, from its last digit.
  Divisor key_tiles, query_tiles, bias_heads, bias_batch, splits;
  Divisor sharing_heads;  // In each batch entry.
  Divisor group_size;
  Divisor block_queries;
};

}  // namespace sdpa_ext::flash
