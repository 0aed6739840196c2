// The order in which persistent blocks take tiles of work.
//
// The tiles of one (batch, head) all stream the same data. They are
// taken one after another, so that they run at once and the L2 cache need hold that data only
// briefly. Uneven tiles would then end unevenly, so the last (batch, head) pairs form a group whose
// longest tiles all go first, and whose short ones fill the gaps.
//
// That group's tiles start at scattered times, and so need its data to fit the cache. Where it
// cannot, all (batch, head) pairs go in groups of two rounds of work tiles. Under a causal edge the
// first round then starts together and the second ends together, ready for the next group.
//
// Up to two rounds of such tiles need no counter. The first is dealt in reverse, so the blocks with
// its shortest tiles get the second's longest.
#pragma once

#include "device/prelude.h"
#include "device/problem/divisor.h"

namespace sdpa_ext {

struct WorkPosition {
  int batch;
  int head;
  int tile;
  int batch_head;  // Counted in the schedule's order.
};

struct Schedule {
  int batch_heads;
  int tiles;             // In each (batch, head).
  int last_group_start;  // Its first (batch, head).
  uint32_t reversed;     // How many of the first work tiles.
  bool last_tile_first;
  bool heads_outermost;       // Keeps a bias that the batch shares in the cache.
  Divisor inner_batch_heads;  // The batch if heads are outermost, and the heads otherwise.
  Divisor group_batch_heads;  // In each group but the last.
  Divisor group_tiles;
  Divisor last_group_batch_heads;

  SDPA_HOST_DEVICE int size() const { return batch_heads * tiles; }

  SDPA_HOST_DEVICE WorkPosition position(uint32_t work_index) const {
    if (work_index < reversed) work_index = reversed - 1 - work_index;
    const int first_batch_head =
        lesser(work_index / group_tiles * group_batch_heads.value(), last_group_start);
    const Divisor group = group_of(first_batch_head);
    const uint32_t within_group = work_index - first_batch_head * tiles;
    const int rank = within_group / group;
    return in_batch_head(first_batch_head + within_group % group,
                         last_tile_first ? tiles - 1 - rank : rank);
  }

  SDPA_HOST_DEVICE WorkPosition in_batch_head(int batch_head, int tile) const {
    const int outer = batch_head / inner_batch_heads;
    const int inner = batch_head % inner_batch_heads;
    return {heads_outermost ? inner : outer, heads_outermost ? outer : inner, tile, batch_head};
  }

  SDPA_HOST_DEVICE Divisor group_of(int batch_head) const {
    return batch_head < last_group_start ? group_batch_heads : last_group_batch_heads;
  }

  // Under a causal edge, a (batch, head)'s tiles have only the far end of their data in common.
  // Those that start together read the same data at once by starting there. A group's short tiles
  // end together instead, and should end there.
  SDPA_HOST_DEVICE bool starts_with_its_batch_head(int batch_head, int rank) const {
    return 2 * rank < tiles || group_of(batch_head).value() == 1;
  }

  // How many (batch, head) pairs the first `work_tiles` reach into.
  int batch_heads_begun(int work_tiles) const {
    const int begun = round_up(ceil_div(work_tiles, tiles), group_batch_heads.value());
    return begun > last_group_start ? batch_heads : begun;
  }
};

struct WorkQueue {
  Schedule schedule;
  // Counts the work tiles taken after each block's first; starts at 0. Null when blocks take them
  // in strides.
  uint32_t* taken;
};

}  // namespace sdpa_ext
