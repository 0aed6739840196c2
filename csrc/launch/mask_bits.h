// Room for a BlockMap and its MaskBits.
#pragma once

#include "device/mask/bits.h"
#include "launch/kernels.h"

namespace sdpa_ext::cuda {

// Gives `bits` words for `blocks` blocks in so many `orders`, from 0 to 2. Returns `map_bytes` more
// of the same allocation, which costs the host less than two.
inline uint8_t* allocate_map_and_bits(int64_t map_bytes, int64_t blocks, int orders, MaskBits& bits,
                                      Context& context) {
  const int64_t words = blocks * MaskBits::kWords;
  uint32_t* memory = context.allocate<uint32_t>(orders * words + ceil_div<int64_t>(map_bytes, 4));
  for (int order = 0; order < orders; ++order) bits.words[order] = memory + order * words;
  return reinterpret_cast<uint8_t*>(memory + orders * words);
}

}  // namespace sdpa_ext::cuda
