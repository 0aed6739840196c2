// Applies a mask to a warp's scores straight from global memory. No load sits behind a branch, so
// all of a tile's are in flight together: a position past the end reads the last one instead.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/hints.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::tile {

// One head's mask, up to the sequence's end. Distances are in bytes, which spares each load a
// 64-bit shift.
template <class Entry>
struct MaskPlane {
  static constexpr int64_t kBytes = sizeof(Entry);

  const char* corner;
  int64_t query_pitch;
  int64_t key_pitch;
  int last_query;
  int last_key;

  SDPA_DEVICE MaskPlane(const ScoreTensor& mask, const Sequence& sequence, int batch, int head)
      : corner(ptx::kept(static_cast<const char*>(mask.data) +
                         mask.offset(batch, head, 0, 0) * kBytes)),
        query_pitch(mask.query_stride * kBytes),
        key_pitch(mask.key_stride * kBytes),
        last_query(sequence.query_length - 1),
        last_key(sequence.key_length - 1) {}

  SDPA_DEVICE int64_t to_query(int query) const {
    return static_cast<uint32_t>(lesser(query, last_query)) * query_pitch;
  }
  SDPA_DEVICE int64_t to_key(int key) const {
    return static_cast<uint32_t>(lesser(key, last_key)) * key_pitch;
  }

  // Whether the keys before `end` can be read two at a time.
  SDPA_DEVICE bool has_pairs(int end) const {
    return key_pitch == kBytes && end <= last_key + 1 &&
           (reinterpret_cast<uintptr_t>(corner) | query_pitch) % (2 * kBytes) == 0;
  }
};

template <class Value>
SDPA_DEVICE Value load_at(const char* address) {
  return __ldg(reinterpret_cast<const Value*>(address));
}

// For any strides and alignment.
template <int kStrips, int kColumns, bool kTransposed, class Entry>
SDPA_DEVICE void add_mask_singly(Fragment<kColumns> (&strips)[kStrips],
                                 Placement<kTransposed> place, const MaskPlane<Entry>& mask) {
  const char* rows[2 * kStrips];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int row = place.row(i);
    rows[i] = ptx::kept(mask.corner + (kTransposed ? mask.to_key(row) : mask.to_query(row)));
  }
#pragma unroll
  for (int slot = 0; slot < kColumns / 4; ++slot) {
    const int column = place.column(slot);
    const int64_t along = kTransposed ? mask.to_query(column) : mask.to_key(column);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const Entry entry = load_at<Entry>(rows[i] + along);
      float& x = strips[i / 2](i % 2, slot);
      if constexpr (std::is_same_v<Entry, uint8_t>) {
        x = entry ? x : -kInfinity;
      } else {
        x += static_cast<float>(entry);
      }
    }
  }
}

// A lane's two entries of the eight queries by eight keys from `query` and `first_key + step`.
// Transposed 16-bit entries are read untransposed, and turned in registers.
template <bool kTransposed, class Entry>
SDPA_DEVICE float2 load_mask_pair(const MaskPlane<Entry>& mask, int query, int first_key,
                                  int step) {
  const auto address = [&](int down, int along) {
    const char* row = mask.corner + (first_key + along) * mask.kBytes + mask.to_query(query + down);
    return ptx::kept(row) + step * mask.kBytes;
  };
  if constexpr (sizeof(Entry) == 2) {
    const auto word = load_at<uint32_t>(address(first_row_of_lane(), first_column_of_lane()));
    return ptx::unpack<Entry>(kTransposed ? ptx::transpose_matrix(word) : word);
  } else if constexpr (kTransposed) {
    return {load_at<float>(address(first_column_of_lane(), first_row_of_lane())),
            load_at<float>(address(first_column_of_lane() + 1, first_row_of_lane()))};
  } else {
    return load_at<float2>(address(first_row_of_lane(), first_column_of_lane()));
  }
}

// For dense keys that all exist, whose distances along a row are then constants.
template <int kStrips, int kColumns, bool kTransposed, class Entry>
SDPA_DEVICE void add_mask_in_pairs(Fragment<kColumns> (&strips)[kStrips],
                                   Placement<kTransposed> place, const MaskPlane<Entry>& mask) {
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
#pragma unroll
    for (int j = 0; j < kColumns / 8; ++j) {
      const float2 pair =
          kTransposed
              ? load_mask_pair<true>(mask, place.first_column + 8 * j, place.first_row, 8 * i)
              : load_mask_pair<false>(mask, place.first_row + 8 * i, place.first_column, 8 * j);
      strips[i / 2](i % 2, 2 * j) += pair.x;
      strips[i / 2](i % 2, 2 * j + 1) += pair.y;
    }
  }
}

// `strips` lie one below the other, and `place` is the first one's.
template <class Element, int kStrips, int kColumns, bool kTransposed>
SDPA_DEVICE void add_mask(Fragment<kColumns> (&strips)[kStrips], Placement<kTransposed> place,
                          const ScoreTensor& mask, const Sequence& sequence, int batch, int head) {
  const MaskPlane<Element> plane(mask, sequence, batch, head);
  const int end = kTransposed ? place.first_row + 16 * kStrips : place.first_column + kColumns;
  if (mask.dtype == DType::Bool) {
    add_mask_singly(strips, place, MaskPlane<uint8_t>(mask, sequence, batch, head));
  } else if (sizeof(Element) == 2 && mask.dtype == DType::Float32) {
    add_mask_singly(strips, place, MaskPlane<float>(mask, sequence, batch, head));
  } else if (plane.has_pairs(end)) {
    add_mask_in_pairs(strips, place, plane);
  } else {
    add_mask_singly(strips, place, plane);
  }
}

}  // namespace sdpa_ext::tile
