// What the backward needs to know about each query of a tile, in the order its lanes read it.
#pragma once

#include "cuda/tile/softmax.cuh"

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
  uint64_t shifted[2];           // A byte for each 16 queries. All are 0 if all shifts are.
  ColumnTerms<kQueries> offset;  // Of the WeightRecipe; +inf past the last query.
  ColumnTerms<kQueries> delta;   // rowsum(dO * O) - dLSE

  SDPA_DEVICE bool any_shift() const {
    static_assert(kQueries <= 128);
    return (shifted[0] & ~uint64_t{0} >> (64 - kQueries / 16 * 8)) != 0;
  }
};

template <int kQueries>
struct StoredTerms {
  RowTerms<kQueries> loaded;
  ColumnTerms<kQueries, true> shift;  // Of the WeightRecipe. Seldom needed.
};

// The size of a StoredTerms, for a tile size known at run time.
SDPA_HOST_DEVICE constexpr int floats_in_row_terms(int queries) { return 4 + 3 * queries; }

// The terms of one query. One that does not exist keeps these defaults.
struct QueryTerms {
  tile::WeightRecipe recipe{0.f, tile::kInfinity};
  float delta = 0.f;

  // `overlap` is rowsum(dO * O).
  template <class Element>
  SDPA_DEVICE static QueryTerms of(RowStatistics statistics, float overlap, float grad_lse) {
    const tile::WeightRecipe recipe = tile::weight_recipe<Element>(statistics);
    // A row that sees nothing adds nothing, whatever gradient its LSE of -inf was given.
    return {recipe, recipe.offset == tile::kInfinity ? 0.f : overlap - grad_lse};
  }

  // Into a StoredTerms of `queries`.
  SDPA_DEVICE void store(float* terms, int queries, int query) const {
    float* target = terms + 4 + term_position(query);
    target[0] = recipe.offset;
    target[queries] = delta;
    target[2 * queries] = recipe.shift;
  }
};

// Of eight 16-bit values each.
template <class Element>
SDPA_DEVICE float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = ptx::unpack<Element>(left[i]), y = ptx::unpack<Element>(right[i]);
    sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
  }
  return sum;
}

}  // namespace sdpa_ext::flash
