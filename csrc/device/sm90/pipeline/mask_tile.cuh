// A tile of the mask in shared memory: how the producer fills it, and consumers add it to scores.
#pragma once

#include "device/mask/bits.cuh"
#include "device/ptx/async_copy.cuh"
#include "device/score/mask_reader.cuh"
#include "device/sm90/pipeline/mask_source.h"
#include "device/sm90/pipeline/ring.cuh"
#include "device/sm90/pipeline/shared_tile.cuh"

namespace sdpa_ext::flash {

// Which part of the mask a tile holds. Both ranges run on to the sequence's end.
struct MaskPart {
  RowRange queries;
  Interval keys;
};

// Filled by TMA, and so only from aligned rows of its own dtype.
template <class Entry, int kQueries, int kKeys>
class AlignedMaskTile {
 public:
  SDPA_DEVICE static Arrivals writers(const MaskSource&) { return Arrivals::thread(); }

  template <int kStages>
  SDPA_DEVICE void load(Ring<kStages>& ring, uint32_t item, const MaskSource& source,
                        const ScoreTensor&, const MaskPart& part) {
    const bool one_row = source.row_bits == 0;
    RowRange rows = part.queries;
    if (one_row) rows.count = kQueries;
    ring.fill(item, sizeof(tile_) / (one_row ? kQueries : 1), [&](int, ptx::Barrier& full) {
      tile_.load_keys(source.map, rows, part.keys.begin, full);
    });
  }

  // scores = scores * scale + mask, for a warp whose rows start at `first_row` of the tile. When
  // transposed, the warp's rows are keys, and so the tile's columns.
  template <bool kTransposed, int kColumns>
  SDPA_DEVICE void add_to(tile::Fragment<kColumns>& scores, float scale, int first_row,
                          const MaskSource& source, const ScoreTensor&, int, int) const {
    if constexpr (sizeof(Entry) == 2) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        add_pairs(scores, scale, column, pairs_at<kTransposed>(first_row, column, source));
      }
    } else {
      const tile::Placement<kTransposed> place{first_row, 0};
      // The swizzle repeats every 8 rows and with each atom, so a lane has only four offsets.
      const auto at = [&](int half, int slot) {
        const int own_half = kTransposed ? half : 0, own_slot = slot % (kTransposed ? 2 : 8);
        const int rows = kTransposed ? slot / 2 * 8 : 8 * half,
                  keys = kTransposed ? 0 : slot / 8 * 32;
        return tile_.bytes + tile_.offset(rows, keys) +
               ptx::opaque(
                   tile_.offset(place.query(own_half, own_slot), place.key(own_half, own_slot)));
      };
      scores.for_each([&](float& x, int half, int slot) {
        if constexpr (kTransposed) {
          x = fmaf(x, scale, *reinterpret_cast<const float*>(at(half, slot)));
        } else {
          const float2 pair = *reinterpret_cast<const float2*>(at(half, slot / 2 * 2));
          x = fmaf(x, scale, slot % 2 == 0 ? pair.x : pair.y);
        }
      });
    }
  }

  // The two halves of that, for 16 columns of a 16-bit mask.
  template <bool kTransposed>
  SDPA_DEVICE tile::Operand<16> pairs_at(int first_row, int column,
                                         const MaskSource& source) const {
    tile::Operand<16> found;
    const uint32_t row = (first_row + tile::lane() % 16) & source.row_bits;
    ptx::load_matrices<kTransposed>(
        found.pairs, kTransposed
                         ? tile_.transposed_block(column, first_row, source.row_bits)
                         : tile_.address() + tile_.offset(row, column + tile::lane() / 16 * 8));
    return found;
  }

  template <int kColumns>
  SDPA_DEVICE static void add_pairs(tile::Fragment<kColumns>& scores, float scale, int column,
                                    const tile::Operand<16>& entries) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 bias = ptx::unpack<Entry>(entries.pairs[i]);
      float* pair = scores.values + column / 2 + 2 * i;
      pair[0] = fmaf(pair[0], scale, bias.x);
      pair[1] = fmaf(pair[1], scale, bias.y);
    }
  }

 private:
  SharedTile<Entry, kQueries, kKeys> tile_;
};

// Filled by cp.async from rows of any alignment. It takes the aligned 16-byte chunks that cover a
// row, so the row keeps its *skew*: its distance from a chunk's start. Tiles start at multiples of
// 16 queries and keys, which change no skew.
template <int kQueries, int kKeys>
class SkewedMaskTile {
  static_assert(kQueries % 16 == 0 && kKeys % 16 == 0);
  static constexpr int kRowBytes = kKeys * sizeof(float) + 16;

 public:
  // The whole warp calls this.
  template <class Entry>
  SDPA_DEVICE void start_copies(const ScoreTensor& mask, const MaskPart& part) {
    constexpr int kBytes = sizeof(Entry);
    constexpr int kChunks = kKeys * kBytes / 16 + 1;
    const auto& [batch, head, first_query, queries] = part.queries;
    const char* corner = static_cast<const char*>(mask.data) +
                         mask.offset(batch, head, first_query, part.keys.begin) * kBytes;
    const int64_t pitch = mask.query_stride * kBytes;
    const int row_bytes = lesser(part.keys.size(), kKeys) * kBytes;
#pragma unroll 1
    for (uint32_t chunk = tile::lane(); chunk < 16 * kChunks; chunk += 32) {
      const int row = chunk / kChunks;
      const int start = chunk % kChunks * 16;
      const char* source = corner + row * pitch;
      const int skew = reinterpret_cast<uintptr_t>(source) % 16;
      const int present = clamp(skew + row_bytes - start, 0, 16);
      source += start - skew;
#pragma unroll
      for (int below = 0; below < kQueries; below += 16, source += 16 * pitch) {
        ptx::copy_async_padded(ptx::shared_address(rows_[row + below] + start), source,
                               row + below < queries ? present : 0);
      }
    }
  }

  template <class Entry, bool kTransposed, int kColumns>
  SDPA_DEVICE void add_to(tile::Fragment<kColumns>& scores, float scale, int first_row,
                          const ScoreTensor& mask, int batch, int head) const {
    const uint32_t corner =
        reinterpret_cast<uintptr_t>(mask.data) + mask.offset(batch, head, 0, 0) * sizeof(Entry);
    const uint32_t pitch = mask.query_stride * sizeof(Entry);
    const tile::Placement<kTransposed> place{first_row, 0}, at_corner{0, 0};
    scores.for_each([&](float& x, int half, int slot) {
      // Four slots span 16 queries, so a lane has at most four skews.
      const uint32_t skew = (corner + at_corner.query(half, slot % 4) * pitch) % 16;
      const auto* row = reinterpret_cast<const Entry*>(rows_[place.query(half, slot)] + skew);
      x = score::add_entry(x, scale, row[place.key(half, slot)]);
    });
  }

 private:
  uint8_t rows_[kQueries][kRowBytes];
};

// For a mask of any dtype whose keys are dense.
template <class Element, int kQueries, int kKeys>
class GeneralMaskTile {
 public:
  SDPA_DEVICE static Arrivals writers(const MaskSource& source) {
    return source.route == MaskRoute::Aligned ? Arrivals::thread() : Arrivals::copying_lanes();
  }

  template <int kStages>
  SDPA_DEVICE void load(Ring<kStages>& ring, uint32_t item, const MaskSource& source,
                        const ScoreTensor& mask, const MaskPart& part) {
    if (source.route == MaskRoute::Aligned) return aligned_.load(ring, item, source, mask, part);
    ring.fill_by_copies(item, [&] {
      score::with_entry_type<Element>(
          mask, [&]<class Entry>() { skewed_.template start_copies<Entry>(mask, part); });
    });
  }

  template <bool kTransposed, int kColumns>
  SDPA_DEVICE void add_to(tile::Fragment<kColumns>& scores, float scale, int first_row,
                          const MaskSource& source, const ScoreTensor& mask, int batch,
                          int head) const {
    if (source.route == MaskRoute::Aligned) {
      aligned_.template add_to<kTransposed>(scores, scale, first_row, source, mask, batch, head);
    } else {
      score::with_entry_type<Element>(mask, [&]<class Entry>() {
        skewed_.template add_to<Entry, kTransposed>(scores, scale, first_row, mask, batch, head);
      });
    }
  }

 private:
  union {
    AlignedMaskTile<float, kQueries, kKeys> aligned_;
    SkewedMaskTile<kQueries, kKeys> skewed_;
  };
};

template <class Element, class Variant, int kQueries, int kKeys>
using MaskTileOf = Conditional<Variant::kAnyMask, GeneralMaskTile<Element, kQueries, kKeys>,
                               AlignedMaskTile<Element, kQueries, kKeys>>;

// A consumer warp's reader of the mask, for score::AddMask. `Shared` has the tiles and their ring.
// A forward may fetch its kEarly columns into registers while the scores are computed, which frees
// their buffer a step sooner.
template <class Variant, class Shared, int kEarly = 0>
class PipelinedMaskReader {
 public:
  SDPA_DEVICE PipelinedMaskReader(const MaskSource& source, Shared& shared, int warp)
      : source_(source), shared_(shared), warp_(warp) {}

  SDPA_DEVICE void fetch(bool partial) {
    if constexpr (kEarly > 0) {
      if (!partial) {
        for (auto& each : early_) each = {};  // Or the old values would keep their registers.
        return;
      }
      shared_.mask_ring.wait_until_full(tiles_);
#pragma unroll
      for (int i = 0; i < kEarly / 16; ++i) {
        early_[i] = shared_.mask[tiles_].template pairs_at<false>(16 * warp_, 16 * i, source_);
      }
      ptx::fence_for_async_units();
      shared_.mask_ring.release(tiles_++);
    }
  }

  template <int kColumns, class Site>
  SDPA_DEVICE void add_to(tile::Fragment<kColumns>& scores, float scale, const Site& site) const {
    if constexpr (kEarly > 0) {
#pragma unroll
      for (int i = 0; i < kEarly / 16; ++i)
        shared_.mask[0].add_pairs(scores, scale, 16 * i, early_[i]);
      return;
    }
    if constexpr (Variant::kAnyMask) {
      if (!source_.pipelined()) return score::GlobalMaskReader<false>().add_to(scores, scale, site);
    }
    shared_.mask_ring.wait_until_full(tiles_);
    shared_.mask[tiles_].template add_to<Site::kTransposed>(
        scores, scale, 16 * warp_, source_, site.problem.mask, site.batch, site.head(0));
  }

  // For score::Band.
  template <int kColumns, class Site, class Slots>
  SDPA_DEVICE void clear_hidden(const Site& site, Slots (&seen)[2]) const {
    if constexpr (Variant::kTakesBits) {
      if (source_.route == MaskRoute::Bits) clear_masked_slots<kColumns>(source_.bits, site, seen);
    }
  }

  // Ends a step, once the scores that it added to have been used.
  SDPA_DEVICE void release(bool partial) {
    if constexpr (Variant::kMask && kEarly == 0) {
      if (partial && (!Variant::kAnyMask || source_.pipelined()))
        shared_.mask_ring.release(tiles_++);
    }
  }

 private:
  const MaskSource& source_;
  Shared& shared_;
  const int warp_;
  uint32_t tiles_ = 0;
  tile::Operand<16> early_[greater(kEarly / 16, 1)];
};

}  // namespace sdpa_ext::flash
