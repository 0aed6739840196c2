// The shape of a mask's aligned copy, which pad.cuh makes.
#pragma once

#include "device/kv/block_map.h"

namespace sdpa_ext::flash {

constexpr int kPadQueries = BlockMap::kScannedSide;  // The part that one block copies.
constexpr int kPadKeys = 2 * BlockMap::kScannedSide;

// The mask's own shape, with rows padded to whole swizzle atoms.
struct PaddedShape {
  int batch, heads, queries, keys;

  explicit PaddedShape(const Problem& problem)
      : batch(problem.mask.batch_stride != 0 ? problem.batch : 1),
        heads(problem.mask.head_stride != 0 ? problem.heads : 1),
        queries(problem.mask.query_stride != 0 ? problem.query_length : 1),
        keys(round_up(problem.key_length, 64)) {}

  SDPA_HOST_DEVICE int64_t size() const { return int64_t{batch} * heads * queries * keys; }
  SDPA_HOST_DEVICE int bands() const { return ceil_div(queries, kPadQueries); }
  SDPA_HOST_DEVICE int parts_per_band() const { return ceil_div(keys, kPadKeys); }
  SDPA_HOST_DEVICE int64_t parts() const {
    return int64_t{batch} * heads * bands() * parts_per_band();
  }
};

}  // namespace sdpa_ext::flash
