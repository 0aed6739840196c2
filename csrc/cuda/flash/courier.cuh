// The backward's courier warp. It empties the warpgroups' outboxes in turn, and tells the chore
// warps of the whole chip when a ticket's share of dQ is in the sums.
#pragma once

#include "cuda/flash/backward_layout.cuh"
#include "cuda/ptx/ordering.cuh"

namespace sdpa_ext::flash {

template <class Config>
class Courier {
  using Box = typename Config::Box;
  static constexpr int kWarpgroups = Config::kWarpgroups;

 public:
  SDPA_DEVICE Courier(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  // One lane does it all. It starts on an outbox while the one before drains, if it can.
  SDPA_DEVICE void run() {
    if (!ptx::elect_one()) return;
    bool draining = false;
    for (uint32_t turn = 0;; ++turn) {
      if (draining && !full(turn).has_ended_now(parity(turn))) {
        ptx::wait_for_sources_read<0>();
        empty(turn - 1).arrive();
        draining = false;
      }
      full(turn).wait(parity(turn));
      const int warpgroup = turn % kWarpgroups;
      const Parcel parcel = shared_.parcels[warpgroup];
      if (parcel.kind == Parcel::End) {
        // The other warpgroups are still waiting to say the same.
        ptx::wait_for_sources_read<0>();
        if (draining) empty(turn - 1).arrive();
        return;
      }
      if constexpr (Config::kOutbox) deliver(parcel, warpgroup);
      ptx::commit_stores();
      ptx::wait_for_sources_read<1>();
      if (draining) empty(turn - 1).arrive();
      draining = true;
      if (Config::kFinishes && parcel.retires && warpgroup == kWarpgroups - 1) {
        const int plane = shared_.work[parcel.item].plane;
        ptx::wait_for_destinations_written();
        empty(turn).arrive();
        draining = false;
        ptx::increment_releasing(arguments_.chores.retired + plane);
      }
    }
  }

 private:
  SDPA_DEVICE ptx::Barrier& full(uint32_t turn) {
    return shared_.outbox_rings[turn % kWarpgroups].full(0);
  }
  SDPA_DEVICE ptx::Barrier& empty(uint32_t turn) {
    return shared_.outbox_rings[turn % kWarpgroups].empty(0);
  }
  SDPA_DEVICE static uint32_t parity(uint32_t turn) { return turn / kWarpgroups % 2; }

  SDPA_DEVICE void deliver(Parcel parcel, int warpgroup) {
    const int block = parcel.kind == Parcel::Sums ? shared_.step[parcel.item].block : 0;
    ptx::fence_for_async_units();
    if (parcel.kind == Parcel::Sums) {
      if constexpr (Config::kGradQuery) add_sums(block, warpgroup);
    } else if (parcel.kind != Parcel::Nothing) {
      store_rows(parcel, warpgroup);
    }
  }

  SDPA_DEVICE void add_sums(int block, int warpgroup) {
    const QueryBlocks& blocks = arguments_.blocks;
    const int first_chunk = 4 * Config::first_own_panel(warpgroup);
    const int chunks = lesser(4 * Config::kOwnPanels, blocks.sum_chunks - first_chunk);
    float4* sums = blocks.sums + sum_index(block, blocks.sum_chunks, first_chunk, Config::kQueries,
                                           Config::first_own_query(warpgroup));
    const auto& source = shared_.outbox[warpgroup].sums;
    if constexpr (Config::kSharePanels) {
      if (chunks > 0) ptx::add_bytes(sums, source, chunks * Box::kChunkBytes);
    } else {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        ptx::add_bytes(sums + chunk * Config::kQueries * 4, source[chunk], Box::kChunkBytes);
      }
    }
  }

  SDPA_DEVICE void store_rows(Parcel parcel, int warpgroup) {
    const TensorMap& map =
        parcel.kind == Parcel::KeyRows ? arguments_.grad_key : arguments_.grad_value;
    const RowRange rows = shared_.work[parcel.item].gradient_rows(warpgroup * kWarpgroupRows);
    if (rows.count > 0) shared_.outbox[warpgroup].rows.store(map, rows, parcel.first_panel);
  }

  const BackwardArguments& arguments_;
  BackwardShared<Config>& shared_;
};

}  // namespace sdpa_ext::flash
