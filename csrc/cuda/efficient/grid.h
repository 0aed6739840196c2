// Which resident rows each block takes.
#pragma once

#include "core/sequence.h"
#include "core/tile_count.h"
#include "cuda/efficient/passes.h"

namespace sdpa_ext::cuda::efficient {

// A block's rows: queries of one head, or keys of one KV head.
struct Work {
  int batch;
  int head;
  int first_row;
  Sequence sequence;
};

// Blocks start in the order of their indices. A plane is one head of one batch entry, and a section
// is a run of planes whose streamed tensors fit the L2 cache together. A section starts its longest
// tiles first, so that short ones fill the end of the launch.
struct Grid {
  unsigned tile_rows;
  unsigned tiles;  // Of a plane.
  unsigned heads;
  unsigned planes;
  unsigned section_planes;
  bool last_tile_first;

  unsigned blocks() const { return planes * tiles; }

  SDPA_HOST_DEVICE Work work(const Problem& problem, unsigned block) const {
    const unsigned first_plane = block / (section_planes * tiles) * section_planes;
    const unsigned width = lesser(section_planes, planes - first_plane);
    const unsigned within = block - first_plane * tiles;
    const unsigned plane = first_plane + within % width;
    const unsigned tile = last_tile_first ? tiles - 1 - within / width : within / width;
    const int batch = plane / heads;
    return {batch, static_cast<int>(plane % heads), static_cast<int>(tile * tile_rows),
            sequence_of(problem, batch)};
  }
};

// One plane after another.
inline Grid plain_grid(int batch, int heads, int length, int tile_rows) {
  const unsigned tiles = ceil_div(length, tile_rows);
  const unsigned planes = checked_tile_count(int64_t{batch} * heads);
  checked_tile_count(int64_t{planes} * tiles);
  return {static_cast<unsigned>(tile_rows), tiles, static_cast<unsigned>(heads), planes, 1, false};
}

inline Grid plan_grid(const Problem& problem, const Config& config, const Hardware& hardware) {
  const bool keys = config.transposed();
  Grid grid = keys ? plain_grid(problem.batch, problem.kv_heads, problem.key_length, config.rows)
                   : plain_grid(problem.batch, problem.heads, problem.query_length, config.rows);
  if (!problem.window.bounded() && !problem.has_mask()) return grid;

  // Under a causal band or mask, late queries and early keys have the most to do.
  grid.last_tile_first = !keys;
  const int64_t streamed_rows = keys ? int64_t{problem.query_length} * problem.group_size()
                                     : ceil_div(problem.key_length, problem.group_size());
  const int64_t plane_bytes =
      streamed_rows * (problem.head_dim + problem.value_dim) * config.element_bytes;
  const unsigned most = greater<int64_t>(hardware.l2_cache / 3 / plane_bytes, 1);
  grid.section_planes = ceil_div(grid.planes, ceil_div(grid.planes, most));
  return grid;
}

}  // namespace sdpa_ext::cuda::efficient
