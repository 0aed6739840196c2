// What the host hands to the efficient kernels, and which rows each of their blocks takes.
#pragma once

#include "device/kv/block_map.h"
#include "device/sm80/efficient/config.h"
#include "device/splits/results.h"

namespace sdpa_ext::efficient {

// A block's rows: queries of one head, or keys of one KV head.
struct Work {
  int batch;
  int head;
  int first_row;
  Sequence sequence;
};

// Blocks start in the order of their indices. A section is a run of (batch, head) pairs whose
// streamed tensors fit the L2 cache together. A section starts its longest tiles first, so that
// short ones fill the end of the launch.
struct Grid {
  unsigned tile_rows;
  unsigned tiles;  // Of a (batch, head).
  unsigned heads;
  unsigned batch_heads;
  unsigned section_batch_heads;
  bool last_tile_first;

  unsigned blocks() const { return batch_heads * tiles; }

  SDPA_HOST_DEVICE Work work(const Problem& problem, unsigned block) const {
    const unsigned first_batch_head = block / (section_batch_heads * tiles) * section_batch_heads;
    const unsigned width = lesser(section_batch_heads, batch_heads - first_batch_head);
    const unsigned within = block - first_batch_head * tiles;
    const unsigned batch_head = first_batch_head + within % width;
    const unsigned tile = last_tile_first ? tiles - 1 - within / width : within / width;
    const int batch = batch_head / heads;
    return {batch, static_cast<int>(batch_head % heads), static_cast<int>(tile * tile_rows),
            sequence_of(problem, batch)};
  }
};

// A position or an extent among the tiles of scores.
struct TileIndex {
  unsigned batch, head, query, key;

  SDPA_HOST_DEVICE int64_t count() const { return int64_t{batch} * head * query * key; }

  SDPA_HOST_DEVICE TileIndex position(unsigned flat) const {
    return {flat / key / query / head, flat / key / query % head, flat / key % query, flat % key};
  }
};

// Each dim is either kept or summed, and has extent 1 in the other. Where the kept tiles are too
// few to fill the chip, several blocks share one: each sums a run of the addends into a float32
// copy of the gradient, and a second kernel adds the copies in order.
struct MaskPlan {
  TileIndex kept;
  TileIndex summed;
  unsigned splits;
  unsigned run;      // Addends in a split.
  int64_t elements;  // Of the gradient.
  float* copies;     // Null when there is one split.
};

struct Arguments {
  Problem problem;
  BlockMap blocks;
  Outputs outputs;
  Gradients gradients;               // Of a backward.
  LseAndDelta* lse_delta = nullptr;  // Of a backward, by Problem::row_index.
  Grid grid;                         // Of every pass but the mask's gradient,
  MaskPlan mask_plan;                // which has this.
  // Where blocks split a pass, as gridDim.y says, they leave floats here: a forward's results, or
  // the parts of a SplitSum for dQ, or for dK and dV.
  SplitResults split_results;
  RowTensor parts[2];
  ScoreTensor grad_scores;    // Floats, for the pass for dQ to add to if they have an address.
  ScoreTensor stored_scores;  // Likewise, for stored_scores.cuh.
};

}  // namespace sdpa_ext::efficient
