// The backward's courier warp. It empties the warpgroups' outboxes in turn, and tells the chore
// warps of the whole chip when a ticket's share of dQ is in the sums.
#pragma once

#include "cuda/flash/backward_layout.cuh"
#include "cuda/ptx/ordering.cuh"

namespace sdpa_ext::flash {

template <class Config>
class Courier {
  using Box = typename Config::Box;

 public:
  SDPA_DEVICE Courier(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  SDPA_DEVICE void run() {
    for (uint32_t turn = 0;; ++turn) {
      const int warpgroup = turn % Config::kWarpgroups;
      Ring<1>& ring = shared_.outbox_rings[warpgroup];
      ring.wait_until_full(turn / Config::kWarpgroups);
      const Parcel parcel = shared_.parcels[warpgroup];
      if (parcel.kind == Parcel::End) return;
      const int plane = parcel.retires ? shared_.work[parcel.item].plane : 0;
      if constexpr (Config::kOutbox) {
        if (ptx::elect_one()) deliver(parcel, warpgroup);
      }
      ring.release(turn / Config::kWarpgroups);
      if (Config::kFinishes && parcel.retires && warpgroup == Config::kWarpgroups - 1 && ptx::elect_one()) {
        ptx::wait_for_destinations_written();
        ptx::increment_releasing(arguments_.chores.retired + plane);
      }
    }
  }

 private:
  SDPA_DEVICE void deliver(Parcel parcel, int warpgroup) {
    ptx::fence_for_async_units();
    if (parcel.kind == Parcel::Sums) {
      add_sums(shared_.step[parcel.item].block, warpgroup);
    } else if (parcel.kind != Parcel::Nothing) {
      store_rows(parcel, warpgroup);
    }
    ptx::wait_for_sources_read();
  }

  SDPA_DEVICE void add_sums(int block, int warpgroup) {
    const QueryBlocks& blocks = arguments_.blocks;
    const int first_chunk = 4 * Config::first_own_panel(warpgroup);
    const int chunks = lesser(4 * Config::kOwnPanels, blocks.sum_chunks - first_chunk);
    float4* sums = blocks.sums + sum_index(block, blocks.sum_chunks, first_chunk, Config::kQueries,
                                           Config::first_own_query(warpgroup));
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      ptx::add_bytes(sums + chunk * Config::kQueries * 4, shared_.outbox[warpgroup].sums[chunk], Box::kChunkBytes);
    }
  }

  SDPA_DEVICE void store_rows(Parcel parcel, int warpgroup) {
    const TensorMap& map = parcel.kind == Parcel::KeyRows ? arguments_.grad_key : arguments_.grad_value;
    const RowRange rows = shared_.work[parcel.item].gradient_rows(warpgroup * kWarpgroupRows);
    if (rows.count > 0) shared_.outbox[warpgroup].rows.store(map, rows, parcel.first_panel);
  }

  const BackwardArguments& arguments_;
  BackwardShared<Config>& shared_;
};

}  // namespace sdpa_ext::flash
