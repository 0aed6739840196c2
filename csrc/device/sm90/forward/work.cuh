// A work tile of the forward, and of dQ's own pass: some queries of one head.
#pragma once

#include "device/problem/dropout.h"
#include "device/score/interface.cuh"
#include "device/sm90/forward/arguments.h"
#include "device/sm90/pipeline/walk.cuh"

namespace sdpa_ext::flash {

// It has at least one step.
struct ForwardWork {
  using Place = score::OneHead<false>;

  int batch;  // Negative when the block has no more work.
  int head;
  int first_query;
  Sequence sequence;
  DropoutStream dropout;

  // Calls visit(work) on each of the block's tiles. The whole producer warp calls it.
  template <class Config, class Visitor>
  SDPA_DEVICE static void for_each(const typename Config::Arguments& arguments, Visitor visit) {
    const WorkQueue& queue = arguments.queue;
    for (uint32_t work_index = blockIdx.x; work_index < queue.schedule.size();
         work_index = next_work_index(queue, work_index)) {
      const auto [batch, head, tile, batch_head] = queue.schedule.position(work_index);
      const ForwardWork work{batch, head, tile * Config::kQueries,
                             sequence_of(arguments.problem, batch)};
      if (work.first_query < work.sequence.query_length) visit(work);
    }
  }

  SDPA_DEVICE Interval queries_in(const auto& /*arguments*/, int first_row, int rows) const {
    return {first_query + first_row, first_query + first_row + rows};
  }

  // How far before key 0 the first tile of keys starts.
  SDPA_DEVICE int key_lead(int) const { return 0; }

  SDPA_DEVICE Interval share_of(const auto& arguments, Interval key_tiles) const {
    return split_of(key_tiles, blockIdx.y, arguments.splits);
  }

  SDPA_DEVICE Place place(const ForwardArguments&, int first_row, int first_key) const {
    return {{first_query + first_row, first_key}, head};
  }
};

}  // namespace sdpa_ext::flash
