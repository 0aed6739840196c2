#include "plan/schedule.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <vector>

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr int kBlocks = 132;

// The tiles of a causal problem, in which tile t takes t + 1 units of time.
Workload causal_work(int batch, int heads, int tiles) {
  Workload work{};
  work.batch = batch;
  work.heads = heads;
  work.tiles = tiles;
  work.uneven = work.last_tile_first = true;
  return work;
}

void check_tickets(const Workload& work, int blocks) {
  const Schedule schedule = plan_schedule(work, blocks);
  CHECK(schedule.size() == work.batch * work.heads * work.tiles);
  const bool may_reverse =
      work.uneven && !work.unforeseen && work.size() > blocks && work.size() <= 2 * blocks;
  std::vector<bool> taken(schedule.size());
  for (int work_index = 0; work_index < schedule.size(); ++work_index) {
    const WorkPosition at = schedule.position(work_index);
    CHECK(at.batch >= 0 && at.batch < work.batch && at.head >= 0 && at.head < work.heads,
          work_index);
    CHECK(at.tile >= 0 && at.tile < work.tiles, work_index);
    const int index = (at.batch * work.heads + at.head) * work.tiles + at.tile;
    CHECK(!taken[index], work.batch, work.heads, work.tiles, work_index);
    taken[index] = true;
    // Ordered sums wait for earlier tiles, which must have been taken.
    CHECK(may_reverse || work.last_tile_first || at.tile == 0 || taken[index - 1], work_index);
    const WorkPosition again = schedule.in_batch_head(at.batch_head, at.tile);
    CHECK(again.batch == at.batch && again.head == at.head, work_index);
    CHECK(at.batch_head < schedule.batch_heads_begun(work_index + 1), work_index);
    CHECK(schedule.batch_heads_begun(work_index + 1) <= schedule.batch_heads, work_index);
  }
}

// Each block takes the next work tile when it falls free.
int end_with_a_counter(const Workload& work) {
  const Schedule schedule = plan_schedule(work, kBlocks);
  std::priority_queue<int, std::vector<int>, std::greater<>> free_at({}, std::vector<int>(kBlocks));
  int end = 0;
  for (int work_index = 0; work_index < schedule.size(); ++work_index) {
    const int finish = free_at.top() + schedule.position(work_index).tile + 1;
    free_at.pop();
    free_at.push(finish);
    end = std::max(end, finish);
  }
  return end;
}

}  // namespace

TEST(each_tile_is_taken_once) {
  for (int batch : {1, 2, 7}) {
    for (int heads : {1, 3, 32}) {
      for (int tiles : {1, 2, 13, 64, 300}) {
        for (int flags = 0; flags < 32; ++flags) {
          Workload work = causal_work(batch, heads, tiles);
          work.uneven = flags & 1;
          work.last_tile_first = flags & 2;
          work.heads_outermost = flags & 4;
          work.all_in_groups = flags & 8;
          work.unforeseen = flags & 16;
          check_tickets(work, kBlocks);
          check_tickets(work, 1);
          work.least_in_group = 5;
          check_tickets(work, kBlocks);
        }
      }
    }
  }
}

TEST(the_largest_schedule_ends_at_the_last_batch_head) {
  const Schedule schedule = plan_schedule(causal_work(65535, 1024, 32), kBlocks);
  const WorkPosition last = schedule.position(schedule.size() - 1);
  CHECK(last.batch == 65534 && last.head == 1023 && last.tile == 0, last.batch, last.head);
}

TEST(heads_outermost_keeps_a_head_until_the_batch_is_done) {
  Workload work = causal_work(5, 3, 4);
  work.uneven = false;
  work.heads_outermost = true;
  const Schedule schedule = plan_schedule(work, kBlocks);
  for (int work_index = 0; work_index < schedule.size(); ++work_index) {
    CHECK(schedule.position(work_index).head == work_index / (5 * 4), work_index);
  }
}

TEST(causal_work_ends_evenly) {
  for (int batch_heads : {8, 32, 100, 256}) {
    for (int tiles : {8, 64, 256}) {
      for (bool all_in_groups : {false, true}) {
        Workload work = causal_work(1, batch_heads, tiles);
        work.all_in_groups = all_in_groups;
        const int end = end_with_a_counter(work);
        const int total = batch_heads * tiles * (tiles + 1) / 2;
        const int least = std::max(ceil_div(total, kBlocks), tiles);
        CHECK(end <= 1.1 * least, batch_heads, tiles, all_in_groups, end, least);
      }
    }
  }
}

TEST(two_rounds_of_causal_work_end_as_evenly_without_a_counter) {
  for (int tiles : {2, 3, 8, 33}) {
    for (int heads = kBlocks / tiles + 1; heads * tiles <= 2 * kBlocks; ++heads) {
      Workload work = causal_work(1, heads, tiles);
      CHECK(!needs_counter(work, kBlocks), heads, tiles);
      const Schedule schedule = plan_schedule(work, kBlocks);
      std::vector<int> busy(kBlocks);
      for (int work_index = 0; work_index < schedule.size(); ++work_index) {
        busy[work_index % kBlocks] += schedule.position(work_index).tile + 1;
      }
      work.unforeseen = true;
      CHECK(needs_counter(work, kBlocks), heads, tiles);
      CHECK(std::ranges::max(busy) == end_with_a_counter(work), heads, tiles);
    }
  }
  CHECK(needs_counter(causal_work(1, kBlocks + 1, 2), kBlocks));
}

TEST(blocks_that_keep_their_tile_meet_no_other) {
  int kept = 0;
  for (int heads = 1; heads <= 300; ++heads) {
    Workload work{.batch = 1000, .heads = heads, .tiles = 1 + heads % 2};
    const int blocks = blocks_that_keep_their_tile(work, 2 * kBlocks);
    if (blocks == 0) continue;
    ++kept;
    CHECK(blocks <= 2 * kBlocks && blocks >= 1.8 * kBlocks, heads, blocks);
    const Schedule schedule = plan_schedule(work, blocks);
    for (int work_index = blocks; work_index < schedule.size(); ++work_index) {
      const WorkPosition at = schedule.position(work_index);
      const WorkPosition before = schedule.position(work_index - blocks);
      CHECK(at.head == before.head && at.tile == before.tile, heads, work_index);
    }
    work.uneven = true;
    CHECK(blocks_that_keep_their_tile(work, 2 * kBlocks) == 0, heads);
  }
  CHECK(kept > 32, kept);
}
