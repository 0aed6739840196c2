// Plans the order of a persistent kernel's work, which device/sm90/pipeline/schedule.h describes.
#pragma once

#include "device/sm90/pipeline/schedule.h"

namespace sdpa_ext {

struct Workload {
  int batch;
  int heads;
  int tiles;
  bool uneven;      // Tiles differ in length.
  bool unforeseen;  // Their order does not tell which block will fall free first.
  bool last_tile_first;
  bool heads_outermost;
  bool all_in_groups;
  int least_in_group = 1;  // (batch, head) pairs whose tiles run side by side.

  int size() const { return batch * heads * tiles; }  // Must fit an int.
};

// Whether blocks take work tiles from a counter, and not in strides.
inline bool needs_counter(const Workload& work, int blocks) {
  return work.unforeseen ? work.size() > blocks : work.uneven && work.size() > 2 * blocks;
}

inline Schedule plan_schedule(const Workload& work, int blocks) {
  const int batch_heads = work.batch * work.heads;
  // Two rounds of average tiles last as long as the longest.
  const int two_rounds =
      work.all_in_groups ? 2 * blocks / work.tiles : ceil_div(2 * blocks, work.tiles);
  const int least = lesser(work.least_in_group, batch_heads);
  const int least_in_last = work.uneven ? clamp(two_rounds, least, batch_heads) : least;
  const int group_batch_heads = work.all_in_groups ? least_in_last : least;
  const int last_group_start =
      (batch_heads - least_in_last) / group_batch_heads * group_batch_heads;
  const bool reverses = work.uneven && work.size() > blocks && !needs_counter(work, blocks);
  return {.batch_heads = batch_heads,
          .tiles = work.tiles,
          .last_group_start = last_group_start,
          .reversed = reverses ? static_cast<uint32_t>(blocks) : 0,
          .last_tile_first = work.last_tile_first,
          .heads_outermost = work.heads_outermost,
          .inner_batch_heads = Divisor(work.heads_outermost ? work.batch : work.heads),
          .group_batch_heads = Divisor(group_batch_heads),
          .group_tiles = Divisor(group_batch_heads * work.tiles),
          .last_group_batch_heads = Divisor(batch_heads - last_group_start)};
}

// Blocks that take even work tiles in strides of this many each keep to one head and one tile. 0 if
// that would leave over a tenth of the `resident` ones idle, or give each too few tiles to matter.
inline int blocks_that_keep_their_tile(const Workload& work, int resident) {
  const int64_t period = int64_t{work.heads} * work.tiles;
  const int blocks = resident / period * period;
  const bool pays = 10 * blocks >= 9 * resident && work.batch * period >= 3 * blocks;
  return pays && !work.uneven && !work.heads_outermost ? blocks : 0;
}

// Tiles of keys that take turns at dQ's accumulator follow each other about two steps apart. So of
// tiles with `steps` steps only half that many can run at once, and other heads must fill the chip.
inline int heads_for_ordered_sums(int64_t steps, int splits, int blocks) {
  return ceil_div<int64_t>(2 * blocks, greater<int64_t>(steps, splits));
}

}  // namespace sdpa_ext
