// The configurations that are compiled. A pass runs the first that covers the head dims and fits
// the device. Some row always fits the 99 KB of the smallest GPUs.
#pragma once

#include "cuda/efficient/config.h"

namespace sdpa_ext::cuda::efficient {

using enum Pass;
using enum Home;

// clang-format off
inline constexpr Config kTable[] = {
  //                 bytes  dim rows columns warp_rows slices stages neighbours
  {Forward,              2,  32, 128,     64,       32,     1,     2,         3, Registers},
  {Forward,              2,  64, 128,     64,       32,     1,     2,         2},
  {Forward,              2,  96, 128,     64,       32,     1,     2,         2},
  {Forward,              2, 128, 128,     64,       32,     1,     2,         2},
  {Forward,              2, 192,  64,     64,       16,     1,     2,         2, Registers},
  {Forward,              2, 256,  64,     32,       16,     1,     2,         2},
  {Forward,              2, 512,  64,     32,       16,     2,     2,         1},
  {Forward,              2, 512,  32,     16,       16,     2,     1,         2},
  {Forward,              4,  32, 128,     32,       32,     1,     2,         3, Registers},
  {Forward,              4,  64, 128,     32,       32,     1,     2,         2},
  {Forward,              4,  96, 128,     64,       16,     1,     2,         1},
  {Forward,              4, 128, 128,     64,       16,     1,     2,         1},
  {Forward,              4, 128, 128,     32,       16,     1,     2,         1, Registers},
  {Forward,              4, 256,  64,     32,       16,     2,     2,         1},
  {Forward,              4, 256,  32,     16,       16,     2,     1,         2},
  {Forward,              4, 512,  32,     16,       16,     4,     2,         1},
  {Forward,              4, 512,  16,     16,       16,     4,     1,         2, Registers},

  {QueryGradient,        2,  32, 128,     32,       32,     1,     2,         3, Registers},
  {QueryGradient,        2,  64, 128,     32,       32,     1,     2,         2, Registers},
  {QueryGradient,        2,  96, 128,     32,       32,     1,     2,         2},
  {QueryGradient,        2, 128,  64,     64,       16,     1,     2,         2, Registers},
  {QueryGradient,        2, 192,  64,     32,       16,     1,     2,         2},
  {QueryGradient,        2, 256, 128,     32,       16,     1,     2,         1},
  {QueryGradient,        2, 256,  64,     16,       16,     1,     2,         2},
  {QueryGradient,        2, 512,  64,     16,       16,     2,     2,         1},
  {QueryGradient,        2, 512,  32,     16,       16,     4,     2,         1, Registers},
  {QueryGradient,        4,  32, 128,     32,       32,     1,     2,         3},
  {QueryGradient,        4,  64, 128,     32,       32,     1,     2,         2},
  {QueryGradient,        4,  64,  64,     32,       16,     1,     2,         2, Registers},
  {QueryGradient,        4,  96, 128,     64,       16,     1,     2,         1},
  {QueryGradient,        4, 128, 128,     32,       16,     1,     2,         1},
  {QueryGradient,        4, 128,  64,     16,       16,     1,     1,         2},
  {QueryGradient,        4, 256,  64,     16,       16,     2,     2,         1},
  {QueryGradient,        4, 256,  32,     16,       16,     4,     2,         1, Registers},
  {QueryGradient,        4, 512,  32,     16,       16,     4,     1,         1},
  {QueryGradient,        4, 512,  16,     16,       16,     8,     1,         1, Registers},

  {KeyValueGradient,     2,  32, 128,     64,       32,     1,     2,         2},
  {KeyValueGradient,     2,  64, 128,     32,       32,     1,     2,         2},
  {KeyValueGradient,     2,  96,  64,     64,       16,     1,     2,         2},
  {KeyValueGradient,     2, 128,  64,     64,       16,     1,     2,         2},
  {KeyValueGradient,     2, 192,  64,     16,       16,     1,     2,         2},
  {KeyValueGradient,     2, 256,  64,     32,       16,     2,     2,         1},
  {KeyValueGradient,     2, 256,  32,     16,       16,     2,     2,         2},
  {KeyValueGradient,     2, 512,  32,     32,       16,     4,     2,         1},
  {KeyValueGradient,     2, 512,  16,     16,       16,     4,     1,         2},
  {KeyValueGradient,     4,  32, 128,     32,       32,     1,     2,         2},
  {KeyValueGradient,     4,  64, 128,     32,       32,     1,     2,         2},
  {KeyValueGradient,     4,  96, 128,     64,       16,     1,     2,         1},
  {KeyValueGradient,     4, 128, 128,     32,       16,     1,     2,         1},
  {KeyValueGradient,     4, 128,  64,     16,       16,     1,     1,         2},
  {KeyValueGradient,     4, 256,  64,     16,       16,     2,     2,         1},
  {KeyValueGradient,     4, 256,  32,     16,       16,     4,     2,         1, Registers},
  {KeyValueGradient,     4, 512,  32,     16,       16,     4,     1,         1},
  {KeyValueGradient,     4, 512,  16,     16,       16,     8,     1,         1, Registers},

  {MaskGradient,         2,  64,  64,     64,       16,     1,     1,         3},
  {MaskGradient,         2, 128,  64,     64,       16,     1,     1,         3},
  {MaskGradient,         2, 256,  32,     16,       16,     2,     1,         3},
  {MaskGradient,         2, 512,  16,     16,       16,     4,     1,         2},
  {MaskGradient,         4,  32, 128,     64,       32,     1,     1,         2},
  {MaskGradient,         4,  64,  64,     64,       16,     1,     1,         3},
  {MaskGradient,         4, 128,  64,     16,       16,     1,     1,         2},
  {MaskGradient,         4, 256,  16,     16,       16,     4,     1,         2},
  {MaskGradient,         4, 512,  16,     16,       16,     8,     1,         1, Registers},
};
// clang-format on

constexpr int kLeastSharedMemory = 99 << 10;

constexpr bool serves(const Config& config, Pass pass, int element_bytes, int dim,
                      int shared_memory) {
  return config.pass == pass && config.element_bytes == element_bytes && dim <= config.dim &&
         config.shared_memory() <= shared_memory;
}

constexpr bool every_dim_fits_every_gpu() {
  for (const Config& wanted : kTable) {
    bool fits = false;
    for (const Config& config : kTable) {
      fits |= serves(config, wanted.pass, wanted.element_bytes, wanted.dim, kLeastSharedMemory);
    }
    if (!fits) return false;
  }
  return true;
}
static_assert(every_dim_fits_every_gpu());

}  // namespace sdpa_ext::cuda::efficient
