// What the host hands to the scan that makes a mask's BlockMap.
#pragma once

#include "device/mask/bits.h"

namespace sdpa_ext::scan {

// The map is (batches, heads, bands, columns), where a band is a row of mask blocks. A dim along
// which no mask block can differ has size 1.
struct ScanPlan {
  int batches;
  int heads;
  int bands;
  int columns;
  int columns_per_block;

  SDPA_HOST_DEVICE int64_t band_count() const { return int64_t{batches} * heads * bands; }
  SDPA_HOST_DEVICE int64_t entry_count() const { return band_count() * columns; }
  int blocks_per_band() const { return ceil_div(columns, columns_per_block); }

  BlockMap map(const uint8_t* entries) const {
    const int64_t batch_head = int64_t{bands} * columns;
    return {entries, batches > 1 ? heads * batch_head : 0, heads > 1 ? batch_head : 0,
            bands > 1 ? columns : 0};
  }
};

// A value of -2^99 or less, such as finfo.min, is effectively -inf, or "near-inf". Any higher
// float32 is higher by 2^75, so beside one a near-inf key's weight is exactly 0. In a row that has
// no higher value it still counts.
constexpr float kHighestNearInf = -0x1p99f;

// Which values are near-inf, and beside which. They are bit patterns in the mask's dtype: among
// negative floats a larger pattern is a lower value, up to -inf, and NaNs come last.
struct Threshold {
  uint32_t near_inf;             // From here on. That of -inf if nothing is near-inf.
  uint32_t too_low_to_outweigh;  // From here on.
  float widest_spread;           // Of a row's scores before the mask, for this to hold; 0 for any.
};

struct MaskFormat {
  Threshold deep;     // For finfo.min.
  Threshold shallow;  // For fills such as -1e4 and -1e9, which need a tighter bound on the scores.
  uint32_t minus_infinity;

  SDPA_HOST_DEVICE bool has_near_inf_values() const { return shallow.near_inf != minus_infinity; }
};

// These join a mask block's Coverage bits until its rows have been looked at.
constexpr int kNearInf = 4;
constexpr int kShallow = 8;

struct Scan {
  Problem problem;
  ScanPlan plan;
  MaskFormat format;
  uint8_t* entries;
  // For each band, the two bits above of the mask blocks that it took for -inf.
  uint8_t* relied_on;
  MaskBits bits;  // Of a bool mask, if it has words.
};

}  // namespace sdpa_ext::scan
