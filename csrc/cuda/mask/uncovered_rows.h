// The packed rows of a ragged batch that belong to no sequence: those before the first offset or
// after the last, and those past the bound on a sequence's length. No attention kernel visits them.
#pragma once

#include "cuda/kernels.h"

namespace sdpa_ext::cuda {

// Each is one small launch, or none unless the batch is ragged. Call it before the attention
// kernel: where offsets decrease, it may also clear rows that a sequence does cover.

// Gives those rows the results of a query that sees nothing: zeros, and an LSE of -inf.
void clear_uncovered_rows(const Problem&, const Outputs&, Context&);

// Gives those rows of the query, key and value a gradient of zero.
void clear_uncovered_rows(const Problem&, const Gradients&, Context&);

}  // namespace sdpa_ext::cuda
