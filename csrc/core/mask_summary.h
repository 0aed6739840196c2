// A dense mask summarised by cell, so that kernels skip what it hides and read it only where it
// matters.
#pragma once

#include <cstdint>

#include "core/sequence.h"

namespace sdpa_ext {

// What a mask does to the visible scores of a region. The union of regions is the bitwise or.
enum Coverage : uint8_t {
  kHidden = 1,  // Skipping the region changes no result.
  kClear = 2,   // The mask adds 0 or is true throughout.
  kMixed = kHidden | kClear,
};

struct MaskSummary {
  static constexpr int kCell = 64;  // Queries and keys on a cell's side.

  const uint8_t* cells = nullptr;  // Null when the mask was not scanned: all of it is mixed.
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;

  // The regions must hold a score, and lie within the problem's lengths.
  SDPA_HOST_DEVICE Coverage coverage(int batch, int head, Interval queries, Interval keys) const {
    if (cells == nullptr) return kMixed;
    const uint8_t* plane = cells + batch * batch_stride + head * head_stride;
    const Interval rows = tiles_covering(queries, kCell);
    const Interval columns = tiles_covering(keys, kCell);
    int found = 0;
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int column = columns.begin; column < columns.end; ++column) {
        found |= plane[row * query_stride + column];
      }
    }
    // A cell with no visible score holds 0.
    return found == 0 ? kHidden : static_cast<Coverage>(found);
  }
};

}  // namespace sdpa_ext
