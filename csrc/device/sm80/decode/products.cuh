// A decoding warp's share of the two products. Both classes have the same interface.
#pragma once

#include "device/sm80/decode/work.cuh"
#include "device/sm80/efficient/products.cuh"

namespace sdpa_ext::decode {

template <class Config>
using Tile = sm80::SharedTile<Config, Config::kKeys>;

// In 16 bits. Warps that have the same rows take turns at a tile's keys, a step each.
template <class Config>
class DirectProducts {
  using Element = typename Config::Element;
  static constexpr int kDim = Config::kDim;

 public:
  static constexpr int kStepKeys = 16;

  // Called before the first tile is loaded, and after.
  SDPA_DEVICE static void start_queries(const Problem&, const Work&) {}
  SDPA_DEVICE DirectProducts(const Problem& problem, const DecodePlan& plan, const Work& work)
      : warp_(threadIdx.x / 32), row_warps_(plan.row_warps) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [head, query] =
          work.row(problem, first_row() + tile::first_row_of_lane() + 8 * half);
      const int dim = query < work.sequence.query_length ? problem.head_dim : 0;
      const auto* pairs = reinterpret_cast<const uint32_t*>(
          problem.query.row<Element>(work.batch, head, work.sequence.query_begin + query) +
          tile::first_column_of_lane());
#pragma unroll
      for (int chunk = 0; chunk < kDim / 8; ++chunk) {
        queries_[chunk / 2][chunk % 2 * 2 + half] = 8 * chunk < dim ? __ldg(pairs + 4 * chunk) : 0;
      }
    }
  }

  SDPA_DEVICE int first_row() const { return warp_ % row_warps_ * DecodeTiling::kRowsPerWarp; }
  SDPA_DEVICE int first_step() const { return warp_ / row_warps_ * kStepKeys; }
  SDPA_DEVICE int step_stride() const { return Config::kWarps / row_warps_ * kStepKeys; }

  // queries * transpose(the keys from `step`)
  SDPA_DEVICE tile::Fragment<kStepKeys> scores(const Tile<Config>& keys, int step) const {
    tile::Fragment<kStepKeys> scores{};
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      const auto right = keys.transposed_right_operand(step, 0, 0, dim);
      sm80::multiply<Config>(scores.values, queries_[dim / 16], right.parts[0]);
    }
    return scores;
  }

  // out += weights * (the values from `step`)
  SDPA_DEVICE void add_weighted_rows(efficient::Sums<Config>& out,
                                     const tile::Fragment<kStepKeys>& weights,
                                     const Tile<Config>& values, int step) const {
    const auto left = tile::to_operand<Element>(weights);
#pragma unroll
    for (int dim = 0; dim < kDim; dim += 16) {
      const auto right = values.right_operand(step, 0, 0, dim);
      sm80::multiply<Config>(out[0].values + dim / 2, left.pairs, right.parts[0]);
    }
  }

 private:
  const int warp_;
  const int row_warps_;
  uint32_t queries_[kDim / 16][4];
};

// In float32, by the efficient forward's split products. A step is a whole tile.
template <class Config>
class SplitProducts {
 public:
  static constexpr int kStepKeys = Config::kKeys;

  SDPA_DEVICE static void start_queries(const Problem& problem, const Work& work) {
    const int rows = work.sequence.query_length > 0 ? work.rows : 0;
    sm80::SharedTile<Config, Config::kRows>(0).fetch(Queries{problem, work, rows, problem.head_dim},
                                                     0);
    ptx::commit_copies();
  }
  SDPA_DEVICE SplitProducts(const Problem&, const DecodePlan&, const Work&) : queries_(warp_, 0) {
    ptx::wait_for_copies<Config::kStages - 1>();
    queries_.tile.prepare();
  }

  SDPA_DEVICE int first_row() const { return warp_.first_row(); }
  SDPA_DEVICE int first_step() const { return 0; }
  SDPA_DEVICE int step_stride() const { return kStepKeys; }

  SDPA_DEVICE tile::Fragment<kStepKeys> scores(const Tile<Config>& keys, int) const {
    efficient::Scores<Config> scores;
    efficient::score_product(scores, warp_, queries_, keys);
    efficient::sum_over_slices(warp_, scores);
    return scores[0];
  }

  SDPA_DEVICE void add_weighted_rows(efficient::Sums<Config>& out,
                                     const tile::Fragment<kStepKeys>& weights,
                                     const Tile<Config>& values, int) const {
    efficient::add_weighted_rows(out, warp_, efficient::Weights<Config>({weights}, values), values);
  }

 private:
  // A query that its sequence lacks repeats the last.
  struct Queries {
    const Problem& problem;
    const Work& work;
    int length;
    int dim;

    SDPA_DEVICE const char* row(int index) const {
      const auto [head, query] = work.row(problem, index);
      const int position =
          work.sequence.query_begin + lesser(query, work.sequence.query_length - 1);
      return reinterpret_cast<const char*>(problem.query.row<float>(work.batch, head, position));
    }
  };

  const efficient::Warp<Config> warp_{};
  const efficient::Resident<Config> queries_;
};

template <class Config>
using Products = Conditional<Config::kSplit, SplitProducts<Config>, DirectProducts<Config>>;

}  // namespace sdpa_ext::decode
