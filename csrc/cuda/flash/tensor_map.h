// Describes a tensor to TMA.
#pragma once

#include <cuda.h>

#include "core/problem.h"

namespace sdpa_ext::flash {

// A map through which SharedTile loads `tile_rows` rows, one swizzled panel at a time.
//
// TMA fills with zeros only what lies outside a map, but a tile must also stop at the end of its
// own sequence, which only the device knows: what follows in a KV cache may be NaN. So rows get
// two dims of the same stride. The inner one is as long as a tile, and a load that enters it
// `count` from its end takes `count` rows and then zeros. The outer one moves that window to the
// rows wanted.
CUtensorMap make_tensor_map(const RowTensor& tensor, DType dtype, int batch, int heads, int columns,
                            int tile_rows);

}  // namespace sdpa_ext::flash
