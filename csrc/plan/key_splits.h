// Among how many blocks a flash forward splits the keys of each tile of queries, when those tiles
// leave multiprocessors idle. All the blocks then run at once.
#pragma once

#include <cstdint>

#include "device/problem/sequence.h"

namespace sdpa_ext {

// With `merges_anyway`, there are as many as can run at once.
inline int choose_key_splits(const Problem& problem, int tile_queries, int tile_keys,
                             int resident_blocks, bool merges_anyway = false) {
  // A step's softmax costs as much as 256 more columns, and its latencies as 64 more queries.
  constexpr double kProductsPerMicrosecond = 9.4e6;
  constexpr double kMergeMicroseconds = 3.0;
  constexpr double kMergedFloatsPerMicrosecond = 0.6e6;
  const int products = problem.dtype == DType::Float32 ? 3 : 1;
  const double step = products * tile_keys * (tile_queries + 64) *
                      (problem.head_dim + problem.value_dim + 256) / kProductsPerMicrosecond;

  const Sequence sequence = longest_sequence(problem);
  const int keys = lesser(sequence.keys_seen_by({0, problem.query_length}).size(),
                          sequence.highest - sequence.lowest + tile_queries);
  const int steps = ceil_div(keys, tile_keys);
  const int64_t batch_heads = int64_t{problem.batch} * problem.heads;
  const int64_t tiles = batch_heads * ceil_div(problem.query_length, tile_queries);
  const double floats = static_cast<double>(batch_heads) * problem.query_length * problem.value_dim;

  int best = 1;
  double least = step * steps;
  for (int count = 2; count <= steps && count * tiles <= resident_blocks; ++count) {
    const double microseconds = step * ceil_div(steps, count) + kMergeMicroseconds +
                                count * floats / kMergedFloatsPerMicrosecond;
    if (microseconds < least || merges_anyway) best = count, least = microseconds;
  }
  return best;
}

}  // namespace sdpa_ext
