// The backward's two chore warps. They prepare the query tiles of planes to come and finish those
// of planes that are done, so that these trips through memory overlap the products.
//
// No block depends on another's being resident. Tiles to prepare are claimed by running warps,
// which never wait. Tiles to finish are dealt out beforehand, and a warp leaves those that are not
// ready when its block ends to the pass that follows the kernel.
#pragma once

#include "cuda/flash/backward_layout.cuh"
#include "cuda/flash/query_tile.cuh"
#include "cuda/ptx/ordering.cuh"

namespace sdpa_ext::flash {

template <class Config>
class ChoreWarp {
  using Pass = QueryTilePass<typename Config::Element>;
  using Reader = ReadAhead<Config::kReadAhead>;
  static constexpr Crew kAlone{0, 1};

 public:
  SDPA_DEVICE ChoreWarp(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), chores_(arguments.chores), shared_(shared) {}

  SDPA_DEVICE void run(int index) {
    Reader& reader = shared_.read_ahead[index];
    if constexpr (Config::kPrepares) prepare_tiles(reader);
    if constexpr (Config::kFinishes) finish_tiles(blockIdx.x * Chores::kWarps + index, reader);
  }

 private:
  SDPA_DEVICE void prepare_tiles(Reader& reader) {
    while (true) {
      const uint32_t number = chores_.prepared_before + take_one(chores_.claimed);
      if (number >= chores_.tiles) return;
      const Pass pass(arguments_, number);
      if (pass.exists()) {
        const bool any_shift = __any_sync(tile::kWholeWarp, pass.prepare(kAlone, reader));
        if (tile::lane() == 0) pass.record_shift(any_shift);
        __syncwarp();
      }
      if (tile::lane() == 0) ptx::increment_releasing(chores_.prepared + plane_of(number));
    }
  }

  SDPA_DEVICE void finish_tiles(uint32_t number, Reader& reader) {
    if (arguments_.blocks.sums == nullptr) return;

    for (; number < chores_.tiles && wait_for_plane(plane_of(number)); number += chores_.warps) {
      Pass(arguments_, number).finish(kAlone, reader);
    }
    if (tile::lane() == 0) chores_.unfinished[number % chores_.warps] = number;
  }

  // Returns false if the block nears its end first.
  SDPA_DEVICE bool wait_for_plane(uint32_t plane) {
    while (!__any_sync(tile::kWholeWarp, tile::lane() == 0 && atomicOr(&shared_.ending, 0))) {
      const uint32_t retired = ptx::load_acquiring(chores_.retired + plane);
      if (__all_sync(tile::kWholeWarp, retired == arguments_.queue.schedule.tiles)) return true;

      __nanosleep(4000);
    }
    return false;
  }

  SDPA_DEVICE uint32_t plane_of(uint32_t number) const { return number / chores_.tiles_per_plane; }

  const BackwardArguments& arguments_;
  const Chores& chores_;
  BackwardShared<Config>& shared_;
};

}  // namespace sdpa_ext::flash
