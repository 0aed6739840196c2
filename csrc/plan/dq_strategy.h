// How a flash backward, whose blocks own keys, sums dQ over them.
//
// A float32 accumulator in memory costs the same for each query, however few keys it sees. A pass
// of dQ's own costs two more products for each key, and reads the keys and values again.
#pragma once

#include <climits>

#include "plan/hardware.h"
#include "plan/tuning.h"

namespace sdpa_ext {

enum class DqStrategy {
  Store,       // One tile holds all the keys, so its part is the whole.
  Accumulate,  // Blocks add their parts to the accumulator, which is then rounded.
  OwnPass,     // A kernel whose blocks own queries computes it first.
};

constexpr int kTooManyForAPass = INT_MAX;

// The keys that a typical query sees, as they count against a pass for dQ.
inline int keys_against_a_pass(const Problem& problem) {
  const int64_t queries = int64_t{problem.group_size()} * problem.query_length;
  if (problem.key_length / 2 > greater<int64_t>(queries, 32)) return kTooManyForAPass;
  const int middle = problem.query_length / 2;
  const int keys = longest_sequence(problem).keys_seen_by({middle, middle + 1}).size();
  // The pass breaks even sooner under an edge, whose tiles it must compute whole. But there a
  // group's accumulators would overflow the cache.
  return problem.window.bounded() && problem.group_size() == 1 ? keys + keys / 2 : keys;
}

// The steps of the middle tile of keys, over all its splits.
inline int64_t typical_steps(const Problem& problem, int tile_queries, int tile_keys) {
  const int first = problem.key_length / 2 / tile_keys * tile_keys;
  const Interval queries = longest_sequence(problem).queries_seeing({first, first + tile_keys});
  return int64_t{problem.group_size()} * tiles_covering(queries, tile_queries).size();
}

// Whether additions in a fixed order would leave blocks idle, because few queries meet many keys.
// Tiles of keys then follow each other through the queries, and the last ends long after the first.
inline bool turns_would_queue(const Problem& problem, const Hardware& hardware) {
  const int64_t steps = int64_t{problem.batch} * problem.kv_heads * typical_steps(problem, 64, 128);
  return steps < 8 * hardware.multiprocessors;
}

// The usual row. One that `splits_dq` has a pass for it, which pays up to `dq_most_keys`. It is
// taken unless it would pad the problem more than the other strategies' row. Float32 has no other.
template <class Table>
auto find_backward_row(const Table& table, const Problem& problem, VariantName variant,
                       int keys_against) {
  const auto* fused = find_row(table, problem, variant, [](const FlashTile& row) {
    return !row.splits_dq && !row.key.is_alternative();
  });
  const auto* split = find_row(table, problem, variant, [&](const FlashTile& row) {
    const bool pays = problem.key_length > row.keys && keys_against <= row.dq_most_keys;
    return row.splits_dq && !row.key.is_alternative() && (pays || problem.dtype == DType::Float32);
  });
  return split != nullptr && (fused == nullptr || split->key.width() <= fused->key.width()) ? split
                                                                                            : fused;
}

// `skips_blocks` says that a block map must leave some queries unvisited.
inline DqStrategy dq_strategy(const Problem& problem, int tile_keys, bool has_pass,
                              bool skips_blocks) {
  if (has_pass) return DqStrategy::OwnPass;
  const bool visits_all = !problem.is_ragged() && problem.key_lengths == nullptr && !skips_blocks &&
                          problem.window.left < 0 &&
                          !(problem.window.bounded() && problem.window.lower_right);
  return visits_all && problem.key_length <= tile_keys ? DqStrategy::Store : DqStrategy::Accumulate;
}

}  // namespace sdpa_ext
