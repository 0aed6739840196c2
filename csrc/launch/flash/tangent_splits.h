// The float32 parts in which the splits of the HVP's pass over keys leave their results.
#pragma once

#include "device/sm90/tangent/arguments.h"
#include "launch/kernels.h"

namespace sdpa_ext::flash {

// Allocates the parts of `total`, which has `columns` for each key.
SplitSum plan_split_sum(const Problem&, const RowTensor& total, int columns, int splits,
                        cuda::Context&);

void sum_splits(const SplitSum&, DType, const cuda::Context&);

}  // namespace sdpa_ext::flash
