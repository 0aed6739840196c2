// The order in which persistent blocks take tiles of work.
//
// A plane is one head of one batch entry, and its tiles all stream the same data. They are taken
// one after another, so that they run at once and the L2 cache need hold that data only briefly.
// Uneven tiles would then end unevenly, so the last planes form a group whose longest tiles all go
// first, and whose short ones fill the gaps.
//
// That group's tiles start at scattered times, and so need its data to fit the cache. Where it
// cannot, all planes go in groups of two rounds of tickets. Under a causal edge the first round
// then starts together and the second ends together, ready for the next group.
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
  int tiles;             // In each plane.
  int last_group_start;  // Its first plane.
  bool last_tile_first;
  bool heads_outermost;  // Keeps a bias that the batch shares in the cache.
  Divisor inner_planes;  // The batch if heads are outermost, and the heads otherwise.
  Divisor group_planes;  // In each group but the last.
  Divisor group_tickets;
  Divisor last_group_planes;

  SDPA_HOST_DEVICE int size() const { return planes * tiles; }

  SDPA_HOST_DEVICE WorkPosition position(uint32_t ticket) const {
    const int first_plane = lesser(ticket / group_tickets * group_planes.value(), last_group_start);
    const Divisor group = group_of(first_plane);
    const uint32_t within_group = ticket - first_plane * tiles;
    const int rank = within_group / group;
    return in_plane(first_plane + within_group % group, last_tile_first ? tiles - 1 - rank : rank);
  }

  SDPA_HOST_DEVICE WorkPosition in_plane(int plane, int tile) const {
    const int outer = plane / inner_planes;
    const int inner = plane % inner_planes;
    return {heads_outermost ? inner : outer, heads_outermost ? outer : inner, tile, plane};
  }

  SDPA_HOST_DEVICE Divisor group_of(int plane) const {
    return plane < last_group_start ? group_planes : last_group_planes;
  }

  // Under a causal edge, a plane's tiles have only the far end of their data in common. Those that
  // start together read the same data at once by starting there. A group's short tiles end
  // together instead, and should end there.
  SDPA_HOST_DEVICE bool starts_with_its_plane(int plane, int rank) const {
    return 2 * rank < tiles || group_of(plane).value() == 1;
  }

  // How many planes the first `tickets` reach into.
  int planes_begun(int tickets) const {
    const int begun = round_up(ceil_div(tickets, tiles), group_planes.value());
    return begun > last_group_start ? planes : begun;
  }
};

struct Workload {
  int batch;
  int heads;
  int tiles;
  bool uneven;  // Tiles differ in length.
  bool last_tile_first;
  bool heads_outermost;
  bool all_in_groups;
};

// batch * heads * tiles must fit an int.
inline Schedule plan_schedule(const Workload& work, int blocks) {
  const int planes = work.batch * work.heads;
  // Two rounds of average tiles last as long as the longest.
  const int two_rounds =
      work.all_in_groups ? 2 * blocks / work.tiles : ceil_div(2 * blocks, work.tiles);
  const int least_in_last = work.uneven ? clamp(two_rounds, 1, planes) : 1;
  const int group_planes = work.all_in_groups ? least_in_last : 1;
  const int last_group_start = (planes - least_in_last) / group_planes * group_planes;
  return {.planes = planes,
          .tiles = work.tiles,
          .last_group_start = last_group_start,
          .last_tile_first = work.last_tile_first,
          .heads_outermost = work.heads_outermost,
          .inner_planes = Divisor(work.heads_outermost ? work.batch : work.heads),
          .group_planes = Divisor(group_planes),
          .group_tickets = Divisor(group_planes * work.tiles),
          .last_group_planes = Divisor(planes - last_group_start)};
}

// Into how many shares to cut each of a backward's `tiles` tiles of keys, the longest of which has
// `steps` steps, so that `blocks` blocks finish soonest. Under a causal edge the average tile is
// half as long.
inline int choose_shares(int64_t tiles, int64_t steps, int step_queries, bool causal, int blocks) {
  // In steps: starting and ending a share, a trip of its float sums through memory, and launching
  // the kernels that zero and round them.
  constexpr int kShareCost = 2;
  constexpr int kLaunchCost = 2;
  const double trip = 220.0 / step_queries;
  const auto duration = [&](int shares) {
    const double overhead = kShareCost + (shares > 1 ? trip : 0);
    const double longest = ceil_div<int64_t>(steps, shares) + overhead;
    const int64_t rounds = ceil_div<int64_t>(tiles * shares, blocks);
    const double total = tiles * shares * (longest + overhead) / 2;
    return (causal ? greater(longest, total / blocks) : rounds * longest) +
           (shares > 1 ? kLaunchCost + 2 * trip * tiles / blocks : 0);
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
