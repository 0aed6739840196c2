// The key of the tuning table, and which of its rows serves a problem.
#pragma once

#include <cstdint>
#include <tuple>

#include "core/problem.h"

namespace sdpa_ext {

// General serves every problem, and each of the others only its own.
enum class VariantName : uint8_t { Plain, Bias, Dropout, General };

// Kinds of shape. A row names the traits it needs, and serves problems that have them all. Where
// several rows do, a higher bit outweighs all the lower ones.
enum ShapeTrait : uint8_t {
  kShort = 1,    // A few tiles of queries, so that what the last one wastes counts.
  kCausal = 2,   // A window's edge or a mask crosses the tiles.
  kFits128 = 4,  // Tiles of 192 queries would hold a fifth more rows than tiles of 128.
  kFewKeys = 8,  // The keys fit one tile of this row.
  kSmall = 16,   // There are too few tiles of the usual size to fill the chip.
  kTiny = 32,    // Queries and keys both fit one warpgroup's 64 rows.
};

struct TuningKey {
  DType dtype;
  int head_dim;  // A row serves smaller dims too.
  int value_dim;
  VariantName variant;
  uint8_t traits;
};

inline uint8_t traits_of(const Problem& problem, int tile_keys, bool small) {
  const bool tiny = problem.query_length <= 64 && problem.key_length <= 64;
  const bool fits_128 =
      round_up(problem.query_length, 128) / 32 * 6 <= round_up(problem.query_length, 192) / 32 * 5;
  return (fits_128 ? kFits128 : 0) | (problem.query_length <= 2048 ? kShort : 0) |
         (problem.window.bounded() ? kCausal : 0) |
         (problem.key_length <= tile_keys ? kFewKeys : 0) | (small ? kSmall : 0) |
         (tiny ? kTiny : 0);
}

// The narrowest row that serves the problem, and of those the most specific; null if there is none.
// A row for small or tiny problems goes first even if it is wider. A row has a `key`, and the
// number of `keys` in its tile.
template <class Rows>
auto find_row(const Rows& rows, const Problem& problem, VariantName variant, bool small = false) {
  const auto rank = [](const TuningKey& key) {
    return std::make_tuple(-(key.traits & (kSmall | kTiny)), key.head_dim + key.value_dim,
                           -int{key.traits});
  };
  decltype(&*rows.begin()) best = nullptr;
  for (const auto& row : rows) {
    const TuningKey& key = row.key;
    const bool serves = key.dtype == problem.dtype && key.variant == variant &&
                        key.head_dim >= problem.head_dim && key.value_dim >= problem.value_dim &&
                        (key.traits & ~traits_of(problem, row.keys, small)) == 0;
    if (serves && (best == nullptr || rank(key) < rank(best->key))) best = &row;
  }
  return best;
}

}  // namespace sdpa_ext
