// What the backward needs to know about each query of a tile, in the order its lanes read it.
#pragma once

#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::flash {

// Queries are a transposed fragment's columns. They are stored so that a lane finds those of four
// of its slots side by side.
SDPA_HOST_DEVICE constexpr int term_position(int query) {
  return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
}

template <int kQueries, bool kInGlobalMemory = false>
struct alignas(16) ColumnTerms {
  float4 groups[kQueries / 4];

  SDPA_DEVICE float operator[](int slot) const {
    const float4* own = groups + slot / 4 * 4 + tile::lane() % 4;
    // Another block wrote it, so this multiprocessor's cache will not do.
    if constexpr (kInGlobalMemory) return __ldcg(&own->x + slot % 4);
    const float4 group = *own;
    return slot % 4 == 0 ? group.x : slot % 4 == 1 ? group.y : slot % 4 == 2 ? group.z : group.w;
  }
};

// While the tensor cores read shared memory, a load from it takes hundreds of cycles. So the first
// terms are fetched well before they are needed, and the rest while those are used.
template <int kQueries>
class FetchedTerms {
 public:
  SDPA_DEVICE explicit FetchedTerms(const ColumnTerms<kQueries>& terms) : terms_(terms) {
#pragma unroll
    for (int slot = 0; slot < kFetched; ++slot) fetched_[slot] = terms[slot];
  }
  SDPA_DEVICE float operator[](int slot) const {
    return slot < kFetched ? fetched_[slot] : terms_[slot];
  }

 private:
  static constexpr int kFetched = 8;
  const ColumnTerms<kQueries>& terms_;
  float fetched_[kFetched];
};

// Loaded with every tile of queries.
template <int kQueries>
struct alignas(16) RowTerms {
  int any_shift[4];              // The first says whether any shift is not 0.
  ColumnTerms<kQueries> offset;  // Of the WeightRecipe; +inf past the last query.
  ColumnTerms<kQueries> delta;   // rowsum(dO * O) - dLSE
};

template <int kQueries>
struct StoredTerms {
  RowTerms<kQueries> loaded;
  ColumnTerms<kQueries, true> shift;  // Of the WeightRecipe. Seldom needed.
};

// The size of a StoredTerms, for a tile size known at run time.
SDPA_HOST_DEVICE constexpr int floats_in_row_terms(int queries) { return 4 + 3 * queries; }

}  // namespace sdpa_ext::flash
