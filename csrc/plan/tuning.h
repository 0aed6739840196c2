// A row of the flash kernels' tuning table, and which one is a problem's usual row.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "device/problem/sequence.h"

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

// Kinds of shape. A row serves only problems that have those of its traits which are conditions.
// A row with one of the last five is an alternative to a usual one (flash_choice.h), and they say
// for which problems it is tuned.
enum ShapeTrait : uint16_t {
  kLong = 1,         // Only the speed of the steps counts: see is_long.
  kShort = 2,        // A few tiles of queries, so that what the last one wastes counts.
  kCausal = 4,       // The call is causal or has a window. A mask tensor does not count.
  kFits128 = 8,      // Tiles of 128 queries waste less than those of 192.
  kFewKeys = 16,     // The keys fit one tile of this row.
  kFewQueries = 32,  // Many tiles of keys meet only a step or two of queries each.
  kSmall = 64,       // There are too few tiles of the usual size to fill the chip.
  kTiny = 128,       // Tiles of 64 by 64 hold a sequence.
};
constexpr int kConditions = kLong | kShort | kCausal | kFewKeys;

struct TuningKey {
  DType dtype;
  int head_dim;  // A row serves smaller dims too.
  int value_dim;
  VariantName variant;
  uint16_t traits;

  int width() const { return head_dim + value_dim; }
  bool is_alternative() const { return traits >= kFits128; }
};

// What planning needs of a row's settings, which the table describes.
struct FlashTile {
  TuningKey key;
  int queries;
  int keys;
  int blocks_per_sm;
  int mask_stages;
  bool loads_ahead;  // A block loads its next work tile's own rows while it works on this one.

  // Of a backward.
  int passes;
  bool processes_in_kernel;
  bool staging;
  // For DqStrategy::OwnPass.
  bool splits_dq;
  int dq_most_keys;
  int dq_queries;
  int dq_keys;
  // For the own pass of a broadcast bias's gradient.
  int bias_keys;
  int bias_most_sharers;

  // The build lists rows in the order of these.
  constexpr std::pair<VariantName, DType> group() const { return {key.variant, key.dtype}; }
};

inline bool has_plain_scores(const Problem& problem) {
  return !problem.has_mask() && !problem.changes_scores() && problem.scale_can_wait();
}

// Whether there is little to overlap with the steps: each query sees thousands of keys, or all the
// tiles of keys run at once, in one round. Under causality only a group's tiles are that long.
inline bool is_long(const Problem& problem) {
  if (problem.is_ragged() || problem.key_lengths != nullptr) return false;
  if (problem.window.bounded()) {
    return problem.window.left < 0 && problem.group_size() > 1 &&
           lesser(problem.query_length, problem.key_length) >= 6000;
  }
  const int64_t batch_heads = int64_t{problem.batch} * problem.kv_heads;
  return (problem.query_length > 2048 && problem.key_length >= 4096) ||
         (problem.query_length >= 1024 && batch_heads <= 16384 / greater(problem.key_length, 128));
}

// Of a row for its variant and dtype.
inline bool serves(const FlashTile& row, const Problem& problem) {
  const TuningKey& key = row.key;
  if (key.head_dim < problem.head_dim || key.value_dim < problem.value_dim) {
    return false;
  }
  if ((key.traits & kConditions) == 0) return true;
  const bool is_short = problem.query_length <= 2048, causal = problem.window.bounded();
  const int traits = (is_long(problem) ? kLong : 0) | (is_short ? kShort : 0) |
                     (causal ? kCausal : 0) | (problem.key_length <= row.keys ? kFewKeys : 0);
  return (key.traits & kConditions & ~traits) == 0;
}

template <class Table>
auto rows_for(const Table& table, VariantName variant, DType dtype) {
  return std::ranges::equal_range(table, std::pair(variant, dtype), {}, &FlashTile::group);
}

// Of the rows that `admits` and that serve the problem, the narrowest, and then the one with the
// highest traits; null if there is none.
template <class Table, class Filter>
auto find_row(const Table& table, const Problem& problem, VariantName variant, Filter admits) {
  const auto rank = [](const TuningKey& key) {
    return std::make_tuple(key.width(), -int{key.traits}, key.head_dim);
  };
  decltype(&*table.begin()) best = nullptr;
  for (const auto& row : rows_for(table, variant, problem.dtype)) {
    if (!serves(row, problem) || !admits(row)) continue;
    if (best == nullptr || rank(row.key) < rank(best->key)) best = &row;
  }
  return best;
}

// The usual row.
template <class Table>
auto find_row(const Table& table, const Problem& problem, VariantName variant) {
  return find_row(table, problem, variant,
                  [](const FlashTile& row) { return !row.key.is_alternative(); });
}

}  // namespace sdpa_ext
