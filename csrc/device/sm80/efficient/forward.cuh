// The forward pass: queries stay, and keys and values stream past an online softmax.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm80/efficient/weights.cuh"
#include "device/tile/softmax.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::efficient {

// Writes a lane's row. The whole warp calls it.
template <class Shape>
SDPA_DEVICE void store_output(const Arguments& arguments, const Work& work, Warp<Shape> warp,
                              const tile::Fragment<Shape::kSliceDim>& sums, int query, int half,
                              tile::RowResult result) {
  using Element = typename Shape::Element;
  const Problem& problem = arguments.problem;
  const Outputs& outputs = arguments.outputs;
  const bool exists = query < work.sequence.query_length;
  const bool has_statistics = exists && warp.slice() == 0 && tile::first_column_of_lane() == 0;
  const int columns = problem.value_dim - warp.first_dim();
  const float gain = result.gain * dropout_gain(problem.dropout.probability);
  if (gridDim.y > 1) {
    const SplitResults& results = arguments.split_results;
    const int64_t index = results.index(problem, work.batch, work.head, query, blockIdx.y);
    float* mean = results.means + index * problem.value_dim + warp.first_dim();
    tile::store_row(exists ? mean : nullptr, columns, sums, half, gain);
    if (has_statistics) results.statistics[index] = result.statistics;
    return;
  }
  const int row = work.sequence.query_begin + query;
  Element* out = outputs.out.row<Element>(work.batch, work.head, row) + warp.first_dim();
  tile::store_row(exists ? out : nullptr, columns, sums, half, gain);
  if (has_statistics) {
    const int64_t index = problem.row_index(work.batch, work.head, row);
    outputs.lse[index] = result.lse();
    outputs.statistics[index] = result.statistics;
  }
}

template <class Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSm) void efficient_forward_kernel(
    const __grid_constant__ Arguments arguments,
    const __grid_constant__ typename Shape::User user) {
  if (gridDim.y > 1) ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  const Problem& problem = arguments.problem;
  const Work work = arguments.grid.work(problem, blockIdx.x);
  auto& stream =
      *reinterpret_cast<DropoutStream*>(shared_memory() + Shape::kConfig.dropout_offset());
  const auto find_stream = [&] {  // The first tile's barrier publishes it.
    if (!Shape::Variant::drops(problem) || threadIdx.x != 0) return;
    stream = forward_state(problem.dropout, /*saves=*/(blockIdx.x | blockIdx.y) == 0)
                 .stream(problem.dropout, work.batch, work.head);
  };
  if (work.first_row >= work.sequence.query_length) return find_stream();
  const Warp<Shape> warp;
  tile::OnlineSoftmax<typename Shape::Element> softmax[Shape::kStrips];
  Sums<Shape> sums = {};

  Pipeline<Shape> pipeline(arguments, work, warp);
  pipeline.for_each_tile(find_stream, [&](Step step, Stage<Shape> stage) {
    const Site<Shape> site{arguments, user, work, warp, step};
    Scores<Shape> scores;
    score_product(scores, warp, pipeline.resident[0], stage.tile(0));
    sum_over_slices(warp, scores);
    pipeline.look_ahead(stage);
    float scale = problem.scale;
    if (!site.is_plain()) site.apply_mods(scores, scale, score::NoChain());
    site.for_each_strip([&](int strip) {
      const auto tile =
          softmax[strip].template advance<Shape::Variant::kExactMaximum>(scores[strip], scale);
      if (tile.moved) sums[strip].scale_rows(tile.correction);
    });
    if (Shape::Variant::drops(problem)) {
      const uint32_t threshold = dropout_threshold(problem.dropout.probability);
      site.for_each_strip([&](int strip) {
        tile::drop_weights(scores[strip], site.place(strip), stream, threshold);
      });
    }
    add_weighted_rows(sums, warp, Weights<Shape>(scores, stage.tile(1)), stage.tile(1));
  });

  const bool has_sink = problem.sinks != nullptr && gridDim.y == 1;  // Or the merge adds it.
  const float sink = has_sink ? problem.sinks[work.head] : -tile::kInfinity;
#pragma unroll
  for (int eighth = 0; eighth < Shape::kWarpRows / 8; ++eighth) {
    const int query = work.first_row + warp.first_row() + 8 * eighth + tile::first_row_of_lane();
    store_output(arguments, work, warp, sums[eighth / 2], query, eighth % 2,
                 softmax[eighth / 2].finish(eighth % 2, sink));
  }
}

}  // namespace sdpa_ext::efficient
