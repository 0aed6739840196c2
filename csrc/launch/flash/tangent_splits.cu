#include "launch/flash/tangent_splits.h"

#include "device/sm90/tangent/sum_splits.cuh"
#include "launch/element.cuh"
#include "launch/runtime.h"
#include "plan/tile_count.h"

namespace sdpa_ext::flash {

SplitSum plan_split_sum(const Problem& problem, const RowTensor& total, int columns, int splits,
                        cuda::Context& context) {
  const int64_t of_head = int64_t{problem.stored_keys()} * columns;
  const int64_t of_batch = of_head * problem.kv_heads * splits;
  float* data = context.allocate<float>(of_batch * problem.stored_batch());
  // No split writes the rows that no sequence covers.
  if (problem.is_ragged()) cuda::fill_with_zeros(data, of_batch * sizeof(float), context);
  return {.parts = {data, problem.is_ragged() ? 0 : of_batch, of_head, columns},
          .total = total,
          .splits = splits,
          .batch = problem.stored_batch(),
          .heads = problem.kv_heads,
          .keys = problem.stored_keys(),
          .columns = columns};
}

void sum_splits(const SplitSum& sum, DType dtype, const cuda::Context& context) {
  const int64_t threads = int64_t{sum.batch} * sum.heads * sum.keys * (sum.columns / 4);
  const dim3 blocks(checked_tile_count(ceil_div<int64_t>(threads, kSumThreads)));
  cuda::with_element(dtype, [&]<class Element>() {
    cuda::launch<sum_splits_kernel<Element>>({blocks, kSumThreads}, context, sum);
  });
}

}  // namespace sdpa_ext::flash
