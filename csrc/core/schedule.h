// The order in which persistent blocks take tiles of work.
//
// A plane is one head of one batch entry, and its tiles all stream the same data. They are taken
// one after another, so that they run at once and the L2 cache need hold that data only briefly.
// Uneven tiles would then end unevenly, so the last planes form a group whose longest tiles all go
// first, and whose short ones fill the gaps.
#pragma once

#include <cstdint>

#include "core/divisor.h"

#include "core/portability.h"

namespace sdpa_ext {

struct WorkPosition {
  int batch;
  int head;
  int tile;
  int plane;  // Counted in the schedule's order.
};

struct Schedule {
  int planes;
  int tiles;        // In each plane.
  int group_start;  // The group's first plane.
  bool last_tile_first;
  bool heads_outermost;  // Keeps a bias that the batch shares in the cache.
  Divisor inner_planes;  // The batch if heads are outermost, and the heads otherwise.
  Divisor plane_tickets;
  Divisor group_planes;

  SDPA_HOST_DEVICE int size() const { return planes * tiles; }

  SDPA_HOST_DEVICE WorkPosition position(uint32_t ticket) const {
    const int in_group = ticket - group_start * tiles;
    const int plane = in_group < 0 ? ticket / plane_tickets : group_start + in_group % group_planes;
    const int rank = in_group < 0 ? ticket % plane_tickets : in_group / group_planes;
    return in_plane(plane, last_tile_first ? tiles - 1 - rank : rank);
  }

  SDPA_HOST_DEVICE WorkPosition in_plane(int plane, int tile) const {
    const int outer = plane / inner_planes;
    const int inner = plane % inner_planes;
    return {heads_outermost ? inner : outer, heads_outermost ? outer : inner, tile, plane};
  }

  // Under a causal edge, a plane's tiles have only the far end of their data in common. Those that
  // start together read the same data at once by starting there. The group's short tiles end
  // together instead, and should end there.
  SDPA_HOST_DEVICE bool starts_with_its_plane(int plane, int rank) const {
    return plane < group_start || 2 * rank < tiles || group_planes.value() == 1;
  }

  // How many planes the first `tickets` reach into.
  int planes_begun(int tickets) const {
    const int begun = ceil_div(tickets, tiles);
    return begun > group_start ? planes : begun;
  }
};

struct Workload {
  int batch;
  int heads;
  int tiles;
  bool uneven;  // Tiles differ in length.
  bool last_tile_first;
  bool heads_outermost;
};

// batch * heads * tiles must fit an int.
inline Schedule plan_schedule(const Workload& work, int blocks) {
  const int planes = work.batch * work.heads;
  // Two rounds of average tiles last as long as the longest.
  const int group_planes = work.uneven ? lesser(ceil_div(2 * blocks, work.tiles), planes) : 1;
  return {.planes = planes,
          .tiles = work.tiles,
          .group_start = planes - group_planes,
          .last_tile_first = work.last_tile_first,
          .heads_outermost = work.heads_outermost,
          .inner_planes = Divisor(work.heads_outermost ? work.batch : work.heads),
          .plane_tickets = Divisor(work.tiles),
          .group_planes = Divisor(group_planes)};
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
