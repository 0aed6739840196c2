// Which blocks of the scores a mask hides, so that kernels skip those and apply it only where it
// matters.
#pragma once

#include "device/problem/sequence.h"

namespace sdpa_ext {

// What a mask does to the visible scores of a region. The union of regions is the bitwise or.
enum Coverage : uint8_t {
  kEmpty = 1,  // Skipping the region changes no result.
  kFull = 2,   // The mask adds 0 or is true throughout.
  kPartial = kEmpty | kFull,
};

// A Coverage for each mask block. One with no visible score may hold 0.
struct BlockMap {
  static constexpr int kScannedSide = 64;  // Queries and keys in a block of a scanned mask.

  const uint8_t* entries = nullptr;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  Coverage everywhere = kFull;  // When there are no entries.

  SDPA_HOST_DEVICE int64_t index(int batch, int head, uint32_t row, uint32_t column) const {
    return batch * batch_stride + head * head_stride + row * row_stride + column;
  }
  SDPA_HOST_DEVICE int at(int batch, int head, uint32_t row, uint32_t column) const {
    return entries[index(batch, head, row, column)];
  }
};

// The most blocks that a tile overlaps along one side, if it starts at a multiple of its own size.
SDPA_HOST_DEVICE constexpr int most_blocks_under(int tile, int block) {
  int common = lesser(tile, block);
  while (tile % common != 0 || block % common != 0) --common;
  return (block - common + tile - 1) / block + 1;
}

}  // namespace sdpa_ext
