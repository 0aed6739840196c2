#include "launch/split_sums.h"

#include <bit>

#include "device/splits/sum.cuh"
#include "launch/element.cuh"
#include "launch/runtime.h"
#include "launch/scratch.h"
#include "plan/tile_count.h"

namespace sdpa_ext::cuda {
namespace {

// The sums differ only in their columns, and share one allocation.
void allocate_parts(std::initializer_list<SplitSum*> sums, const Problem& problem, Parts parts,
                    Context& context) {
  const SplitSum& first = **sums.begin();
  const int heads = first.heads * first.count;
  const int64_t rows = int64_t{first.batch} * heads * first.rows;
  int64_t floats = 0;
  for (const SplitSum* sum : sums) floats += rows * sum->columns;
  // No block writes the rows that no sequence covers.
  float* data = parts == Parts::AddedTo || problem.is_ragged() ? allocate_zeros(floats, context)
                                                               : context.allocate<float>(floats);
  for (SplitSum* sum : sums) {
    sum->parts = dense_rows(problem, data, heads, sum->rows, sum->columns);
    data += rows * sum->columns;
  }
}

}  // namespace

SplitSum split_by_queries(const Problem& problem, const Gradients& gradients, int count,
                          Context& context) {
  SplitSum sum{{},
               gradients.query,
               count,
               problem.stored_batch(),
               problem.heads,
               problem.stored_queries(),
               problem.head_dim};
  allocate_parts({&sum}, problem, Parts::Stored, context);
  return sum;
}

KeySums split_by_keys(const Problem& problem, const Gradients& gradients, int count, Parts parts,
                      Context& context) {
  const auto sum_of = [&](const RowTensor& total, int columns) -> SplitSum {
    return {{},     total, count, problem.stored_batch(), problem.kv_heads, problem.stored_keys(),
            columns};
  };
  KeySums sums{sum_of(gradients.key, problem.head_dim), sum_of(gradients.value, problem.value_dim)};
  allocate_parts({&sums.key, &sums.value}, problem, parts, context);
  return sums;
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
