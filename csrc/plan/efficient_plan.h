// Plans the efficient kernels: the row of their table, and their grids.
#pragma once

#include <iterator>

#include "plan/estimate.h"
#include "plan/hardware.h"
#include "plan/sm80_tiles.h"
#include "plan/tile_count.h"

namespace sdpa_ext::efficient {

// The usual row: the first that covers the head dims and fits the GPU, or -1. Narrower rows come
// first, and of two as wide, the faster.
constexpr int find_tile(Pass pass, int element_bytes, int dim, int shared_memory) {
  for (int row = 0; row < std::ssize(kTiles); ++row) {
    const Config& config = kTiles[row];
    if (config.pass == pass && config.element_bytes == element_bytes && dim <= config.dim &&
        config.shared_memory() <= shared_memory && !config.is_alternative) {
      return row;
    }
  }
  return -1;
}

// The alternative for dK and dV that goes with one for dQ, or -1.
constexpr int partner_of(const Config& of_queries, int shared_memory) {
  for (int row = 0; row < std::ssize(kTiles); ++row) {
    const Config& config = kTiles[row];
    if (config.is_alternative && config.transposed() && config.dim == of_queries.dim &&
        config.element_bytes == of_queries.element_bytes &&
        config.shared_memory() <= shared_memory) {
      return row;
    }
  }
  return -1;
}

constexpr int kLeastSharedMemory = 99 << 10;

constexpr bool every_dim_fits_every_gpu() {
  for (const Config& wanted : kTiles) {
    if (find_tile(wanted.pass, wanted.element_bytes, wanted.dim, kLeastSharedMemory) < 0)
      return false;
  }
  return true;
}
static_assert(every_dim_fits_every_gpu());

// One (batch, head) after another.
inline Grid plain_grid(int batch, int heads, int length, int tile_rows) {
  const unsigned tiles = ceil_div(length, tile_rows);
  const unsigned batch_heads = checked_tile_count(int64_t{batch} * heads);
  checked_tile_count(int64_t{batch_heads} * tiles);
  return {
      static_cast<unsigned>(tile_rows), tiles, static_cast<unsigned>(heads), batch_heads, 1, false};
}

inline Grid plan_grid(const Problem& problem, const Config& config, const Hardware& hardware) {
  const bool keys = config.transposed();
  Grid grid = keys ? plain_grid(problem.batch, problem.kv_heads, problem.key_length, config.rows)
                   : plain_grid(problem.batch, problem.heads, problem.query_length, config.rows);
  if (!problem.window.bounded() && !problem.has_mask()) return grid;

  // Under a causal band or mask, late queries and early keys have the most to do.
  grid.last_tile_first = !keys;
  const int64_t streamed_rows = keys ? int64_t{problem.query_length} * problem.group_size()
                                     : ceil_div(problem.key_length, problem.group_size());
  const int64_t batch_head_bytes =
      streamed_rows * (problem.head_dim + problem.value_dim) * config.element_bytes;
  const unsigned most = greater<int64_t>(hardware.l2_cache / 3 / batch_head_bytes, 1);
  grid.section_batch_heads = ceil_div(grid.batch_heads, ceil_div(grid.batch_heads, most));
  return grid;
}

// Among how many blocks the streamed tiles of each work tile are dealt, to fill the chip.
inline int count_splits(const Problem& problem, const Config& config, const Hardware& hardware) {
  const int64_t blocks =
      int64_t{problem.batch} * (config.transposed() ? problem.kv_heads : problem.heads) *
      ceil_div(config.transposed() ? problem.key_length : problem.query_length, config.rows);
  if (2 * blocks > hardware.multiprocessors) return 1;
  const Sequence sequence = longest_sequence(problem);
  const int64_t steps =
      config.transposed()
          ? int64_t{problem.group_size()} * ceil_div(problem.query_length, config.columns)
          : ceil_div(sequence.keys_seen_by({0, problem.query_length}).size(), config.columns);
  const int splits = lesser<int64_t>(hardware.multiprocessors / blocks, steps);
  // Joining the splits takes about as long as this many multiply-adds take a block.
  const double join = config.element_bytes == 4 ? 1.5e6 : 4e6;
  const double step = 1.0 * config.products() * config.rows * config.columns * config.dim;
  return splits > 1 && step * (steps - ceil_div<int64_t>(steps, splits)) > join ? splits : 1;
}

inline MaskPlan plan_mask_gradient(const Problem& problem, const ScoreTensor& gradient,
                                   const Config& config, const Hardware& hardware) {
  MaskPlan plan{};
  plan.elements = 1;
  const auto assign = [&](unsigned TileIndex::* dim, int64_t stride, int size, int tile_size) {
    const unsigned tiles = ceil_div(size, tile_size);
    plan.kept.*dim = stride != 0 ? tiles : 1;
    plan.summed.*dim = stride != 0 ? 1 : tiles;
    plan.elements *= stride != 0 ? size : 1;
  };
  assign(&TileIndex::batch, gradient.batch_stride, problem.batch, 1);
  assign(&TileIndex::head, gradient.head_stride, problem.heads, 1);
  assign(&TileIndex::query, gradient.query_stride, problem.query_length, config.rows);
  assign(&TileIndex::key, gradient.key_stride, problem.key_length, config.columns);

  // The copies hold at most a tile for each block that the chip runs at once: a few megabytes.
  const unsigned places = hardware.multiprocessors * config.blocks_per_sm;
  const unsigned addends = checked_tile_count(plan.summed.count());
  const unsigned tiles = checked_tile_count(plan.kept.count());
  plan.run = ceil_div(addends, greater(places / tiles, 1u));
  plan.splits = ceil_div(addends, plan.run);
  return plan;
}

// Whether the pass for dQ should read dS (stored_scores.cuh). It must be no larger than the query,
// key and value, and smaller still under an edge, where half of it is zeros that must be written
// too. And passes that fit the chip together end sooner side by side.
inline bool repays_stored_scores(const Problem& problem, const Config& of_queries,
                                 const Config& of_keys, const Hardware& hardware) {
  const double blocks =
      1.0 * problem.batch * problem.heads * ceil_div(problem.query_length, of_queries.rows) +
      1.0 * problem.batch * problem.kv_heads * ceil_div(problem.key_length, of_keys.rows);
  const double most = input_elements(problem) / (problem.window.bounded() ? 4 : 1);
  return 1.0 * problem.row_count() * problem.key_length <= most &&
         blocks >= 1.5 * hardware.multiprocessors * of_keys.blocks_per_sm;
}

// How a mask gets its gradient. In the last two, the pass for dQ adds dS to zeros.
enum class MaskSum {
  OwnPass,
  OfCopies,  // One for each (batch, head), which are then summed in order.
  InPlace,   // In a float32 gradient. Batch entries and heads that share it add in any order.
};

// Copies must be small, or no larger than the query, key and value, so that scratch memory stays
// linear in the length. And dS must not have passed through an option's derivative.
inline MaskSum choose_mask_sum(const Problem& problem, const ScoreTensor& gradient,
                               const Config& config, bool ordered) {
  if (!config.can_add_grad_scores() || gradient.query_stride == 0 || gradient.key_stride == 0 ||
      problem.count(OptionEffect::Transforms) != 0) {
    return MaskSum::OwnPass;
  }
  const bool is_float32 = gradient.dtype == DType::Float32;
  if (is_float32 && !is_shared(gradient, problem)) return MaskSum::InPlace;
  constexpr double kSmallBytes = 256 << 20;
  const double bytes = 4.0 * problem.row_count() * problem.key_length;
  if (bytes <= greater(input_elements(problem) * config.element_bytes, kSmallBytes)) {
    return MaskSum::OfCopies;
  }
  return is_float32 && !ordered ? MaskSum::InPlace : MaskSum::OwnPass;
}

// Lays dS out as copies of the gradient, one for each (batch, head) that it is summed over.
inline ScoreTensor as_copies(ScoreTensor gradient, MaskPlan& plan) {
  plan.splits = plan.summed.count();
  if (gradient.batch_stride == 0) gradient.batch_stride = plan.summed.head * plan.elements;
  if (gradient.head_stride == 0) gradient.head_stride = plan.elements;
  gradient.dtype = DType::Float32;
  return gradient;
}

}  // namespace sdpa_ext::efficient
