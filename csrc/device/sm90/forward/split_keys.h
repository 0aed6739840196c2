// What split_keys_kernel leaves beside its copies of float32 keys and values.
#pragma once

#include "device/problem/sequence.h"

namespace sdpa_ext::flash {

struct SplitKeys {
  float* factors;  // A KeyTileFactors for each tile.
  int tiles_per_head;
  // Counts the runs of each (batch, KV head) that are done. Null if readers wait for the kernel's
  // end.
  uint32_t* finished;

  // Whole tiles have factors, and even an empty sequence has a tile.
  SDPA_HOST_DEVICE static int rows_with_factors(int keys, int tile_keys) {
    return round_up(greater(keys, 1), tile_keys);
  }
  SDPA_HOST_DEVICE static constexpr int rows_in_run(int dim) { return 2048 / dim; }
  // Of a sequence's keys and values.
  SDPA_HOST_DEVICE static int runs(int keys, int tile_keys, int dim) {
    return 2 * ceil_div(rows_with_factors(keys, tile_keys), rows_in_run(dim));
  }

  // A tile past the sequence's end gets those of its first.
  SDPA_HOST_DEVICE float* factors_of(const Problem& problem, const Sequence& sequence, int batch,
                                     int kv_head, int first_key, int tile_keys) const {
    const int first = problem.first_tile(tiles_per_head, problem.kv_heads, batch, kv_head,
                                         sequence.key_begin / tile_keys);
    const int tile = first_key < sequence.key_length ? first_key / tile_keys : 0;
    return factors + int64_t{first + tile} * 2 * tile_keys;
  }
  SDPA_HOST_DEVICE uint32_t* finished_of(const Problem& problem, int batch, int kv_head) const {
    return finished + batch * problem.kv_heads + kv_head;
  }
};

}  // namespace sdpa_ext::flash
