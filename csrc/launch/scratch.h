// A call's scratch memory.
#pragma once

#include "launch/kernels.h"

namespace sdpa_ext::cuda {

// Writes zeros to whole words at the start of an allocation. Unlike a memset, this runs beside the
// call's other short kernels.
void clear_scratch(void* data, size_t bytes, const Context&);

template <class T = float>
T* allocate_zeros(int64_t count, Context& context) {
  T* data = context.allocate<T>(count);
  clear_scratch(data, count * sizeof(T), context);
  return data;
}

// A dense (batch, heads, rows, columns) tensor of floats.
inline RowTensor dense_rows(const Problem& problem, float* data, int heads, int rows, int columns) {
  const int64_t of_head = int64_t{rows} * columns;
  return {data, problem.is_ragged() ? 0 : heads * of_head, of_head, columns};
}

inline RowTensor allocate_rows(const Problem& problem, int heads, int rows, int columns,
                               Context& context) {
  const int64_t floats = int64_t{problem.stored_batch()} * heads * rows * columns;
  return dense_rows(problem, context.allocate<float>(floats), heads, rows, columns);
}

}  // namespace sdpa_ext::cuda
