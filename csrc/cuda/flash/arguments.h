// What the host hands to the flash kernels, and how it describes a compiled one.
#pragma once

#include <span>

#include "core/mask_summary.h"
#include "core/schedule.h"
#include "core/tuning.h"
#include "cuda/flash/tensor_map.h"
#include "cuda/kernels.h"

namespace sdpa_ext::flash {

struct WorkQueue {
  Schedule schedule;
  // Counts the tickets taken after each block's first; starts at 0. Null when tiles are even, and
  // blocks take them in strides.
  uint32_t* taken;
};

// How the mask reaches the consumers.
enum class MaskRoute : uint8_t {
  Direct,   // From global memory: its keys are not dense. General variant only.
  Aligned,  // Pipelined by TMA.
  Skewed,   // Pipelined by cp.async. General variant only.
};

struct MaskSource {
  TensorMap map;  // For the aligned route.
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
};

// The backward keeps its per-query data in blocks of one query tile each.
struct QueryBlocks {
  int queries;     // In a block.
  Divisor tiles;   // In the longest sequence.
  int per_head;    // In a ragged batch, over all sequences.
  int sum_chunks;  // Of 16 columns, in a block's sum of dQ.
  float* terms;    // A StoredTerms for each block.
  float4* sums;    // dQ, laid out as transposed_sums.cuh says. Null when dQ is written directly.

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

// A row of the tuning table, compiled.
template <class Arguments>
struct CompiledKernel {
  TuningKey key;
  int queries;  // In a tile.
  int keys;
  int blocks_per_multiprocessor;
  bool does_chores;
  void (*launch)(const Arguments&, int blocks, const cuda::Context&);
};

// Defined by the code that the build generates from the tuning table.
std::span<const CompiledKernel<ForwardArguments>> forward_kernels();
std::span<const CompiledKernel<BackwardArguments>> backward_kernels();

}  // namespace sdpa_ext::flash
