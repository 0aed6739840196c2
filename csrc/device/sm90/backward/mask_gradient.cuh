// Takes a warp's fragment of dS out of the backward as its share of the mask's gradient.
#pragma once

#include "device/sm90/backward/layout.cuh"
#include "device/tile/score_tensor.cuh"

namespace sdpa_ext::flash {

// A mask that all queries share needs only each key's total.
template <int kQueries>
SDPA_DEVICE void scatter_key_totals(float* accumulator, const ScoreTensor& gradient,
                                    tile::Fragment<kQueries>& grad_scores,
                                    tile::Placement<true> place, const BackwardWork& work,
                                    int head) {
  float totals[2] = {0.f, 0.f};
  grad_scores.for_each([&](float& x, int half, int) { totals[half] += x; });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = tile::quad_sum(totals[half]);
    if (tile::lane() % 4 == 0 && place.row(half) < work.sequence.key_length) {
      atomicAdd(accumulator + gradient.offset(work.batch, head, 0, place.row(half)), total);
    }
  }
}

template <class Config>
class MaskGradientWriter {
  using Element = typename Config::Element;
  static constexpr int kQueries = Config::kQueries;
  using Scores = tile::Fragment<kQueries>;
  // Where registers are to spare, steps in a row that add to the same tile are summed there first.
  static constexpr bool kHolds = Config::kBlocks > 1 && Config::kHeadDim <= 32;

 public:
  SDPA_DEVICE explicit MaskGradientWriter(const BackwardArguments& arguments)
      : plan_(arguments.mask_gradient), gradient_(arguments.gradients.mask) {}

  SDPA_DEVICE void write(Scores& grad_scores, tile::Placement<true> place, const BackwardWork& work,
                         int head) {
    if (plan_.route == MaskGradientRoute::None || plan_.route == MaskGradientRoute::Rows) return;
    if (plan_.route == MaskGradientRoute::Tiles) {
      const int chunk = place.first_row / 16;
      if (chunk >= plan_.chunks) return;
      const int block = work.batch * plan_.batch_stride + head * plan_.head_stride +
                        place.first_column / kQueries;
      add(grad_scores, reinterpret_cast<float4*>(plan_.accumulator) +
                           accumulator_index(block, plan_.chunks, chunk, kQueries, 0));
    } else if constexpr (Config::Variant::kAnyMask) {
      write_elements(grad_scores, place, work, head);
    }
  }

  // Must follow the last `write`.
  SDPA_DEVICE void flush() const {
    if (kHolds && held_for_ != nullptr) add_from_registers(held_for_, held_);
  }

 private:
  SDPA_DEVICE void add(const Scores& grad_scores, float4* target) {
    if constexpr (kHolds) {
      if (target != held_for_) {
        flush();
        held_.fill(0.f);
        held_for_ = target;
      }
      held_.for_each([&](float& x, int half, int slot) { x += grad_scores(half, slot); });
    } else {
      add_from_registers(target, grad_scores);
    }
  }

  SDPA_DEVICE void write_elements(Scores& grad_scores, tile::Placement<true> place,
                                  const BackwardWork& work, int head) const {
    const auto for_each = [&](auto visit) {
      tile::for_each_in(gradient_, grad_scores, place, work.sequence, work.batch, head, visit);
    };
    if (plan_.route == MaskGradientRoute::Scatter && gradient_.query_stride == 0) {
      scatter_key_totals(plan_.accumulator, gradient_, grad_scores, place, work, head);
    } else if (plan_.route == MaskGradientRoute::Scatter) {
      for_each([&](float x, int64_t at) { atomicAdd(plan_.accumulator + at, x); });
    } else if (gradient_.dtype == DType::Float32) {
      for_each([&](float x, int64_t at) { static_cast<float*>(gradient_.data)[at] = x; });
    } else {
      for_each(
          [&](float x, int64_t at) { static_cast<Element*>(gradient_.data)[at] = Element(x); });
    }
  }

  const MaskGradient& plan_;
  const ScoreTensor& gradient_;
  Scores held_;
  float4* held_for_ = nullptr;
};

}  // namespace sdpa_ext::flash
