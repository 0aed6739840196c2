// A problem's mask, as the flash kernels are given it.
#pragma once

#include "device/mask/bits.h"
#include "device/sm90/pipeline/tensor_map.h"

namespace sdpa_ext::flash {

// How the mask reaches the consumers.
enum class MaskRoute : uint8_t {
  Direct,   // From global memory: its keys are not dense. General variant only.
  Bits,     // As MaskBits, and every partial tile counts as an edge.
  Aligned,  // Pipelined by TMA.
  Skewed,   // Pipelined by cp.async. General variant only.
};

struct MaskSource {
  // For the aligned route: the map, the mask or copy that it describes, and that one's row length.
  TensorMap map;
  ScoreTensor aligned;
  int aligned_keys;
  // 0 when all queries share one 16-bit row, which is then all that a tile loads; otherwise all
  // ones. Every block reading that row once for each query would queue at one slice of the L2.
  uint32_t row_bits;

  BlockMap blocks;
  MaskBits bits;
  MaskRoute route;
  bool is_copy;  // Of `aligned`.
  // A backward visits even the empty tiles, and counts all as partial. Only bits allow this.
  bool visits_all;

  SDPA_HOST_DEVICE bool pipelined() const { return route >= MaskRoute::Aligned; }
  SDPA_HOST_DEVICE bool skips_tiles() const { return blocks.entries != nullptr && !visits_all; }
};

}  // namespace sdpa_ext::flash
