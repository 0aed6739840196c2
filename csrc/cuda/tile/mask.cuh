// Applies a mask to a warp's scores straight from global memory. No load sits behind a branch, so
// all of a tile's are in flight together: a position past the end reads the last one instead.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::tile {

// One head's mask, up to the sequence's end.
struct MaskPlane {
  const ScoreTensor& tensor;
  int64_t start;
  int last_query;
  int last_key;

  SDPA_DEVICE MaskPlane(const ScoreTensor& mask, const Sequence& sequence, int batch, int head)
      : tensor(mask),
        start(mask.offset(batch, head, 0, 0)),
        last_query(sequence.query_length - 1),
        last_key(sequence.key_length - 1) {}

  template <class Entry>
  SDPA_DEVICE const Entry* corner() const {
    return static_cast<const Entry*>(tensor.data) + start;
  }
  SDPA_DEVICE int64_t to_query(int query) const {
    return static_cast<uint32_t>(lesser(query, last_query)) * tensor.query_stride;
  }
  SDPA_DEVICE int64_t to_key(int key) const {
    return static_cast<uint32_t>(lesser(key, last_key)) * tensor.key_stride;
  }

  // Whether the keys before `end` can be read two at a time.
  template <class Entry>
  SDPA_DEVICE bool has_pairs(int end) const {
    return tensor.key_stride == 1 && tensor.query_stride % 2 == 0 && end <= last_key + 1 &&
           reinterpret_cast<uintptr_t>(corner<Entry>()) % (2 * sizeof(Entry)) == 0;
  }
};

// For any strides and alignment.
template <class Entry, int kStrips, int kColumns, bool kTransposed>
SDPA_DEVICE void add_mask_singly(Fragment<kColumns>* strips, Placement<kTransposed> place,
                                 const MaskPlane& mask) {
  const Entry* rows[2 * kStrips];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int row = place.row(i);
    rows[i] = mask.corner<Entry>() + (kTransposed ? mask.to_key(row) : mask.to_query(row));
  }
#pragma unroll
  for (int slot = 0; slot < kColumns / 4; ++slot) {
    const int column = place.column(slot);
    const int64_t along = kTransposed ? mask.to_query(column) : mask.to_key(column);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const Entry entry = __ldg(rows[i] + along);
      float& x = strips[i / 2](i % 2, slot);
      if constexpr (std::is_same_v<Entry, uint8_t>) {
        x = entry ? x : -kInfinity;
      } else {
        x += static_cast<float>(entry);
      }
    }
  }
}

// A transposed fragment is read untransposed, eight by eight, and turned in registers.
template <class Entry, int kStrips, int kColumns, bool kTransposed>
SDPA_DEVICE void add_mask_in_pairs(Fragment<kColumns>* strips, Placement<kTransposed> place,
                                   const MaskPlane& mask) {
  const int first_query = kTransposed ? place.first_column : place.first_row;
  const int first_key = kTransposed ? place.first_row : place.first_column;
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const int query = first_query + first_row_of_lane() + 8 * (kTransposed ? j : i);
      const Entry* row = mask.corner<Entry>() + (first_key + first_column_of_lane());
      const Entry* entries = row + mask.to_query(query) + 8 * (kTransposed ? i : j);
      float2 pair;
      if constexpr (sizeof(Entry) == 2) {
        const uint32_t word = __ldg(reinterpret_cast<const uint32_t*>(entries));
        pair = ptx::unpack<Entry>(kTransposed ? ptx::transpose_matrix(word) : word);
      } else {
        static_assert(!kTransposed);
        pair = __ldg(reinterpret_cast<const float2*>(entries));
      }
      strips[i / 2](i % 2, 2 * j) += pair.x;
      strips[i / 2](i % 2, 2 * j + 1) += pair.y;
    }
  }
}

// `strips` are kStrips fragments, one below the other, and `place` is the first one's.
template <class Element, int kStrips, int kColumns, bool kTransposed>
SDPA_DEVICE void add_mask(Fragment<kColumns>* strips, Placement<kTransposed> place,
                          const MaskPlane& mask) {
  if (mask.tensor.dtype == DType::Bool)
    return add_mask_singly<uint8_t, kStrips>(strips, place, mask);
  if constexpr (sizeof(Element) == 2) {
    if (mask.tensor.dtype == DType::Float32) {
      return add_mask_singly<float, kStrips>(strips, place, mask);
    }
  }
  if constexpr (sizeof(Element) == 2 || !kTransposed) {
    const int end = kTransposed ? place.first_row + 16 * kStrips : place.first_column + kColumns;
    if (mask.has_pairs<Element>(end))
      return add_mask_in_pairs<Element, kStrips>(strips, place, mask);
  }
  add_mask_singly<Element, kStrips>(strips, place, mask);
}

}  // namespace sdpa_ext::tile
