// The flash forward with packed heads.
#pragma once

#include "launch/kernels.h"
#include "launch/rows.h"

namespace sdpa_ext::flash {

// Null if the tuning table has none.
const cuda::FlashRow* find_packed_row(const Problem&, bool batch_invariant);

// Lists the work, runs it, and merges any splits.
void packed_forward(const cuda::FlashRow&, const Problem&, const Outputs&, cuda::Context&);

}  // namespace sdpa_ext::flash
