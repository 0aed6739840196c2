// How a block that owns queries and streams keys starts, and gives its warps their roles.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/forward/loader.cuh"
#include "device/sm90/forward/producer.cuh"

namespace sdpa_ext::flash {

template <template <class> class Consumer, class Config>
SDPA_DEVICE void stream_keys(const typename Config::Arguments& arguments,
                             const typename Config::User& user) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<ForwardShared<Config>*>(shared_bytes);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(arguments.query.first());
    ptx::prefetch_map(arguments.key.first());
    ptx::prefetch_map(arguments.value.first());
    shared.initialize(arguments.mask);
  }
  clear_tiles_if_padded<Config>(arguments.problem, shared_bytes,
                                sizeof(shared.query) + sizeof(shared.key) + sizeof(shared.value) +
                                    (Config::kForGradient ? sizeof(shared.grad_out) : 0));
  if constexpr (Config::Variant::kPacksHeads) {
    // No load writes the rows that packing leaves over.
    if (arguments.list.packing.rows() < Config::kQueries) {
      clear_tiles<Config>(shared_bytes, sizeof(shared.query));
    }
  }
  ptx::fence_for_async_units();
  __syncthreads();
  const auto assist = [&](int index) {
    if constexpr (Config::kLoaders > 0) {
      if (index > 0) TileLoader<Config>(arguments, shared, index - 1).run();
    }
    if (index > 0) return;
    ForwardProducer<Config>(arguments, shared).run();
    // The backward kernel follows, or the merge of the splits.
    bool merges = gridDim.y > 1;
    if constexpr (Config::Variant::kPacksHeads) merges = arguments.list.slots > 0;
    if (Config::kForGradient || merges) ptx::allow_next_kernel();
  };
  Config::Warps::dispatch(assist,
                          [&](int warp) { Consumer<Config>(arguments, user, shared, warp).run(); });
}

}  // namespace sdpa_ext::flash
