// Runs a user's mask mod on the partial blocks of a BlockMask, once for all the heads that share
// them, and keeps the results as MaskBits. It is compiled at run time.
#pragma once

#include "device/mask/bits.cuh"
#include "device/mask/listed_blocks.cuh"

namespace sdpa_ext::listed {

template <class Variant>
struct TabulateConfig {
  using Arguments = listed::Arguments;
  using User = typename Variant::User;

  static constexpr int shared_bytes() { return 1; }
};

template <class Config>
__global__ void __launch_bounds__(512)
    tabulate_mask_kernel(const __grid_constant__ Arguments arguments,
                         const __grid_constant__ typename Config::User user) {
  const MapRow row = write_map_row(arguments);
  const auto sees = [&](int query, int key) {
    return user.visible(row.batch, row.head, query, key);
  };
  pack_partial_blocks(arguments.bits, arguments.entries, {0, arguments.bits.columns},
                      [&](int query, int key) { return BlockBits::of(query, key, sees); });
}

}  // namespace sdpa_ext::listed
