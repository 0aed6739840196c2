// What the host hands to the flash forward kernel.
#pragma once

#include "device/sm90/forward/split_keys.h"
#include "device/sm90/pipeline/mask_source.h"
#include "device/sm90/pipeline/schedule.h"
#include "device/splits/work_list.h"

namespace sdpa_ext::flash {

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
  SplitKeys split_keys;  // In float32.
};

// For a variant that packs heads, whose list takes the place of the queue and the splits.
struct PackedArguments : ForwardArguments {
  WorkList list;
  int box_keys;                 // That one load takes: a divisor of the tile and of any page.
  const uint32_t* key_origins;  // Of each batch entry's tiles of keys. Null stands for zeros.
  bool streams;                 // Keys and values should not displace what the L2 cache holds.
};

}  // namespace sdpa_ext::flash
