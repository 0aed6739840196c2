// The rows and keys that fall to one decoding block.
#pragma once

#include "device/sm80/decode/arguments.h"
#include "device/splits/partial.cuh"

namespace sdpa_ext::decode {

using Arguments = DecodeArguments;

// Neighbouring blocks read neighbouring heads, which a (batch, keys, heads, dim) cache keeps close.
struct Work {
  int batch;
  int kv_head;
  int split;
  int first_row;  // Among the KV head's.
  int rows;
  Sequence sequence;
  Interval keys;  // Those that any query sees.
  int first_key;  // Of the block's first tile.
  int key_step;   // From one of the block's tiles to its next.
  int tiles;

  SDPA_DEVICE Work(const Problem& problem, const DecodePlan& plan, int most_rows,
                   int keys_per_tile) {
    unsigned index = blockIdx.x;
    const auto take = [&](unsigned count) {
      const int digit = index % count;
      index /= count;
      return digit;
    };
    first_row = take(plan.units_per_kv_head) * most_rows;
    kv_head = take(problem.kv_heads);
    batch = take(problem.batch);
    split = index;
    rows = lesser(problem.group_size() * problem.query_length - first_row, most_rows);
    sequence = sequence_of(problem, batch);
    keys = sequence.keys_seen_by({0, problem.query_length});
    first_key = keys.begin + split * keys_per_tile;
    key_step = plan.splits * keys_per_tile;
    tiles = ceil_div(greater(keys.end - first_key, 0), key_step);
  }

  SDPA_DEVICE int first_key_of(int tile) const { return first_key + tile * key_step; }

  // Indices past the block's rows repeat its last. In a ragged batch the query may not exist.
  SDPA_DEVICE Row row(const Problem& problem, int index) const {
    const int row = first_row + lesser(index, rows - 1);
    return {kv_head * problem.group_size() + row / problem.query_length,
            row % problem.query_length};
  }
};

}  // namespace sdpa_ext::decode
