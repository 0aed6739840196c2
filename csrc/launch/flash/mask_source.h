// How the flash kernels come by a problem's mask, which decides the variant that runs.
#pragma once

#include "device/sm90/pipeline/mask_source.h"
#include "launch/kernels.h"
#include "plan/tuning.h"

namespace sdpa_ext::flash {

// The leanest variant that serves the problem.
VariantName variant_for(const Problem&);

// Whether TMA cannot read the mask as it is, so that every variant but the general one first turns
// it into bits or copies it.
bool needs_a_pass_before(const Problem&);

// Scans the mask, and chooses its route. The variants that have only TMA first rewrite a misaligned
// mask into scratch memory; they are chosen only if it is small. `transposed_too` serves the
// kernels whose blocks own keys.
MaskSource prepare_mask(const Problem&, VariantName, int tile_queries, cuda::Context&,
                        bool transposed_too = true);

// The same mask, for a kernel with another tile.
MaskSource for_tiles_of(int tile_queries, MaskSource);

}  // namespace sdpa_ext::flash
