// What the host hands to the flash kernels, and how it describes a compiled one.
#pragma once

#include <span>

#include "core/mask_summary.h"
#include "core/schedule.h"
#include "core/tuning.h"
#include "cuda/flash/tensor_map.h"
#include "cuda/kernels.h"
#include "cuda/splits/merge.h"

namespace sdpa_ext::flash {

struct WorkQueue {
  Schedule schedule;
  // Counts the tickets taken after each block's first; starts at 0. Null when blocks take them in
  // strides.
  uint32_t* taken;
};

// How the mask reaches the consumers.
enum class MaskRoute : uint8_t {
  Direct,   // From global memory: its keys are not dense. General variant only.
  Aligned,  // Pipelined by TMA.
  Skewed,   // Pipelined by cp.async. General variant only.
};

struct MaskSource {
  // For the aligned route: the map, the mask or copy that it describes, and that one's row length.
  TensorMap map;
  ScoreTensor aligned;
  int aligned_keys;
  // 0 when all queries share one 16-bit row, which is then all that a tile loads; otherwise all
  // ones. Every block reading that row once for each query would queue at one slice of the L2.
  uint32_t row_bits;

  MaskSummary summary;
  MaskRoute route;

  SDPA_HOST_DEVICE bool pipelined() const { return route != MaskRoute::Direct; }
};

struct ForwardArguments {
  TensorMap query, key, value;
  MaskSource mask;
  Problem problem;
  Outputs outputs;
  Divisor group_size;
  WorkQueue queue;
  // With several splits, a block has one ticket, and the share of its keys that blockIdx.y names.
  Divisor splits;
  cuda::SplitResults split_results;
};

// The backward keeps its per-query data in blocks of one query tile each.
struct QueryBlocks {
  int queries;     // In a block.
  Divisor tiles;   // In the longest sequence.
  int per_head;    // In a ragged batch, over all sequences.
  int sum_chunks;  // Of 16 columns, in a block's sum of dQ.
  float* terms;    // A StoredTerms for each block.
  float4* sums;    // dQ, laid out as transposed_sums.cuh says. Null when dQ is stored directly.

  SDPA_HOST_DEVICE int index(const Problem& problem, const Sequence& sequence, int batch, int head,
                             int tile) const {
    // A ragged sequence starts a new block, which wastes at most one for each sequence.
    return problem.is_ragged() ? head * per_head + sequence.query_begin / queries + batch + tile
                               : (batch * problem.heads + head) * per_head + tile;
  }
};

// How the mask's gradient leaves the backward kernel.
enum class MaskGradientRoute : uint8_t {
  None,
  Rows,      // Stored by TMA: the mask is not broadcast, and has aligned 16-bit rows.
  Tiles,     // Added to transposed sums: the mask is broadcast over batch or heads alone.
  Elements,  // Stored one by one. General variant only.
  Scatter,   // Added one by one to floats laid out like the gradient. General variant only.
};

struct MaskGradient {
  TensorMap map;  // For rows.
  MaskGradientRoute route;
  float* sums;
  int64_t floats;
  // Of the transposed sums, in blocks of one query tile.
  int batch_stride;
  int head_stride;
  int sum_chunks;
};

// When key tiles are too few to fill the chip, several blocks share one. Each takes some of the
// KV head's query heads and some of the query tiles, and adds its dK and dV to float sums.
struct Splits {
  int of_heads;
  Divisor of_queries;
  Divisor count;
  Divisor heads_in_each;
  RowTensor key_sums, value_sums;
};

// How the kernel's spare warps (chores.cuh) share the query tiles with the passes before and after
// it. The counters start at 0.
struct Chores {
  static constexpr int kWarps = 2;  // In a block.

  uint32_t tiles;  // Of all planes.
  Divisor tiles_per_plane;
  uint32_t prepared_before;  // By the first pass: the tiles of some whole planes.
  uint32_t warps;            // In all blocks; 0 if the kernel does no chores.
  uint32_t* claimed;         // Tiles that warps have begun to prepare.
  uint32_t* prepared;        // Tiles, for each plane.
  uint32_t* retired;         // Tickets whose dQ is in the sums, for each plane.
  uint32_t* unfinished;      // For each warp, the first of its tiles that it left to the last pass.
};

struct BackwardArguments {
  TensorMap query, key, value, grad_out, grad_key, grad_value;
  MaskSource mask;
  Problem problem;
  Outputs outputs;
  Gradients gradients;
  QueryBlocks blocks;
  Chores chores;
  MaskGradient mask_gradient;
  Splits splits;
  WorkQueue queue;
};

// Of dQ's own pass, which runs on the forward's producer.
struct GradQueryArguments : ForwardArguments {
  TensorMap grad_out, out;
  Gradients gradients;
  QueryBlocks blocks;
};

template <class Arguments>
struct CompiledKernel {
  int queries;  // In a tile.
  int keys;
  int blocks_per_multiprocessor;
  void (*launch)(const Arguments&, int blocks, const cuda::Context&);
};

// Rows of the tuning table, compiled.
struct ForwardKernel : CompiledKernel<ForwardArguments> {
  TuningKey key;
};

struct BackwardKernel : CompiledKernel<BackwardArguments> {
  TuningKey key;
  bool does_chores;
  CompiledKernel<GradQueryArguments> grad_query;  // Its `launch` is null if dQ has no pass.
};

// Defined by the code that the build generates from the tuning table.
std::span<const ForwardKernel> forward_kernels();
std::span<const BackwardKernel> backward_kernels();

}  // namespace sdpa_ext::flash
