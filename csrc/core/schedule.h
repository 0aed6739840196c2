// The order in which persistent blocks take tiles of work.
//
// A plane is one head of one batch entry, and its tiles all stream the same data. Planes go in
// groups whose data fits the L2 cache together. Within a group the longest tiles go first, so
// that the short ones fill the gaps at the end.
#pragma once

#include <cstdint>

#include "core/hardware.h"
#include "core/portability.h"

namespace sdpa_ext {

struct WorkPosition {
  int batch;
  int head;
  int tile;
  int plane;  // Counted in the schedule's order.
};

struct Schedule {
  int batch;
  int heads;
  int tiles;             // In each plane.
  int group_planes;      // In each group but the last.
  int last_group_start;  // Its first plane.
  bool last_tile_first;
  bool heads_outermost;  // Keeps a bias that the batch shares in the cache.

  SDPA_HOST_DEVICE int size() const { return batch * heads * tiles; }

  SDPA_HOST_DEVICE WorkPosition position(uint32_t ticket) const {
    const uint32_t group = ticket / (group_planes * tiles);
    const int first_plane = lesser<int>(group * group_planes, last_group_start);
    const uint32_t planes =
        first_plane == last_group_start ? batch * heads - first_plane : group_planes;
    const uint32_t within_group = ticket - first_plane * tiles;
    const int rank = within_group / planes;
    return in_plane(first_plane + within_group % planes, last_tile_first ? tiles - 1 - rank : rank);
  }

  // How many planes the first `tickets` reach into.
  int planes_begun(int tickets) const {
    const int planes = round_up(ceil_div(tickets, tiles), group_planes);
    return planes > last_group_start ? batch * heads : planes;
  }

  SDPA_HOST_DEVICE WorkPosition in_plane(uint32_t plane, int tile) const {
    const uint32_t inner_count = heads_outermost ? batch : heads;
    const int outer = plane / inner_count;
    const int inner = plane % inner_count;
    return {heads_outermost ? inner : outer, heads_outermost ? outer : inner,
            tile, static_cast<int>(plane)};
  }
};

struct Workload {
  int batch;
  int heads;
  int tiles;
  int64_t plane_bytes;  // What a plane's tiles stream.
  bool uneven;          // Tiles differ in length.
  bool last_tile_first;
  bool heads_outermost;
};

// batch * heads * tiles must fit an int.
inline Schedule plan_schedule(const Workload& work, const Hardware& hardware) {
  const int planes = work.batch * work.heads;
  int group_planes = 1;
  int last_group_planes = 1;
  if (work.uneven) {
    // Data that blocks on both halves of the chip read is held in both halves of the cache.
    const int64_t budget = hardware.l2_cache / 3;
    group_planes = static_cast<int>(clamp<int64_t>(budget / work.plane_bytes, 1, planes));
    // The last group must outlast its longest tile, whatever that costs in cache misses.
    last_group_planes = greater(group_planes, ceil_div(3 * hardware.multiprocessors, work.tiles));
  }
  const int leading_groups = greater(planes - last_group_planes, 0) / group_planes;
  return {work.batch,           work.heads,          work.tiles, group_planes,
          leading_groups * group_planes, work.last_tile_first, work.heads_outermost};
}

// Into how many shares to cut each of `tiles` tiles, the longest of which has `steps` steps, so
// that `blocks` blocks finish soonest. Under a causal edge the average tile is half as long.
inline int choose_shares(int64_t tiles, int64_t steps, bool causal, int blocks) {
  // In steps: what every share costs to start and end, and what summing the shares costs.
  constexpr int kShareCost = 2;
  constexpr int kSummingCost = 8;
  const auto duration = [&](int shares) {
    const int64_t longest = ceil_div<int64_t>(steps, shares) + kShareCost;
    const int64_t rounds = ceil_div<int64_t>(tiles * shares, blocks);
    const int64_t total = tiles * shares * (longest + kShareCost) / 2;
    return (causal ? greater(longest, total / blocks) : rounds * longest) +
           (shares > 1 ? kSummingCost + rounds : 0);
  };
  int best = 1;
  // The sums take memory, so tiles that fill the chip twice over stay whole.
  if (tiles >= 2 * blocks) return best;
  for (int shares = 2; shares <= 64 && shares <= steps; shares *= 2) {
    if (duration(shares) * 20 < duration(best) * 19) best = shares;
  }
  return best;
}

}  // namespace sdpa_ext
