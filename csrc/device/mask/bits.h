// The partial blocks of a bool mask or a mask mod, as one bit for each score. The flash kernels
// apply them together with the band, and need no tile of the mask in shared memory.
#pragma once

#include "device/kv/block_map.h"

namespace sdpa_ext {

// Each entry of a BlockMap of 64 by 64 has kWords words, which are written only if it is partial.
// They follow a fragment's layout: word 32s + l is for lane l of the warp that has the block's
// s-th strip of 16 rows, and its bit 16h + i says whether slot i of the lane's half h is seen.
struct MaskBits {
  static constexpr int kSide = BlockMap::kScannedSide;
  static constexpr int kStrips = kSide / 16;
  static constexpr int kWords = 32 * kStrips;

  // For scores whose rows are queries, and for transposed ones. The second may be null.
  uint32_t* words[2];
  int rows;  // Of the map.
  int columns;
};

}  // namespace sdpa_ext
