// A float for each column of a fragment, stored in the order in which lanes read them.
#pragma once

#include "device/tile/fragment.cuh"

namespace sdpa_ext::flash {

// A lane finds the values of four of its slots side by side.
SDPA_HOST_DEVICE constexpr int column_position(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

template <int kColumns, bool kInGlobalMemory = false>
struct alignas(16) ColumnValues {
  float4 groups[kColumns / 4];

  SDPA_DEVICE float operator[](int slot) const {
    const float4* own = groups + slot / 4 * 4 + tile::lane() % 4;
    // Another block wrote it, so this multiprocessor's cache will not do.
    if constexpr (kInGlobalMemory) return __ldcg(&own->x + slot % 4);
    const float4 group = *own;
    return slot % 4 == 0 ? group.x : slot % 4 == 1 ? group.y : slot % 4 == 2 ? group.z : group.w;
  }
};

// While the tensor cores read shared memory, a load from it takes hundreds of cycles. So the first
// values are fetched well before they are needed, and the rest while those are used.
template <int kColumns, int kMostFetched = 8>
class PrefetchedValues {
 public:
  PrefetchedValues() = default;
  SDPA_DEVICE explicit PrefetchedValues(const ColumnValues<kColumns>& values) : values_(&values) {
#pragma unroll
    for (int slot = 0; slot < kFetched; ++slot) fetched_[slot] = values[slot];
  }
  SDPA_DEVICE float operator[](int slot) const {
    return slot < kFetched ? fetched_[slot] : (*values_)[slot];
  }

 private:
  static constexpr int kFetched = lesser(kMostFetched, kColumns / 4);
  const ColumnValues<kColumns>* values_;
  float fetched_[kFetched];
};

}  // namespace sdpa_ext::flash
