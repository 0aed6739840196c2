// Plans the order of a persistent kernel's work, which device/sm90/pipeline/schedule.h describes.
#pragma once

#include "device/sm90/pipeline/schedule.h"

namespace sdpa_ext {

struct Workload {
  int batch;
  int heads;
  int tiles;
  bool uneven;  // Tiles differ in length.
  bool last_tile_first;
  bool heads_outermost;
  bool all_in_groups;
  int least_in_group = 1;  // (batch, head) pairs whose tiles run side by side.
};

// batch * heads * tiles must fit an int.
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
  return {.batch_heads = batch_heads,
          .tiles = work.tiles,
          .last_group_start = last_group_start,
          .last_tile_first = work.last_tile_first,
          .heads_outermost = work.heads_outermost,
          .inner_batch_heads = Divisor(work.heads_outermost ? work.batch : work.heads),
          .group_batch_heads = Divisor(group_batch_heads),
          .group_tiles = Divisor(group_batch_heads * work.tiles),
          .last_group_batch_heads = Divisor(batch_heads - last_group_start)};
}

// Tiles of keys that take turns at dQ's accumulator follow each other about two steps apart. So of
// tiles with `steps` steps only half that many can run at once, and other heads must fill the chip.
inline int heads_for_ordered_sums(int64_t steps, int splits, int blocks) {
  return ceil_div<int64_t>(2 * blocks, greater<int64_t>(steps, splits));
}

// Under a causal edge, grouped heads that overflow the cache need their tiles of keys to run in
// groups of two rounds. Where the last group would be far from that size, splits make the groups
// small and many. Each costs about two steps, and its accumulators take memory.
inline int splits_for_the_cache(int batch_heads, int key_tiles, int64_t steps, int blocks) {
  if (int64_t{batch_heads} * key_tiles >= 6 * blocks) return 1;
  const int group = clamp(2 * blocks / key_tiles, 1, batch_heads);
  const double rounds = 1.0 * (group + batch_heads % group) * key_tiles / blocks;
  return rounds > 1.8 && rounds < 2.3 ? 1 : clamp<int64_t>(steps / 32, 1, 8);
}

// Into how many splits to cut each of a backward's `tiles` tiles of keys, the longest of which has
// `steps` steps, so that `blocks` blocks finish soonest. Under a causal edge the average tile is
// half as long.
inline int choose_splits(int64_t tiles, int64_t steps, int step_queries, bool causal, int blocks) {
  // In steps: starting and ending a split, a trip of its accumulators through memory, and launching
  // the kernels that zero and round them.
  constexpr int kSplitCost = 2;
  constexpr int kLaunchCost = 2;
  const double trip = 220.0 / step_queries;
  const auto duration = [&](int splits) {
    const double overhead = kSplitCost + (splits > 1 ? trip : 0);
    const double longest = ceil_div<int64_t>(steps, splits) + overhead;
    const int64_t rounds = ceil_div<int64_t>(tiles * splits, blocks);
    const double total = tiles * splits * (longest + overhead) / 2;
    return (causal ? greater(longest, total / blocks) : rounds * longest) +
           (splits > 1 ? kLaunchCost + 2 * trip * tiles / blocks : 0);
  };
  int best = 1;
  // The accumulators take memory, so tiles that fill the chip twice over stay whole.
  if (tiles >= 2 * blocks) return best;
  for (int splits = 2; splits <= 64 && splits <= steps; splits *= 2) {
    if (duration(splits) * 20 < duration(best) * 19) best = splits;
  }
  return best;
}

}  // namespace sdpa_ext
