// Takes a warp's fragment of dS out of the backward as its share of the mask's gradient.
#pragma once

#include "cuda/flash/backward_layout.cuh"

namespace sdpa_ext::flash {

// A mask that all queries share needs only each key's total.
template <int kQueries>
SDPA_DEVICE void scatter_key_totals(float* sums, const ScoreTensor& gradient,
                                    tile::Fragment<kQueries>& grad_scores,
                                    tile::Placement<true> place, const BackwardWork& work,
                                    int head) {
  float totals[2] = {0.f, 0.f};
  grad_scores.for_each([&](float& x, int half, int) { totals[half] += x; });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = tile::quad_sum(totals[half]);
    if (tile::lane() % 4 == 0 && place.row(half) < work.sequence.key_length) {
      atomicAdd(sums + gradient.offset(work.batch, head, 0, place.row(half)), total);
    }
  }
}

template <class Element, class Variant, int kQueries>
SDPA_DEVICE void emit_mask_gradient(const BackwardArguments& arguments,
                                    tile::Fragment<kQueries>& grad_scores,
                                    tile::Placement<true> place, const BackwardWork& work,
                                    int head) {
  const MaskGradient& plan = arguments.mask_gradient;
  const ScoreTensor& gradient = arguments.gradients.mask;
  const int first_key = place.first_row;
  const int first_query = place.first_column;
  if (plan.route == MaskGradientRoute::None || plan.route == MaskGradientRoute::Rows) return;
  if (plan.route == MaskGradientRoute::Tiles) {
    if (first_key / 16 >= plan.sum_chunks) return;
    const int block =
        work.batch * plan.batch_stride + head * plan.head_stride + first_query / kQueries;
    const int64_t index = sum_index(block, plan.sum_chunks, first_key / 16, kQueries, 0);
    add_from_registers(reinterpret_cast<float4*>(plan.sums) + index, grad_scores);
  } else if constexpr (Variant::kEverything) {
    const auto for_each = [&](auto visit) {
      tile::for_each_in(gradient, grad_scores, place, work.sequence, work.batch, head, visit);
    };
    if (plan.route == MaskGradientRoute::Scatter && gradient.query_stride == 0) {
      scatter_key_totals(plan.sums, gradient, grad_scores, place, work, head);
    } else if (plan.route == MaskGradientRoute::Scatter) {
      for_each([&](float x, int64_t at) { atomicAdd(plan.sums + at, x); });
    } else if (gradient.dtype == DType::Float32) {
      for_each([&](float x, int64_t at) { static_cast<float*>(gradient.data)[at] = x; });
    } else {
      for_each([&](float x, int64_t at) { static_cast<Element*>(gradient.data)[at] = Element(x); });
    }
  }
}

}  // namespace sdpa_ext::flash
