// How the flash kernels come by a problem's mask.
#pragma once

#include "device/sm90/pipeline/mask_source.h"
#include "launch/kernels.h"
#include "plan/variant.h"

namespace sdpa_ext::flash {

// Scans the mask, and chooses its route. The variants that have only TMA first rewrite a misaligned
// mask into scratch memory; they are chosen only if it is small. `transposed_too` serves the
// kernels whose blocks own keys.
MaskSource prepare_mask(const Problem&, VariantName, int tile_queries, cuda::Context&,
                        bool transposed_too = true);

// The same mask, for a kernel with another tile.
MaskSource for_tiles_of(int tile_queries, MaskSource);

}  // namespace sdpa_ext::flash
