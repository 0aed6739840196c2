// How a block's warps divide into a producer and consumers.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::flash {

// Consumer warpgroups come first and the producer warp last. With several consumers, the producer
// has a warpgroup to itself, in order to give them its registers. With one, several blocks share
// a multiprocessor instead.
template <int kWarpgroups, bool kLeanProducer, int kLeastAssistants = 1>
struct Roles {
  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads =
      128 * kWarpgroups + (kWarpgroups > 1 ? 128 : 32 * kLeastAssistants);
  static constexpr int kProducerRegisters = kWarpgroups > 2 ? 32 : kLeanProducer ? 24 : 40;
  static constexpr int kRegistersAtLaunch = 512 / (kWarpgroups + 1) / 8 * 8;
  static constexpr int kConsumerRegisters =
      (kRegistersAtLaunch * (kWarpgroups + 1) - kProducerRegisters) / kWarpgroups / 8 * 8;

  // Calls consume(warp) in each consumer warp, and assist(0..3) in the others. The producer is 0.
  template <class Assistant, class Consumer>
  SDPA_DEVICE static void dispatch(Assistant assist, Consumer consume) {
    // The shuffle tells the compiler that the whole warp agrees.
    const int warp = __shfl_sync(tile::kWholeWarp, threadIdx.x / 32, 0);
    if (warp >= kConsumerWarps) {
      if constexpr (kWarpgroups > 1) ptx::shrink_registers<kProducerRegisters>();
      assist(warp - kConsumerWarps);
    } else {
      if constexpr (kWarpgroups > 1) ptx::grow_registers<kConsumerRegisters>();
      consume(warp);
    }
  }
};

// Ping-pong: lets warpgroups start their products in strict rotation, which keeps their softmaxes
// apart. Warpgroup w waits on named barrier 1 + w, at which the one before it arrives.
template <int kWarpgroups, bool kEnabled>
struct PingPong {
  uint32_t warpgroup;

  SDPA_DEVICE void open() const {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  SDPA_DEVICE void take() const {
    if constexpr (kEnabled) ptx::sync_named(1 + warpgroup, 256);
  }
  SDPA_DEVICE void pass() const {
    if constexpr (kEnabled)
      ptx::arrive_named(warpgroup == kWarpgroups - 1 ? 1 : 2 + warpgroup, 256);
  }
  SDPA_DEVICE void close() const {
    if (warpgroup == 0) take();
  }
};

}  // namespace sdpa_ext::flash
