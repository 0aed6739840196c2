// The scan of a float16 mask presumes that scores are too small to make up for its finfo.min.
#pragma once

#include <cstdint>

#include "cuda/kernels.h"
#include "cuda/mask/scan_plan.h"

namespace sdpa_ext::cuda {

// Checks that presumption against the norms of the queries and keys, if some band relied on it,
// and where it fails turns every hidden cell into a mixed one.
void enforce_score_bound(const Problem&, const ScanPlan&, uint8_t* cells,
                         const uint8_t* hides_faint, Context&);

}  // namespace sdpa_ext::cuda
