// What the host hands to the flash forward kernel.
#pragma once

#include "device/sm90/pipeline/mask_source.h"
#include "device/sm90/pipeline/schedule.h"
#include "device/splits/work_list.h"

namespace sdpa_ext::flash {

// Of split float32 keys and values: a KeyTileFactors for each tile.
struct KeyFactors {
  float* data;
  int per_head;

  // A tile past the sequence's end gets those of its first, which always has some.
  SDPA_HOST_DEVICE float* of(const Problem& problem, const Sequence& sequence, int batch,
                             int kv_head, int first_key, int tile_keys) const {
    const int first = problem.first_tile(per_head, problem.kv_heads, batch, kv_head,
                                         sequence.key_begin / tile_keys);
    const int tile = first_key < sequence.key_length ? first_key / tile_keys : 0;
    return data + int64_t{first + tile} * 2 * tile_keys;
  }
};

struct ForwardArguments {
  TensorMap query, key, value;
  MaskSource mask;
  Problem problem;
  Outputs outputs;
  Divisor group_size;
  WorkQueue queue;
  // With several splits, a block has one work tile, and the share of its keys that blockIdx.y
  // names.
  Divisor splits;
  SplitResults split_results;
  KeyFactors key_factors;
};

// For a variant that packs heads, whose list takes the place of the queue and the splits.
struct PackedArguments : ForwardArguments {
  WorkList list;
  int box_keys;                 // That one load takes: a divisor of the tile and of any page.
  const uint32_t* key_origins;  // Of each batch entry's tiles of keys. Null stands for zeros.
  bool streams;                 // Keys and values should not displace what the L2 cache holds.
};

}  // namespace sdpa_ext::flash
