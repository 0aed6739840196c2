// A forward with too few queries to fill the chip splits the keys among blocks. Each leaves its
// result in floats, and a second kernel merges them.
#pragma once

#include "cuda/kernels.h"

namespace sdpa_ext::cuda {

// Both arrays are (batch, heads, queries, splits), and null when there is one split. The results
// take no account of sinks.
struct SplitResults {
  int count = 1;
  float* means = nullptr;  // Each is a row of the value dim.
  RowStatistics* statistics = nullptr;

  // `query` counts from its sequence's start.
  SDPA_HOST_DEVICE int64_t index(const Problem& problem, int batch, int head, int query,
                                 int split) const {
    return ((int64_t{batch} * problem.heads + head) * problem.query_length + query) * count + split;
  }
};

SplitResults allocate_split_results(const Problem&, int count, Context&);

// Writes the outputs, if there are several splits. The order of the sums depends on their count
// alone, so results repeat bit for bit. The kernel before may let this one start early.
void merge_splits(const Problem&, const Outputs&, const SplitResults&, const Context&);

}  // namespace sdpa_ext::cuda
