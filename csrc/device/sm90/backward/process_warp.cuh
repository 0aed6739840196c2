// The backward's process warps. They preprocess the query tiles of heads to come and
// postprocess those of heads that are done, so that these trips through memory overlap the
// products.
//
// No block depends on another's being resident. Tiles to preprocess are claimed by running warps,
// which never wait. Tiles to postprocess are dealt out beforehand, and a warp leaves those that are
// not ready when its block ends to the pass that follows the kernel.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/backward/layout.cuh"
#include "device/sm90/backward/query_tile.cuh"

namespace sdpa_ext::flash {

template <class Config>
class ProcessWarp {
  using Pass = QueryTilePass<typename Config::Element>;
  using Reader = ReadAhead<Config::kReadAhead>;
  static constexpr WarpTeam kAlone{0, 1};

 public:
  SDPA_DEVICE ProcessWarp(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), processing_(arguments.processing), shared_(shared) {}

  SDPA_DEVICE void run(int index) {
    Reader& reader = shared_.read_ahead[index];
    if constexpr (Config::kPreprocesses) preprocess_tiles(reader);
    if constexpr (Config::kPostprocesses)
      postprocess_tiles(blockIdx.x * arguments_.process_warps() + index, reader);
  }

 private:
  SDPA_DEVICE void preprocess_tiles(Reader& reader) {
    while (true) {
      const uint32_t number = processing_.preprocessed_before + take_one(processing_.claimed);
      if (number >= processing_.tiles) return;
      const Pass pass(arguments_, number);
      if (pass.exists()) {
        const bool any_shift = __any_sync(tile::kWholeWarp, pass.preprocess(kAlone, reader));
        if (tile::lane() == 0) pass.record_shift(any_shift);
        __syncwarp();
      }
      if (tile::lane() == 0)
        ptx::increment_releasing(processing_.preprocessed + batch_head_of(number));
    }
  }

  SDPA_DEVICE void postprocess_tiles(uint32_t number, Reader& reader) {
    if (arguments_.blocks.accumulator == nullptr) return;

    for (; number < processing_.tiles && wait_for_batch_head(batch_head_of(number));
         number += processing_.warps) {
      Pass(arguments_, number).postprocess(kAlone, reader);
    }
    if (tile::lane() == 0) processing_.unfinished[number % processing_.warps] = number;
  }

  // Returns false if the block nears its end first.
  SDPA_DEVICE bool wait_for_batch_head(uint32_t batch_head) {
    while (!__any_sync(tile::kWholeWarp, tile::lane() == 0 && atomicOr(&shared_.ending, 0))) {
      const uint32_t retired = ptx::load_acquiring(processing_.retired + batch_head);
      if (__all_sync(tile::kWholeWarp, retired == arguments_.queue.schedule.tiles)) return true;

      __nanosleep(4000);
    }
    return false;
  }

  SDPA_DEVICE uint32_t batch_head_of(uint32_t number) const {
    return number / processing_.tiles_per_batch_head;
  }

  const BackwardArguments& arguments_;
  const ProcessQueue& processing_;
  BackwardShared<Config>& shared_;
};

}  // namespace sdpa_ext::flash
