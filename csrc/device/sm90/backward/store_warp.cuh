// The backward's store warp. It empties the warpgroups' staging buffers in rotation, and tells the
// process warps of the whole chip when a work tile's part of dQ is in the accumulator.
//
// A turn at that accumulator lasts longer than a step, with its acquire, the wait for its additions
// and its release. So in deterministic mode two store warps take the items alternately.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/backward/layout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class StoreWarp {
  using Box = typename Config::Box;
  static constexpr int kWarpgroups = Config::kWarpgroups;

 public:
  SDPA_DEVICE StoreWarp(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), shared_(shared) {}

  // One lane does it all.
  SDPA_DEVICE void run(int index) {
    if (!ptx::elect_one()) return;
    for (uint32_t item = index;; item += arguments_.store_warps) {
      StagedItem staged;
      uint32_t* word;
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
        staged = receive(item, warpgroup);
        word = turn_word(staged);
        if (word != nullptr && warpgroup == 0) [[unlikely]]
          turn_of(staged).wait(word);
        if constexpr (Config::kStaging) deliver(staged, warpgroup);
        ptx::commit_stores();
        ptx::wait_for_sources_read<1>();
        release_drained();
        draining_ = &shared_.staging_rings[warpgroup].empty(item);
      }
      if (word != nullptr) [[unlikely]] {
        const Turn turn = turn_of(staged);
        finish_draining();
        ptx::wait_for_destinations_written();
        turn.pass(word);
        finish_in_order(item);
      } else if (Config::kPostprocesses && staged.retires) {
        const int batch_head = shared_.work[staged.item].batch_head;
        ptx::wait_for_destinations_written();
        finish_in_order(item);
        release_drained();
        ptx::increment_releasing(arguments_.processing.retired + batch_head);
      } else if (staged.kind == StagedItem::End) {
        return finish_draining();
      } else {
        finish_in_order(item);
      }
    }
  }

 private:
  SDPA_DEVICE bool alternates() const { return arguments_.store_warps > 1; }

  // Only an item that retires a work needs the order, but no phase of a barrier may go unawaited.
  SDPA_DEVICE void finish_in_order(uint32_t item) {
    if (!alternates()) return;
    if (item > 0) shared_.delivered[(item - 1) % 2].wait((item - 1) / 2 % 2);
    shared_.delivered[item % 2].arrive();
  }

  // A lone warp starts on a staging buffer while the one before drains, if it can.
  SDPA_DEVICE StagedItem receive(uint32_t item, int warpgroup) {
    Ring<1>& ring = shared_.staging_rings[warpgroup];
    if (draining_ != nullptr && (alternates() || !ring.full(item).has_ended_now(item % 2))) {
      finish_draining();
    }
    // Until the other warp's item has come, this one's parity is that of the item before it.
    if (alternates()) ring.wait_until_empty(item);
    ring.wait_until_full(item);
    return shared_.staged_items[warpgroup];
  }

  SDPA_DEVICE void finish_draining() {
    ptx::wait_for_sources_read<0>();
    release_drained();
  }
  SDPA_DEVICE void release_drained() {
    if (draining_ != nullptr) draining_->arrive();
    draining_ = nullptr;
  }

  // Null unless the item must wait for its turn. One turn covers all the warpgroups' parts.
  SDPA_DEVICE uint32_t* turn_word(StagedItem staged) const {
    uint32_t* const words = arguments_.turns.of_queries;
    if (!Config::kGradQuery || words == nullptr || staged.kind != StagedItem::GradQuery) {
      return nullptr;
    }
    return TurnWords::word(words, shared_.step[staged.item].block, 0);
  }
  SDPA_DEVICE Turn turn_of(StagedItem staged) const {
    if constexpr (Config::kGradQuery) return shared_.turn[staged.item];
    return {};
  }

  SDPA_DEVICE void deliver(StagedItem staged, int warpgroup) {
    const int block = staged.kind == StagedItem::GradQuery ? shared_.step[staged.item].block : 0;
    ptx::fence_for_async_units();
    if (staged.kind == StagedItem::GradQuery) {
      if constexpr (Config::kGradQuery) accumulate(block, warpgroup);
    } else if (staged.kind == StagedItem::KeyRows || staged.kind == StagedItem::ValueRows) {
      store_rows(staged, warpgroup);
    }
  }

  SDPA_DEVICE void accumulate(int block, int warpgroup) {
    const QueryBlocks& blocks = arguments_.blocks;
    const int first_chunk = 4 * Config::first_own_atom(warpgroup);
    const int chunks = lesser(4 * Config::kOwnAtoms, blocks.chunks - first_chunk);
    float4* accumulator =
        blocks.accumulator + accumulator_index(block, blocks.chunks, first_chunk, Config::kQueries,
                                               Config::first_own_query(warpgroup));
    const auto& source = shared_.staging[warpgroup].accumulator;
    if constexpr (Config::kShareAtoms) {
      if (chunks > 0) ptx::add_bytes(accumulator, source, chunks * Box::kChunkBytes);
    } else {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        ptx::add_bytes(accumulator + chunk * Config::kQueries * 4, source[chunk], Box::kChunkBytes);
      }
    }
  }

  SDPA_DEVICE void store_rows(StagedItem staged, int warpgroup) {
    const TensorMap& map =
        staged.kind == StagedItem::KeyRows ? arguments_.grad_key : arguments_.grad_value;
    const RowRange rows = shared_.work[staged.item].gradient_rows(warpgroup * kWarpgroupRows);
    if (rows.count > 0) shared_.staging[warpgroup].rows.store(map, rows, staged.first_atom);
  }

  const BackwardArguments& arguments_;
  BackwardShared<Config>& shared_;
  ptx::Barrier* draining_ = nullptr;  // Frees the buffer that TMA may still be reading.
};

}  // namespace sdpa_ext::flash
