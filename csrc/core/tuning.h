// The key of the tuning table, and which of its rows serves a problem.
#pragma once

#include <climits>
#include <cmath>
#include <cstdint>
#include <tuple>

#include "core/hardware.h"
#include "core/sequence.h"

namespace sdpa_ext {

// General serves every problem, and each of the others only its own.
enum class VariantName : uint8_t { Plain, Bias, Dropout, General };

// Kinds of shape. A row names the traits it needs, and serves problems that have them all. Where
// several rows do, a higher bit outweighs all the lower ones.
enum ShapeTrait : uint8_t {
  kShort = 1,        // A few tiles of queries, so that what the last one wastes counts.
  kCausal = 2,       // A window's edge or a mask crosses the tiles.
  kFits128 = 4,      // A block would take a fifth more rows in tiles of 192 queries than of 128.
  kFewKeys = 8,      // The keys fit one tile of this row.
  kFewQueries = 16,  // Many tiles of keys meet only a step or two of queries each.
  kCostlySums = 32,  // Summing dQ in memory would cost more than this row's pass for it.
  kSmall = 64,       // There are too few tiles of the usual size to fill the chip.
  kTiny = 128,       // Queries and keys both fit one warpgroup's 64 rows.
};

struct TuningKey {
  DType dtype;
  int head_dim;  // A row serves smaller dims too.
  int value_dim;
  VariantName variant;
  uint8_t traits;
  int dq_most_keys = 0;  // The sums of dQ are costly for queries that see no more than this.
};

// What the choice of a row takes from the direction and the hardware.
struct Situation {
  static constexpr int kNoPassForDq = INT_MAX;

  bool small = false;
  bool fits_128 = false;
  int dq_keys = kNoPassForDq;  // That a typical query sees.
};

// Whether tiles of 64 rows would all run at once.
inline bool is_small(int64_t planes, int rows, const Hardware& hardware) {
  return planes * ceil_div(rows, 64) <= hardware.multiprocessors;
}

inline Situation forward_situation(const Problem& problem, const Hardware& hardware) {
  const int64_t planes = int64_t{problem.batch} * problem.heads;
  const auto rows_of_block = [&](int tile) {
    const double tiles = static_cast<double>(planes) * ceil_div(problem.query_length, tile);
    return tile * std::ceil(tiles / hardware.multiprocessors);
  };
  return {.small = is_small(planes, problem.query_length, hardware),
          .fits_128 = rows_of_block(128) * 1.18 <= rows_of_block(192)};
}

// The sums of dQ cost the same for each query, however few keys it sees. A pass for dQ costs two
// more products for each key, and reads the keys and values again.
inline Situation backward_situation(const Problem& problem, const Hardware& hardware) {
  const bool may_pay =
      problem.key_length / 2 <= int64_t{problem.group_size()} * problem.query_length;
  const int middle = problem.query_length / 2;
  int keys = longest_sequence(problem).keys_seen_by({middle, middle + 1}).size();
  // The pass breaks even sooner under an edge, whose tiles it must compute whole.
  if (problem.window.bounded()) keys += keys / 2;
  return {
      .small = is_small(int64_t{problem.batch} * problem.kv_heads, problem.key_length, hardware),
      .dq_keys = may_pay ? keys : Situation::kNoPassForDq};
}

inline int traits_of(const Problem& problem, const Situation& situation, const TuningKey& key,
                     int tile_keys) {
  const bool tiny = problem.query_length <= 64 && problem.key_length <= 64;
  const bool few_keys = problem.key_length <= tile_keys;  // Then dQ needs no sums.
  const bool few_queries =
      int64_t{problem.group_size()} * problem.query_length <= 128 && problem.key_length > 256;
  return (problem.query_length <= 2048 ? kShort : 0) | (problem.window.bounded() ? kCausal : 0) |
         (situation.fits_128 ? kFits128 : 0) | (few_keys ? kFewKeys : 0) |
         (few_queries ? kFewQueries : 0) |
         (!few_keys && situation.dq_keys <= key.dq_most_keys ? kCostlySums : 0) |
         (situation.small ? kSmall : 0) | (tiny ? kTiny : 0);
}

// The narrowest row that serves the problem, and of those the most specific; null if there is none.
// A row for small or tiny problems goes first even if it is wider. A row has a `key`, and the
// number of `keys` in its tile.
template <class Rows>
auto find_row(const Rows& rows, const Problem& problem, VariantName variant,
              const Situation& situation) {
  const auto rank = [](const TuningKey& key) {
    return std::make_tuple(-(key.traits & (kSmall | kTiny)), key.head_dim + key.value_dim,
                           -int{key.traits}, key.head_dim);
  };
  decltype(&*rows.begin()) best = nullptr;
  for (const auto& row : rows) {
    const TuningKey& key = row.key;
    const bool serves = key.dtype == problem.dtype && key.variant == variant &&
                        key.head_dim >= problem.head_dim && key.value_dim >= problem.value_dim &&
                        (key.traits & ~traits_of(problem, situation, key, row.keys)) == 0;
    if (serves && (best == nullptr || rank(key) < rank(best->key))) best = &row;
  }
  return best;
}

}  // namespace sdpa_ext
