// How the flash kernels come by a problem's mask, which decides the variant that runs.
#pragma once

#include "cuda/flash/arguments.h"

namespace sdpa_ext::flash {

// The leanest variant that serves the problem.
VariantName variant_for(const Problem&);

// Scans the mask, and describes it to TMA where the variant can pipeline it. A small mask that TMA
// cannot read as it is (bool, or with unaligned rows) is first rewritten into scratch memory.
MaskSource prepare_mask(const Problem&, VariantName, int tile_queries, cuda::Context&);

}  // namespace sdpa_ext::flash
