// What the backward needs to know about each query of a tile, in the order its lanes read it.
#pragma once

#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::flash {

// Queries are a transposed fragment's columns. They are stored so that a lane finds those of four
// of its slots side by side.
SDPA_HOST_DEVICE constexpr int term_position(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
}

template <int kQueries>
struct alignas(16) ColumnTerms {
  float4 groups[kQueries / 4];

  SDPA_DEVICE float operator[](int slot) const {
    const float4 group = groups[slot / 4 * 4 + tile::lane() % 4];
    return slot % 4 == 0 ? group.x : slot % 4 == 1 ? group.y : slot % 4 == 2 ? group.z : group.w;
  }
};

template <int kQueries>
struct alignas(16) RowTerms {
  ColumnTerms<kQueries> offset;  // Of the WeightRecipe; +inf past the last query.
  ColumnTerms<kQueries> delta;   // rowsum(dO * O) - dLSE
  ColumnTerms<kQueries> shift;   // Of the WeightRecipe.
  int any_shift[4];              // The first says whether any shift is not 0.
};

// The size of a RowTerms, for a tile size known at run time.
SDPA_HOST_DEVICE constexpr int floats_in_row_terms(int queries) { return 3 * queries + 4; }

}  // namespace sdpa_ext::flash
