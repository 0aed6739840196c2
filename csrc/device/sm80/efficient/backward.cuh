// The gradients of the query, key and value. Each pass recomputes the weights, which costs seven
// products where five would do, but then every sum belongs to one warp: it stays in registers, has
// one order and is written once. Unless they share dS (stored_scores.cuh), the passes may overlap.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/ptx/reduction.cuh"
#include "device/sm80/efficient/stored_scores.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::efficient {

// Writes a warp's sums, times `gain`, to those of its rows that lie among a sequence's `rows`: in
// `total`, or in one of its `parts` if several blocks share them.
template <class Shape>
SDPA_DEVICE void store_gradient(const RowTensor& total, const RowTensor& parts, Interval rows,
                                int dim, const Work& work, Warp<Shape> warp,
                                const Sums<Shape>& sums, float gain) {
  const int own_row = rows.begin + work.first_row + warp.first_row() + tile::first_row_of_lane();
  const auto store = [&]<class Target>(Target* first, int64_t row_stride) {
#pragma unroll
    for (int eighth = 0; eighth < Shape::kWarpRows / 8; ++eighth) {
      Target* row = first + 8 * eighth * row_stride + warp.first_dim();
      tile::store_row(own_row + 8 * eighth < rows.end ? row : nullptr, dim - warp.first_dim(),
                      sums[eighth / 2], eighth % 2, gain);
    }
  };
  if (gridDim.y > 1) {
    store(parts.row<float>(work.batch, work.head * gridDim.y + blockIdx.y, own_row),
          parts.row_stride);
  } else {
    store(total.row<typename Shape::Element>(work.batch, work.head, own_row), total.row_stride);
  }
}

template <class Shape>
SDPA_DEVICE void add_grad_scores(Scores<Shape>& grad_scores, const Site<Shape>& site) {
  const ScoreTensor& target = site.arguments.grad_scores;
  if (target.data == nullptr || site.warp.slice() != 0) return;
  for_each_entry(target, grad_scores, site,
                 [](float x, float& sum) { ptx::add_unless_zero(&sum, x); });
}

template <class Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm) void efficient_query_kernel(
    const __grid_constant__ Arguments arguments,
    const __grid_constant__ typename Shape::User user) {
  const ptx::BesidePreviousKernel beside;  // The pass for dK and dV, which has waited for the rest.
  const Problem& problem = arguments.problem;
  const Work work = arguments.grid.work(problem, blockIdx.x);
  const Sequence& sequence = work.sequence;
  if (work.first_row >= sequence.query_length) return;
  const Warp<Shape> warp;
  Sums<Shape> grad_query = {};
  const auto add = [&](const Site<Shape>& site, Scores<Shape>& grad_scores,
                       const StreamedTile<Shape>& key) {
    if constexpr (Shape::kAddsGradScores) add_grad_scores(grad_scores, site);
    add_weighted_rows(grad_query, warp, Weights<Shape>(grad_scores, key), key);
  };

  if (Shape::kSharesGradScores && arguments.stored_scores.data != nullptr) {
    ptx::wait_for_previous_kernel();
    for_each_stored_tile(arguments, user, work, warp, add);
  } else {
    Pipeline<Shape> pipeline(arguments, work, warp);
    pipeline.for_each_tile([&](Step step, Stage<Shape> stage) {
      Scores<Shape> weights, grad_scores;
      const Site<Shape> site{arguments, user, work, warp, step};
      differentiate_tile(weights, grad_scores, pipeline, stage, site);
      add(site, grad_scores, stage.tile(0));
    });
  }

  const Interval rows{sequence.query_begin, sequence.query_begin + sequence.query_length};
  store_gradient(arguments.gradients.query, arguments.parts[0], rows, problem.head_dim, work, warp,
                 grad_query, problem.scale);
}

// Scores are computed transposed, keys by queries, so that they feed the next products from
// registers. A block sums over all the query heads that share its keys.
template <class Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm) void efficient_key_value_kernel(
    const __grid_constant__ Arguments arguments,
    const __grid_constant__ typename Shape::User user) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Problem& problem = arguments.problem;
  const Work work = arguments.grid.work(problem, blockIdx.x);
  const Warp<Shape> warp;
  Sums<Shape> grad_key = {};
  Sums<Shape> grad_value = {};

  Pipeline<Shape> pipeline(arguments, work, warp);
  pipeline.for_each_tile([&](Step step, Stage<Shape> stage) {
    const StreamedTile<Shape> query = stage.tile(0);
    const StreamedTile<Shape> grad_out = stage.tile(1);
    Scores<Shape> weights, grad_scores;
    const Site<Shape> site{arguments, user, work, warp, step};
    differentiate_tile(weights, grad_scores, pipeline, stage, site);
    if constexpr (Shape::kSharesGradScores) store_grad_scores(grad_scores, site);
    const Weights<Shape> value_weights(weights, grad_out);
    const Weights<Shape> key_weights(grad_scores, query);
    add_weighted_rows(grad_value, warp, value_weights, grad_out);
    add_weighted_rows(grad_key, warp, key_weights, query);
  });

  const int first_key = work.sequence.key_begin;
  const Interval rows{first_key, first_key + key_capacity(problem, work.batch, work.sequence)};
  store_gradient(arguments.gradients.key, arguments.parts[0], rows, problem.head_dim, work, warp,
                 grad_key, problem.scale);
  store_gradient(arguments.gradients.value, arguments.parts[1], rows, problem.value_dim, work, warp,
                 grad_value, dropout_gain(problem.dropout.probability));
}

}  // namespace sdpa_ext::efficient
