// The key of the tuning table, and which of its rows serves a problem.
#pragma once

#include <cmath>
#include <cstdint>
#include <tuple>

#include "device/problem/sequence.h"
#include "plan/hardware.h"
#include "plan/query_splits.h"

namespace sdpa_ext {

// General serves every problem, and each of the others only its own, but that Bias serves those of
// Bits too. Mod is for a user's mod, and is compiled at run time. Those after it are forwards with
// packed heads (packing.h).
enum class VariantName : uint8_t {
  Plain,
  Alibi,
  Softcap,
  Bits,
  Bias,
  Dropout,
  General,
  Mod,
  Packed,
  Invariant,
  PackedGeneral,
  Latent,
  LatentGeneral
};

// Kinds of shape. A row names the traits it needs, and serves problems that have them all. Where
// several rows do, a higher bit outweighs all the lower ones.
enum ShapeTrait : uint16_t {
  kLong = 1,         // Every query sees thousands of keys, so that only the steps' speed counts.
  kShort = 2,        // A few tiles of queries, so that what the last one wastes counts.
  kCausal = 4,       // The call is causal or has a window. A mask tensor does not count.
  kFits128 = 8,      // A block would take a fifth more rows in tiles of 192 queries than of 128.
  kFewKeys = 16,     // The keys fit one tile of this row.
  kFewQueries = 32,  // Many tiles of keys meet only a step or two of queries each.
  kSmall = 64,       // There are too few tiles of the usual size to fill the chip.
  kTiny = 128,       // Tiles of 64 by 64 hold a sequence, or waste far less than the usual.
};

struct TuningKey {
  DType dtype;
  int head_dim;  // A row serves smaller dims too.
  int value_dim;
  VariantName variant;
  uint16_t traits;

  // Less is better. A row for small or tiny problems goes first even if it is wider.
  auto waste() const { return std::make_tuple(-(traits & (kSmall | kTiny)), head_dim + value_dim); }
};

// What the choice of a row takes from the direction and the hardware.
struct Situation {
  bool small = false;
  bool fits_128 = false;
  bool tiny = false;  // Though a sequence has over 64 queries or keys.
};

inline int widest_dim(const Problem& problem) {
  return greater(problem.head_dim, problem.value_dim);
}

inline bool has_plain_scores(const Problem& problem) {
  return !problem.has_mask() && !problem.changes_scores() && problem.scale_can_wait();
}

// Whether tiles of 64 rows would all run at once.
inline bool is_small(int64_t batch_heads, int rows, const Hardware& hardware) {
  return batch_heads * ceil_div(rows, 64) <= hardware.multiprocessors;
}

// Several such blocks share a multiprocessor, and hide each other's latencies.
inline bool forward_suits_tiny_tiles(const Problem& problem, bool small) {
  const int queries = problem.query_length, keys = problem.key_length;
  const bool is_narrow = widest_dim(problem) <= 64, has_edge = problem.window.bounded();
  if (keys <= 64) return true;
  if (problem.has_mask()) return false;
  if (problem.has_dropout() && greater(queries, keys) <= 256) return is_narrow || has_edge;
  return !small && is_narrow && (queries <= 64 || (has_edge && greater(queries, keys) <= 128));
}

inline bool backward_suits_tiny_tiles(const Problem& problem) {
  const int dim = widest_dim(problem);
  const bool is_plain = has_plain_scores(problem) && !problem.has_dropout();
  if (dim <= 32 && is_plain && problem.query_length <= 512) return true;
  if (dim <= 64) return problem.key_length <= 64;
  const int64_t queries = int64_t{problem.group_size()} * problem.query_length;
  return dim > 128 && dim <= 192 && lesser<int64_t>(queries, problem.key_length) <= 64;
}

inline Situation forward_situation(const Problem& problem, const Hardware& hardware) {
  const int64_t batch_heads = int64_t{problem.batch} * problem.heads;
  const auto rows_of_block = [&](int tile) {
    const double tiles = static_cast<double>(batch_heads) * ceil_div(problem.query_length, tile);
    return tile * std::ceil(tiles / hardware.multiprocessors);
  };
  const bool small = is_small(batch_heads, problem.query_length, hardware);
  return {.small = small,
          .fits_128 = rows_of_block(128) * 1.18 <= rows_of_block(192),
          .tiny = forward_suits_tiny_tiles(problem, small)};
}

// A small row's step covers half the keys in nearly the same time. So it serves only few steps, and
// a group's heads multiply them: splitting the usual tiles then fills the chip better. Keys that
// fit one usual tile need no accumulator for dQ, which they would in two small ones.
inline Situation backward_situation(const Problem& problem, const Hardware& hardware) {
  constexpr int kMostStepsOfASmallBlock = 32;
  const int64_t batch_heads = int64_t{problem.batch} * problem.kv_heads;
  const bool tiny = backward_suits_tiny_tiles(problem);
  const bool fits_one_tile =
      problem.key_length > 64 && problem.key_length <= 128 && widest_dim(problem) <= 128;
  if (fits_one_tile || !is_small(batch_heads, problem.key_length, hardware)) return {.tiny = tiny};
  const int64_t steps = batch_heads * ceil_div(problem.key_length, 64) * most_steps(problem, 64);
  return {.small = steps <= kMostStepsOfASmallBlock * hardware.multiprocessors, .tiny = tiny};
}

inline int traits_of(const Problem& problem, const Situation& situation, int tile_keys) {
  const bool tiny = situation.tiny || (problem.query_length <= 64 && problem.key_length <= 64);
  const bool few_keys = problem.key_length <= tile_keys;
  const bool few_queries =
      int64_t{problem.group_size()} * problem.query_length <= 128 && problem.key_length > 256;
  const bool is_short = problem.query_length <= 2048, causal = problem.window.bounded();
  const bool is_long = !is_short && !causal && problem.key_length >= 4096 && !problem.is_ragged() &&
                       problem.key_lengths == nullptr;
  return (is_long ? kLong : 0) | (is_short ? kShort : 0) | (causal ? kCausal : 0) |
         (situation.fits_128 ? kFits128 : 0) | (few_keys ? kFewKeys : 0) |
         (few_queries ? kFewQueries : 0) | (situation.small ? kSmall : 0) | (tiny ? kTiny : 0);
}

// Of the rows that `admits` and that serve the problem, the one with the least waste, and then the
// most specific; null if there is none. A row has a `key`, and the number of `keys` in its tile.
template <class Rows, class Filter>
auto find_row(const Rows& rows, const Problem& problem, VariantName variant,
              const Situation& situation, Filter admits) {
  const auto rank = [](const TuningKey& key) {
    return std::make_tuple(key.waste(), -int{key.traits}, key.head_dim);
  };
  decltype(&*rows.begin()) best = nullptr;
  for (const auto& row : rows) {
    const TuningKey& key = row.key;
    const bool serves = key.dtype == problem.dtype && key.variant == variant &&
                        key.head_dim >= problem.head_dim && key.value_dim >= problem.value_dim &&
                        (key.traits & ~traits_of(problem, situation, row.keys)) == 0 && admits(row);
    if (serves && (best == nullptr || rank(key) < rank(best->key))) best = &row;
  }
  return best;
}

template <class Rows>
auto find_row(const Rows& rows, const Problem& problem, VariantName variant,
              const Situation& situation) {
  return find_row(rows, problem, variant, situation, [](const auto&) { return true; });
}

}  // namespace sdpa_ext
