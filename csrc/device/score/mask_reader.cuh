// Reads a mask tensor straight from global memory. No load sits behind a branch, so all of a tile's
// are in flight together: a position past the end reads the last one instead.
#pragma once

#include "device/ptx/hints.cuh"
#include "device/ptx/matrix.cuh"
#include "device/score/interface.cuh"

namespace sdpa_ext::score {

// Calls visit<Entry>() with the type of the mask's entries, for queries of type Element.
template <class Element, class Visitor>
SDPA_DEVICE void with_entry_type(const ScoreTensor& mask, Visitor visit) {
  if (mask.dtype == DType::Bool) {
    visit.template operator()<uint8_t>();
  } else if (sizeof(Element) == 4 || mask.dtype == DType::Float32) {
    visit.template operator()<float>();
  } else {
    visit.template operator()<Element>();
  }
}

// product * scale + entry. A hidden product may have overflowed, and must not become inf - inf.
template <class Entry>
SDPA_DEVICE float add_entry(float product, float scale, Entry entry) {
  if constexpr (kSameType<Entry, uint8_t>) {
    return entry ? __fmul_rn(product, scale) : -tile::kInfinity;
  } else {
    return fmaf(ptx::min_keeping_nan(product, 0x1.FFFFFEp127f), scale, static_cast<float>(entry));
  }
}

// The entries of one type under a site's scores. Distances are in bytes, which spares each load a
// 64-bit shift.
template <class Entry, class Site>
class MaskEntries {
  static constexpr int64_t kBytes = sizeof(Entry);
  static constexpr bool kTransposed = Site::kTransposed;

 public:
  SDPA_DEVICE explicit MaskEntries(const Site& site)
      : site_(site),
        mask_(site.problem.mask),
        corner_(ptx::kept(static_cast<const char*>(mask_.data) +
                          mask_.offset(site.batch, site.head(0), 0, 0) * kBytes)) {}

  // For any strides and alignment.
  template <class Scores>
  SDPA_DEVICE void add_singly(Scores& scores, float scale) const {
    const char* rows[Scores::kRows];
#pragma unroll
    for (int row = 0; row < Scores::kRows; ++row) {
      rows[row] =
          ptx::kept(corner_ + to_head(row) +
                    (kTransposed ? to_key(site_.key(row, 0)) : to_query(site_.query(row, 0))));
    }
#pragma unroll
    for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int64_t along =
          kTransposed ? to_query(site_.query(0, slot)) : to_key(site_.key(0, slot));
#pragma unroll
      for (int row = 0; row < Scores::kRows; ++row) {
        float& x = scores(row, slot);
        const Entry entry = load_read_only<Entry>(rows[row] + along);
        if constexpr (kSameType<Entry, uint8_t> && !kTransposed) {
          // Scaled only where it is seen, a score needs a second register, and ptxas then copies
          // every tile's scores, masked or not. The transposed passes would spill more this way.
          x = ptx::pinned(__fmul_rn(x, scale));
          if (!entry) x = -tile::kInfinity;
        } else {
          x = add_entry(x, scale, entry);
        }
      }
    }
  }

  // Whether the keys are dense, all exist, and can be read two at a time.
  template <class Scores>
  SDPA_DEVICE bool has_pairs() const {
    const int first = kTransposed ? site_.first_row : site_.first_column;
    const int count = kTransposed ? 8 * Scores::kRows : 4 * Scores::kSlots;
    const int64_t starts = reinterpret_cast<uintptr_t>(corner_) | mask_.query_stride * kBytes;
    return mask_.key_stride == 1 && first + count <= site_.sequence.key_length &&
           starts % (2 * kBytes) == 0;
  }

  // The distances along a row are then constants.
  template <class Scores>
  SDPA_DEVICE void add_in_pairs(Scores& scores, float scale) const {
#pragma unroll
    for (int row = 0; row < Scores::kRows; ++row) {
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; slot += 2) {
        const float2 pair =
            kTransposed ? load_pair(site_.first_column + 4 * slot, site_.first_row, 8 * row)
                        : load_pair(site_.first_row + 8 * row, site_.first_column, 4 * slot);
        scores(row, slot) = add_entry(scores(row, slot), scale, pair.x);
        scores(row, slot + 1) = add_entry(scores(row, slot + 1), scale, pair.y);
      }
    }
  }

 private:
  SDPA_DEVICE int64_t to_head(int row) const {
    return (site_.head(row) - site_.head(0)) * (mask_.head_stride * kBytes);
  }
  SDPA_DEVICE int64_t to_query(int query) const {
    const uint32_t existing = lesser(query, site_.sequence.query_length - 1);
    return existing * (mask_.query_stride * kBytes);
  }
  SDPA_DEVICE int64_t to_key(int key) const {
    const uint32_t existing = lesser(key, site_.sequence.key_length - 1);
    return existing * (mask_.key_stride * kBytes);
  }

  // A lane's two entries of the eight queries by eight keys from `query` and `first_key + step`.
  // Transposed 16-bit entries are read untransposed, and turned in registers.
  SDPA_DEVICE float2 load_pair(int query, int first_key, int step) const {
    const auto address = [&](int down, int along) {
      return ptx::kept(corner_ + (first_key + along) * kBytes + to_query(query + down)) +
             step * kBytes;
    };
    const int lane_row = tile::first_row_of_lane();
    const int lane_column = tile::first_column_of_lane();
    if constexpr (kBytes == 2) {
      const auto word = load_read_only<uint32_t>(address(lane_row, lane_column));
      return ptx::unpack<Entry>(kTransposed ? ptx::transpose_matrix(word) : word);
    } else if constexpr (kTransposed) {
      return {load_read_only<float>(address(lane_column, lane_row)),
              load_read_only<float>(address(lane_column + 1, lane_row))};
    } else {
      return load_read_only<float2>(address(lane_row, lane_column));
    }
  }

  const Site& site_;
  const ScoreTensor& mask_;
  const char* corner_;
};

// kInPairs adds a faster way for a mask in the query's dtype, which needs a site of OneHead.
template <bool kInPairs>
struct GlobalMaskReader {
  // scores = scores * scale + mask
  template <class Scores, class Site>
  SDPA_DEVICE void add_to(Scores& scores, float scale, const Site& site) const {
    with_entry_type<typename Site::Element>(site.problem.mask, [&]<class Entry>() {
      const MaskEntries<Entry, Site> entries(site);
      if constexpr (kInPairs && kSameType<Entry, typename Site::Element>) {
        if (entries.template has_pairs<Scores>()) return entries.add_in_pairs(scores, scale);
      }
      entries.add_singly(scores, scale);
    });
  }

  // It adds a bool mask like any other.
  template <int kColumns, class Site, class Slots>
  SDPA_DEVICE void clear_hidden(const Site&, Slots&) const {}
};

}  // namespace sdpa_ext::score
