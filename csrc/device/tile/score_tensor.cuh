// Where a fragment's scores lie in a tensor that is shaped like the scores.
#pragma once

#include "device/problem/sequence.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::tile {

// Calls visit(value, offset) on the scores that exist, with their offsets in `tensor`.
template <int kColumns, bool kTransposed, class Visitor>
SDPA_DEVICE void for_each_in(const ScoreTensor& tensor, Fragment<kColumns>& scores,
                             Placement<kTransposed> place, const Sequence& sequence, int batch,
                             int head, Visitor visit) {
  const int64_t corner = tensor.offset(batch, head, place.query(0, 0), place.key(0, 0));
  const int64_t row_stride = kTransposed ? tensor.key_stride : tensor.query_stride;
  const int64_t column_stride = kTransposed ? tensor.query_stride : tensor.key_stride;
  const int rows = (kTransposed ? sequence.key_length : sequence.query_length) - place.row(0);
  const int columns = (kTransposed ? sequence.query_length : sequence.key_length) - place.column(0);
  scores.for_each([&](float& x, int half, int slot) {
    if (8 * half < rows && column_of_slot(slot) < columns) {
      visit(x, corner + 8 * half * row_stride + column_of_slot(slot) * column_stride);
    }
  });
}

}  // namespace sdpa_ext::tile
