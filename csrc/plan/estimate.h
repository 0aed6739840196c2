// Estimates how long a kernel takes on an H100, from its tile and the problem's sizes. Estimates
// are only compared with each other. docs/development.md says how the rates were found.
#pragma once

#include <cmath>
#include <numeric>
#include <stdexcept>

#include "device/problem/sequence.h"
#include "plan/hardware.h"

namespace sdpa_ext {

// Of one kind of kernel, in microseconds. A unit of scores has 64 columns, and one of dims is 128.
struct Rates {
  double launch;
  double code;   // Fetching it: for a unit of a step's products.
  double merge;  // Of splits.

  // A warpgroup's step when it runs alone: a fixed part, and the others for each unit.
  double step;
  double product;
  double score;
  double mask;
  double dropout;
  // The share that each further warpgroup on its multiprocessor adds: of its block, or another.
  double own_warpgroup;
  double other_warpgroup;

  // Likewise for starting and ending a work tile.
  double work;
  double work_dim;
  double work_warpgroup;

  double memory;  // These two are in terabytes a second.
  double cache;
};

// A kernel whose blocks each own some rows, and stream tiles of columns past them.
struct TiledPass {
  double tiles;
  int64_t steps;    // Of the longest work tile.
  double fill = 1;  // The average one's share of those.
  double streamed_bytes;

  bool in_rounds = false;  // Persistent blocks take even tiles, so the last round counts whole.
  double warpgroups = 1;   // Of a block.
  int blocks_per_sm = 1;

  // These describe one warp's work.
  double columns;
  double products = 0;  // The sum of their dims.
  double dim = 0;       // Of its results.
  bool adds_mask = false;
  double step_extra = 0;  // In microseconds.
  double work_extra = 0;

  TiledPass(const Problem& problem, bool owns_keys, int rows, int tile_columns)
      : columns(tile_columns), adds_mask(problem.has_mask()) {
    const Sequence sequence = longest_sequence(problem);
    const int seen = owns_keys ? sequence.queries_seeing({0, problem.key_length}).size()
                               : sequence.keys_seen_by({0, problem.query_length}).size();
    const int streamed = clamp(sequence.highest - sequence.lowest + rows, 1, greater(seen, 1));
    const int each = ceil_div(owns_keys ? problem.key_length : problem.query_length, rows);
    steps = ceil_div(streamed, tile_columns);
    if (problem.window.right >= 0 && problem.window.left < 0) {
      const double overhang = tile_columns - std::gcd(rows, tile_columns);
      const double earlier = (each - 1) * (1.0 * each * rows + overhang) / (2 * tile_columns);
      fill = clamp((steps + earlier) / each, 1.0, 1.0 * steps) / steps;
    }
    tiles = 1.0 * problem.batch * problem.heads * each;
    const int row = round_up(problem.head_dim, 64) + round_up(problem.value_dim, 64);
    streamed_bytes = tiles * streamed * fill * row * size_of(problem.dtype);
    if (owns_keys) tiles /= problem.group_size(), steps *= problem.group_size();
  }

  void split(int count) { tiles *= count, steps = ceil_div<int64_t>(steps, count); }
};

struct PassTime {
  double longest = 0;  // Of a work tile.
  double load = 0;     // Of a multiprocessor.
  double code = 0;
  double cache = 0;

  double alone() const { return greater(longest, load); }
};

inline PassTime time_of(const TiledPass& pass, const Rates& rates, const Problem& problem,
                        const Hardware& hardware) {
  const double blocks =
      lesser<double>(std::ceil(pass.tiles / hardware.multiprocessors), pass.blocks_per_sm);
  const double own = greater(pass.warpgroups, 1.0), all = greater(pass.warpgroups * blocks, 1.0);
  const double units = pass.columns / 64, products = pass.products / 128;
  const double unit = rates.product * products + rates.score + rates.mask * pass.adds_mask +
                      rates.dropout * problem.has_dropout();
  const double step = (rates.step + pass.step_extra + units * unit) *
                      (1 + rates.own_warpgroup * (own - 1) + rates.other_warpgroup * (all - own));
  const double work = (rates.work + pass.work_extra + rates.work_dim * pass.dim / 128) *
                      (1 + rates.work_warpgroup * (all - 1));
  const double rounds = pass.tiles / (hardware.multiprocessors * blocks);
  const bool is_even = pass.in_rounds && pass.fill == 1;
  return {.longest = work + pass.steps * step,
          .load = (is_even ? std::ceil(rounds) : rounds) * (work + pass.fill * pass.steps * step),
          .code = rates.code * units * products,
          .cache = pass.streamed_bytes / (1e6 * rates.cache)};
}

// Of what runs at once, and overlaps the less well the more equal the times are.
inline double overlapped(auto... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

// Whether batch entries or heads share a mask or its gradient.
inline bool is_shared(const ScoreTensor& mask, const Problem& problem) {
  return (mask.batch_stride == 0 && problem.batch > 1) ||
         (mask.head_stride == 0 && problem.heads > 1);
}

// Of the query, key and value. Scratch memory that is no larger stays linear in the length.
inline double input_elements(const Problem& problem) {
  const double rows =
      1.0 * problem.heads * problem.query_length + 2.0 * problem.kv_heads * problem.key_length;
  return problem.batch * rows * problem.head_dim;
}

// Of the query and the output, and of the key and the value.
inline double query_bytes(const Problem& problem) {
  return 1.0 * problem.batch * problem.heads * problem.query_length *
         (problem.head_dim + problem.value_dim) * size_of(problem.dtype);
}
inline double key_bytes(const Problem& problem) {
  return 1.0 * problem.batch * problem.kv_heads * problem.key_length *
         (problem.head_dim + problem.value_dim) * size_of(problem.dtype);
}
// Splits write their results in float32, which the merge reads.
inline double forward_bytes(const Problem& problem, int splits) {
  return query_bytes(problem) * (splits > 1 ? 1 + 2 * splits : 1) + key_bytes(problem);
}
inline double memory_time(double bytes, const Rates& rates) { return bytes / (1e6 * rates.memory); }

// Alternatives to a call's usual row are estimated only if they pad its dims less than twofold.
inline bool is_near_enough(int row_dim, const Problem& problem) {
  const int dim = problem.widest_dim();
  return row_dim >= dim && row_dim <= greater(2 * dim - 1, 80);
}

// Which rows of a table may run a call.
struct AllowedRows {
  bool alternatives = true;
  int forced = -1;  // By selection, tests or tuning: this one, whether it serves the call or not.

  bool forces_one_of(size_t rows) const {
    if (forced >= 0 && static_cast<size_t>(forced) >= rows) {
      throw std::out_of_range("sdpa_ext: the forced row is not in the kernel's table");
    }
    return forced >= 0;
  }
};

}  // namespace sdpa_ext
