#include "launch/merge.h"

#include "device/splits/merge.cuh"
#include "launch/element.cuh"
#include "launch/runtime.h"

namespace sdpa_ext::cuda {
namespace {

int64_t rows_of(const Problem& problem) {
  return int64_t{problem.batch} * problem.heads * problem.query_length;
}

}  // namespace

SplitResults allocate_split_results(const Problem& problem, int count, Context& context) {
  if (count == 1) return {};
  // One allocation, which costs the host less than two.
  const int64_t results = rows_of(problem) * count;
  float* means = context.allocate<float>(results * (problem.value_dim + 2));
  return {count, means, reinterpret_cast<RowStatistics*>(means + results * problem.value_dim)};
}

void merge_splits(const Problem& problem, const Outputs& outputs, const SplitResults& splits,
                  const Context& context) {
  if (splits.count == 1) return;
  const int team_size = merge_team_size(splits.count);
  const int64_t threads = rows_of(problem) * (problem.value_dim / Partial::kColumns) * team_size;
  const LaunchShape shape{dim3(ceil_div<int64_t>(threads, kMergeThreads)), kMergeThreads,
                          LaunchOrder::Early};
  with_any_element(problem.dtype, [&]<class Element>() {
    launch<merge_splits_kernel<Element>>(shape, context, problem, outputs, splits, team_size);
  });
}

}  // namespace sdpa_ext::cuda
