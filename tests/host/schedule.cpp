#include "core/schedule.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <vector>

#include "check.h"

using namespace sdpa_ext;

namespace {

constexpr Hardware kH100{90, 132, 227 << 10, 50 << 20};

// The tiles of a causal problem, in which tile t takes t + 1 units of time.
Workload causal_work(int batch, int heads, int tiles) {
  Workload work{};
  work.batch = batch;
  work.heads = heads;
  work.tiles = tiles;
  work.plane_bytes = int64_t{tiles} * 65536;
  work.uneven = work.last_tile_first = true;
  return work;
}

void check_each_tile_is_taken_once(const Workload& work, const Hardware& hardware) {
  const Schedule schedule = plan_schedule(work, hardware);
  CHECK(schedule.size() == work.batch * work.heads * work.tiles);
  std::vector<bool> taken(schedule.size());
  for (int ticket = 0; ticket < schedule.size(); ++ticket) {
    const WorkPosition at = schedule.position(ticket);
    CHECK(at.batch >= 0 && at.batch < work.batch && at.head >= 0 && at.head < work.heads, ticket);
    CHECK(at.tile >= 0 && at.tile < work.tiles, ticket);
    const int index = (at.batch * work.heads + at.head) * work.tiles + at.tile;
    CHECK(!taken[index], work.batch, work.heads, work.tiles, ticket);
    taken[index] = true;
  }
}

}  // namespace

TEST(each_tile_is_taken_once) {
  for (int batch : {1, 2, 7}) {
    for (int heads : {1, 3, 32}) {
      for (int tiles : {1, 2, 13, 64}) {
        for (int64_t bytes : {int64_t{1}, int64_t{3} << 20, int64_t{1} << 40}) {
          for (int flags = 0; flags < 8; ++flags) {
            Workload work = causal_work(batch, heads, tiles);
            work.plane_bytes = bytes;
            work.uneven = flags & 1;
            work.last_tile_first = flags & 2;
            work.heads_outermost = flags & 4;
            check_each_tile_is_taken_once(work, kH100);
            check_each_tile_is_taken_once(work, {90, 1, kH100.shared_memory, 0});
          }
        }
      }
    }
  }
}

TEST(the_largest_schedule_ends_at_the_last_plane) {
  const Workload work = causal_work(65535, 1024, 32);
  const Schedule schedule = plan_schedule(work, kH100);
  const WorkPosition last = schedule.position(schedule.size() - 1);
  CHECK(last.batch == 65534 && last.head == 1023 && last.tile == 0, last.batch, last.head);
}

TEST(heads_outermost_keeps_a_head_until_the_batch_is_done) {
  Workload work = causal_work(5, 3, 4);
  work.uneven = false;
  work.heads_outermost = true;
  const Schedule schedule = plan_schedule(work, kH100);
  for (int ticket = 0; ticket < schedule.size(); ++ticket) {
    CHECK(schedule.position(ticket).head == ticket / (5 * 4), ticket);
  }
}

// Each block takes the next ticket when it falls free.
TEST(causal_work_ends_evenly) {
  for (int planes : {8, 32, 100, 256}) {
    for (int tiles : {8, 64, 256}) {
      const Schedule schedule = plan_schedule(causal_work(1, planes, tiles), kH100);
      std::priority_queue<int, std::vector<int>, std::greater<>> free_at(
          {}, std::vector<int>(kH100.multiprocessors));
      int end = 0;
      for (int ticket = 0; ticket < schedule.size(); ++ticket) {
        const int finish = free_at.top() + schedule.position(ticket).tile + 1;
        free_at.pop();
        free_at.push(finish);
        end = std::max(end, finish);
      }
      const int total = planes * tiles * (tiles + 1) / 2;
      const int least = std::max(ceil_div(total, kH100.multiprocessors), tiles);
      CHECK(end <= 1.1 * least, planes, tiles, end, least);
    }
  }
}
