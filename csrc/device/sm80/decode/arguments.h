// What the host hands to the decoding kernel. plan/decode_plan.h says how a problem is divided.
#pragma once

#include "device/sm80/efficient/config.h"
#include "device/splits/results.h"

namespace sdpa_ext {

// The kernel's shape for head dims up to `dim`.
struct DecodeTiling {
  static constexpr int kRowsPerWarp = 16;
  static constexpr int kMostMaskedTiles = 32;  // A block keeps a bit for each.
  static constexpr int kResultPadding = 8;     // Of a row of floats, against bank conflicts.

  int element_bytes;
  int dim;
  int keys;    // In a tile.
  int stages;  // Tiles of keys and values in shared memory.
  int warps;
  bool is_alternative;  // To a usual row, as plan/decode_plan.h chooses.

  // In float32, warps share rows as in the efficient forward, each with a slice of the head dim.
  constexpr int slices() const { return element_bytes == 4 ? lesser(dim / 32, warps) : 1; }
  constexpr int teams() const { return warps / slices(); }
  // With one stage, a block has a single tile, and all its warps have the same rows.
  constexpr bool has_one_tile() const { return stages == 1; }
  constexpr int rows() const { return (has_one_tile() ? 1 : teams()) * kRowsPerWarp; }
  constexpr int stage_bytes() const { return 2 * keys * dim * element_bytes; }

  // Shared memory is laid out as that forward's is. 16-bit queries go straight to registers.
  constexpr efficient::Config layout() const {
    const auto home = element_bytes == 4 ? efficient::Home::Shared : efficient::Home::Registers;
    return {efficient::Pass::Forward,
            element_bytes,
            dim,
            teams() * kRowsPerWarp,
            keys,
            kRowsPerWarp,
            slices(),
            stages,
            1,
            home};
  }
  // The teams' results then take its place.
  constexpr int shared_memory() const {
    const int row = (dim + kResultPadding) * sizeof(float) + sizeof(RowStatistics);
    return greater(layout().shared_memory(), teams() * kRowsPerWarp * row);
  }
  // As many as an H100's shared memory holds, and leave each warp enough registers.
  constexpr int blocks_per_sm() const {
    return lesser((228 << 10) / (shared_memory() + 1024),
                  (dim <= 64 || has_one_tile() ? 16 : 12) / warps);
  }
};

struct DecodePlan {
  int row;  // Of the table.
  int units_per_kv_head;
  int64_t units;
  int splits;
  int row_warps;  // Warps that take different rows. The rest divide a tile's keys or dims.
  bool streams;   // Keys and values are read once, and should not displace what the L2 holds.

  int64_t blocks() const { return units * splits; }
};

// What a block divides by, to find its rows and keys.
struct DecodeGrid {
  Divisor units_per_kv_head, kv_heads, batch, query_length, splits;
  int group_size;

  DecodeGrid(const Problem& problem, const DecodePlan& plan)
      : units_per_kv_head(plan.units_per_kv_head),
        kv_heads(problem.kv_heads),
        batch(problem.batch),
        query_length(problem.query_length),
        splits(plan.splits),
        group_size(problem.group_size()) {}
};

struct DecodeArguments {
  Problem problem;
  Outputs outputs;
  DecodePlan plan;
  DecodeGrid grid;
  SplitResults splits;
};

}  // namespace sdpa_ext
