// What the backward needs to know about each query of a tile, in the order its lanes read it.
#pragma once

#include "device/sm90/backward/arguments.h"
#include "device/sm90/pipeline/column_values.cuh"
#include "device/tile/softmax.cuh"

namespace sdpa_ext::flash {

// Loaded with every tile of queries.
template <int kQueries>
struct alignas(16) TileLseAndDelta {
  uint64_t shifted[2];            // A byte for each 16 queries. All are 0 if all shifts are.
  ColumnValues<kQueries> offset;  // Of the Log2Lse; +inf past the last query.
  ColumnValues<kQueries> delta;   // rowsum(dO * O) - dLSE

  SDPA_DEVICE bool any_shift() const {
    static_assert(kQueries <= 128);
    return (shifted[0] & ~uint64_t{0} >> (64 - kQueries / 16 * 8)) != 0;
  }
};

template <int kQueries>
struct StoredLseAndDelta : TileLseAndDelta<kQueries> {
  ColumnValues<kQueries, true> shift;  // Of the Log2Lse. Seldom needed.
};

// In float32 this is stored, and loaded whole.
template <int kQueries>
struct LseDeltaAndFactors : StoredLseAndDelta<kQueries> {
  ColumnValues<kQueries> query_factors, grad_out_factors;  // Of their split rows.

  SDPA_DEVICE static void store_factors(float* stored, int query, float of_query,
                                        float of_grad_out) {
    float* target = stored + sizeof(StoredLseAndDelta<kQueries>) / 4 + column_position(query);
    target[0] = of_query;
    target[kQueries] = of_grad_out;
  }
};

// The LSE and delta of one query. One that does not exist keeps these defaults.
struct LseAndDelta {
  tile::Log2Lse lse{0.f, tile::kInfinity};
  float delta = 0.f;

  // `overlap` is rowsum(dO * O).
  template <class Element>
  SDPA_DEVICE static LseAndDelta of(RowStatistics statistics, float overlap, float grad_lse) {
    const tile::Log2Lse lse = tile::to_log2_lse<Element>(statistics);
    // A row that sees nothing adds nothing, whatever gradient its LSE of -inf was given.
    return {lse, lse.offset == tile::kInfinity ? 0.f : overlap - grad_lse};
  }

  // Into a StoredLseAndDelta of `queries`.
  SDPA_DEVICE void store(float* lse_delta, int queries, int query) const {
    float* target = lse_delta + 4 + column_position(query);
    target[0] = lse.offset;
    target[queries] = delta;
    target[2 * queries] = lse.shift;
  }
  SDPA_DEVICE static LseAndDelta load(const float* lse_delta, int queries, uint32_t query) {
    const float* source = lse_delta + 4 + column_position(query);
    return {{__ldcg(source + 2 * queries), __ldcg(source)}, __ldcg(source + queries)};
  }
};

// Of 16 bytes each.
template <class Element>
SDPA_DEVICE float dot(uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(Element) == 4) {
      sum = fmaf(__uint_as_float(left[i]), __uint_as_float(right[i]), sum);
    } else {
      const float2 x = ptx::unpack<Element>(left[i]), y = ptx::unpack<Element>(right[i]);
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    }
  }
  return sum;
}

}  // namespace sdpa_ext::flash
