// Has the driver encode tensor maps.
#pragma once

#include "device/sm90/pipeline/tensor_map.h"

namespace sdpa_ext::flash {

enum class Columns { HeadDim, Keys };  // Tiles take all of a head dim, but only a part of the keys.

struct BoxOptions {
  int packed_heads = 0;        // That a box takes of each row, for SharedTile::load_packed.
  bool fetches_pairs = false;  // The L2 cache fetches a row's neighbouring swizzle atom too.
};

// Throws cuda::TensorMapRefused if the driver will not.
TensorMap make_tensor_map(const RowTensor& tensor, DType dtype, int columns, int tile_rows,
                          Columns = Columns::HeadDim, BoxOptions = {});

}  // namespace sdpa_ext::flash
