// How blocks that add to one accumulator keep a fixed order, in deterministic mode.
//
// A word of global memory names the last block to have added. Each waits for its predecessor's
// name, adds, and writes its own. The predecessor has an earlier work tile, and those are all taken
// from a counter, so it is already running: no block waits for one that may not be resident.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::flash {

struct alignas(8) Turn {
  uint32_t after;  // 0 for the first.
  uint32_t own;

  // For one thread that adds by TMA. Waiting for its additions to end shows them only
  // to itself, so the word still needs its release and acquire.
  SDPA_DEVICE void wait(const uint32_t* word) const {
    if (after == 0) return;
    while (ptx::load_acquiring(word) != after) {
    }
    ptx::fence_for_async_global();
  }
  SDPA_DEVICE void pass(uint32_t* word) const { ptx::store_releasing(word, own); }

  // For a whole warp that adds from registers. With no word, there is no order.
  template <class Add>
  SDPA_DEVICE void take(uint32_t* word, Add add) const {
    if (word != nullptr) [[unlikely]] {
      while (!__all_sync(tile::kWholeWarp, ptx::load_acquiring(word) == after)) {
      }
    }
    add();
    if (word != nullptr) [[unlikely]] {
      __syncwarp();
      if (tile::lane() == 0) pass(word);
    }
  }
};

}  // namespace sdpa_ext::flash
