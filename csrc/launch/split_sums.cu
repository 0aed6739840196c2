#include "launch/split_sums.h"

#include <bit>

#include "device/splits/sum.cuh"
#include "launch/element.cuh"
#include "launch/runtime.h"
#include "launch/scratch.h"
#include "plan/tile_count.h"

namespace sdpa_ext::cuda {
namespace {

SplitSum with_parts(SplitSum sum, const Problem& problem, Parts parts, Context& context) {
  const int heads = sum.heads * sum.count;
  sum.parts = allocate_rows(problem, heads, sum.rows, sum.columns, context);
  // No block writes the rows that no sequence covers.
  if (parts == Parts::AddedTo || problem.is_ragged()) {
    clear_scratch(sum.parts.data, sizeof(float) * sum.batch * heads * sum.parts.head_stride,
                  context);
  }
  return sum;
}

}  // namespace

SplitSum split_by_queries(const Problem& problem, const RowTensor& total, int columns, int count,
                          Context& context) {
  return with_parts(
      {{}, total, count, problem.stored_batch(), problem.heads, problem.stored_queries(), columns},
      problem, Parts::Stored, context);
}

SplitSum split_by_keys(const Problem& problem, const RowTensor& total, int columns, int count,
                       Parts parts, Context& context) {
  return with_parts(
      {{}, total, count, problem.stored_batch(), problem.kv_heads, problem.stored_keys(), columns},
      problem, parts, context);
}

void sum_splits(std::initializer_list<SplitSum> wanted, DType dtype, const Context& context) {
  SplitSums sums{};
  unsigned count = 0;
  int rows = 0;
  for (const SplitSum& sum : wanted) {
    if (sum.parts.data == nullptr) continue;
    sums.each[count++] = sum;
    sums.threads_per_row = greater<int>(sums.threads_per_row, std::bit_ceil(sum.columns / 4u));
    rows = greater(rows, checked_tile_count(int64_t{sum.batch} * sum.heads * sum.rows));
  }
  if (count == 0) return;
  const dim3 blocks(ceil_div(rows, kSumThreads / sums.threads_per_row), count);
  with_any_element(dtype, [&]<class Element>() {
    launch<sum_splits_kernel<Element>>({blocks, kSumThreads, LaunchOrder::Early}, context, sums);
  });
}

}  // namespace sdpa_ext::cuda
