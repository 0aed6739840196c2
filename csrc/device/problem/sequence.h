// Which keys each query of one batch entry sees: causality, windows, key lengths and ragged
// batches reduced to one band, and the tile ranges that follow from it.
#pragma once

#include "device/problem/divisor.h"
#include "device/problem/problem.h"

namespace sdpa_ext {

// [begin, end)
struct Interval {
  int begin;
  int end;

  SDPA_HOST_DEVICE bool empty() const { return end <= begin; }
  SDPA_HOST_DEVICE int size() const { return greater(end - begin, 0); }
};

// The tiles of `tile_size` positions that hold any of `positions`.
SDPA_HOST_DEVICE Interval tiles_covering(Interval positions, int tile_size) {
  if (positions.empty()) return {0, 0};
  return {positions.begin / tile_size, ceil_div(positions.end, tile_size)};
}

// One of `count` runs of equal length, of which the last may be shorter or empty.
SDPA_HOST_DEVICE Interval split_of(Interval whole, int index, const Divisor& count) {
  const int length = (whole.size() + count.value() - 1) / count;
  const int begin = whole.begin + index * length;
  return {begin, lesser(begin + length, whole.end)};
}

SDPA_HOST_DEVICE Interval split_of(Interval whole, int index, int count) {
  const int length = ceil_div(whole.size(), count);
  const int begin = whole.begin + index * length;
  return {begin, lesser(begin + length, whole.end)};
}

// Which rows of a (batch, heads, length, dim) tensor a tile takes. The rest of it is zeros.
struct RowRange {
  int batch;
  int head;
  int first;
  int count;  // May be negative, or more than the tile holds.
};

// Positions count from the sequence's own start. Key j is visible to query i when both exist and
// lowest <= j - i <= highest.
struct Sequence {
  int query_begin;  // First row in a packed tensor; 0 unless the batch is ragged.
  int query_length;
  int key_begin;  // 0 if the keys are paged, too.
  int key_length;
  int diagonal;  // j - i on the diagonal.
  int lowest;
  int highest;

  // The keys that any of `queries` sees.
  SDPA_HOST_DEVICE Interval keys_seen_by(Interval queries) const {
    const int last = lesser(queries.end, query_length) - 1;
    if (last < queries.begin) return {0, 0};
    return {greater(queries.begin + lowest, 0), lesser(last + highest + 1, key_length)};
  }

  // The queries that see any of `keys`.
  SDPA_HOST_DEVICE Interval queries_seeing(Interval keys) const {
    const int last = lesser(keys.end, key_length) - 1;
    if (last < keys.begin) return {0, 0};
    return {greater(keys.begin - highest, 0), lesser(last - lowest + 1, query_length)};
  }

  // Whether all of `keys` exist and are seen by every one of `queries` that exists.
  SDPA_HOST_DEVICE bool sees_all(Interval queries, Interval keys) const {
    const int last_query = lesser(queries.end, query_length) - 1;
    return keys.end <= key_length && keys.end - 1 - queries.begin <= highest &&
           keys.begin - last_query >= lowest;
  }
};

// Offsets and key lengths live on the device, where no check can raise an error, so they are
// clamped: whatever they hold, a sequence lies inside its tensors.
SDPA_HOST_DEVICE Sequence sequence_of(const Problem& problem, int batch) {
  Sequence sequence{0, problem.query_length, 0, problem.key_length, 0, 0, 0};
  if (problem.is_ragged()) {
    const Ragged& ragged = problem.ragged;
    sequence.query_begin = clamp(ragged.query_offsets[batch], 0, ragged.total_queries);
    const int query_end = clamp(ragged.query_offsets[batch + 1], 0, ragged.total_queries);
    if (!problem.is_paged()) {
      sequence.key_begin = clamp(ragged.key_offsets[batch], 0, ragged.total_keys);
      const int key_end = clamp(ragged.key_offsets[batch + 1], 0, ragged.total_keys);
      sequence.key_length = clamp(key_end - sequence.key_begin, 0, problem.key_length);
    }
    sequence.query_length = clamp(query_end - sequence.query_begin, 0, problem.query_length);
  }
  if (problem.key_lengths != nullptr) {
    sequence.key_length = clamp(problem.key_lengths[batch], 0, sequence.key_length);
  }
  const Window& window = problem.window;
  sequence.diagonal = window.lower_right ? sequence.key_length - sequence.query_length : 0;
  sequence.lowest = -sequence.query_length;
  sequence.highest = sequence.key_length;
  if (window.left >= 0) {
    sequence.lowest = greater(sequence.lowest, sequence.diagonal - lesser(window.left, kMaxLength));
  }
  if (window.right >= 0) {
    sequence.highest =
        lesser(sequence.highest, sequence.diagonal + lesser(window.right, kMaxLength));
  }
  return sequence;
}

// For planning on the host: the sequence that key lengths and ragged offsets can only shorten.
inline Sequence longest_sequence(Problem problem) {
  problem.key_lengths = nullptr;
  problem.ragged = {};
  return sequence_of(problem, 0);
}

// The rows of the key tensor that belong to a batch entry, those past its key length included.
// A backward writes all of them.
SDPA_HOST_DEVICE int key_capacity(const Problem& problem, int batch, const Sequence& sequence) {
  if (!problem.is_ragged()) return problem.key_length;
  const int end = clamp(problem.ragged.key_offsets[batch + 1], 0, problem.ragged.total_keys);
  return clamp(end - sequence.key_begin, 0, problem.key_length);
}

}  // namespace sdpa_ext
