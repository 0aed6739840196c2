// The steps between two products that more than one pass takes. Every option sits behind a branch
// that the whole warp takes or skips, so one kernel serves them all.
#pragma once

#include "cuda/efficient/pipeline.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/mask.cuh"
#include "cuda/tile/scores.cuh"

namespace sdpa_ext::cuda::efficient {

// Where a warp's scores lie in the problem.
template <class Shape>
struct Site {
  const Problem& problem;
  const Work& work;
  Warp<Shape> warp;
  Step step;

  SDPA_DEVICE tile::Placement<Shape::kTransposed> place(int strip) const {
    return {work.first_row + warp.first_row() + 16 * strip, step.first_column()};
  }

  // Whether the scores are just the scaled products, wherever they are visible.
  SDPA_DEVICE bool only_scales() const {
    return !step.is(Step::kMasked) && problem.softcap == 0.f && problem.alibi_slopes == nullptr;
  }

  // Calls visit(strip) on each, unrolled.
  template <class Visitor>
  SDPA_DEVICE static void for_each_strip(Visitor visit) {
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) visit(strip);
  }
};

template <class Shape>
SDPA_DEVICE void scale_and_cap(Scores<Shape>& scores, const Problem& problem) {
#pragma unroll
  for (auto& strip : scores) {
    tile::scale_and_cap<typename Shape::Element>(strip, problem.scale, problem.softcap);
  }
}

template <class Shape>
SDPA_DEVICE void bias_and_hide(Scores<Shape>& scores, const Site<Shape>& site) {
  const Problem& problem = site.problem;
  const Sequence& sequence = site.work.sequence;
  if (problem.alibi_slopes != nullptr) {
    const float slope = problem.alibi_slopes[site.step.head];
    site.for_each_strip([&](int strip) {
      tile::add_alibi(scores[strip], site.place(strip), slope, sequence.diagonal);
    });
  }
  if (site.step.is(Step::kMasked)) {
    tile::add_mask<typename Shape::Element>(scores, site.place(0), problem.mask, sequence,
                                            site.work.batch, site.step.head);
  }
  if (site.step.is(Step::kEdge)) {
    site.for_each_strip(
        [&](int strip) { tile::hide_invisible(scores[strip], site.place(strip), sequence); });
  }
}

// The terms of the queries that a warp's scores belong to.
template <class Shape>
class WarpTerms {
 public:
  SDPA_DEVICE WarpTerms(Stage<Shape> stage, Warp<Shape> warp)
      : first_(stage.terms() + (Shape::kTransposed ? 0 : warp.first_row())) {}

  SDPA_DEVICE const QueryTerms& operator()(int strip, int half, int slot) const {
    return Shape::kTransposed ? first_[tile::first_column_of_lane() + tile::column_of_slot(slot)]
                              : first_[tile::first_row_of_lane() + 16 * strip + 8 * half];
  }

  SDPA_DEVICE bool any_shift() const {
    constexpr int kQueries = Shape::kTransposed ? Shape::kColumns : Shape::kWarpRows;
    bool found = false;
#pragma unroll
    for (int query = 0; query < kQueries; query += 32) {
      found |= first_[(query + tile::lane()) % kQueries].shift != 0.f;
    }
    return __any_sync(tile::kWholeWarp, found);
  }

 private:
  const QueryTerms* first_;
};

template <class Shape>
SDPA_DEVICE void differentiate_plainly(Scores<Shape>& scores, Scores<Shape>& gradients,
                                       WarpTerms<Shape> terms, float scale) {
  const float factor = scale * tile::kLog2E;
  Site<Shape>::for_each_strip([&](int strip) {
    scores[strip].for_each([&](float& x, int half, int slot) {
      const QueryTerms& query = terms(strip, half, slot);
      x = ptx::exp2(fmaf(x, factor, -query.offset));
      gradients[strip](half, slot) = x * (gradients[strip](half, slot) - query.delta);
    });
  });
}

template <class Shape>
SDPA_DEVICE void differentiate_with_options(Scores<Shape>& scores, Scores<Shape>& gradients,
                                            WarpTerms<Shape> terms, const Site<Shape>& site) {
  static_assert(Shape::kColumns <= 64);
  const Problem& problem = site.problem;
  const auto bit = [](int half, int slot) { return 1u << (2 * slot + half); };
  const auto for_each_score = [&](auto visit) {
    site.for_each_strip([&](int strip) {
      scores[strip].for_each([&](float& score, int half, int slot) {
        visit(score, gradients[strip](half, slot), terms(strip, half, slot));
      });
    });
  };

  uint32_t dropped[Shape::kStrips] = {};
  if (problem.has_dropout()) {
    const DropoutStream stream = dropout_stream(problem.dropout, site.work.batch, site.step.head);
    const uint32_t threshold = dropout_threshold(problem.dropout.probability);
    const float gain = dropout_gain(problem.dropout.probability);
    site.for_each_strip([&](int strip) {
      tile::for_each_dropout<Shape::kColumns>(site.place(strip), stream, threshold,
                                              [&](bool kept, int half, int slot) {
                                                gradients[strip](half, slot) *= kept ? gain : 0.f;
                                                if (!kept) dropped[strip] |= bit(half, slot);
                                              });
    });
  }
  for_each_score([](float&, float& gradient, const QueryTerms& query) { gradient -= query.delta; });

  scale_and_cap<Shape>(scores, problem);
  // The mask is added after the cap, so its gradient does not pass through it.
  if (Shape::kConfig.pass != Pass::MaskGradient && problem.softcap != 0.f) {
    for_each_score([&](float& score, float& gradient, const QueryTerms&) {
      gradient *= tile::cap_derivative(score, problem.softcap);
    });
  }
  bias_and_hide(scores, site);

  // No weight exceeds 1, however differently a huge score was rounded in the forward.
  for_each_score([](float& score, float& gradient, const QueryTerms& query) {
    const float exponent = fmaf(score - query.shift, tile::kLog2E, -query.offset);
    score = ptx::exp2(exponent > 0.f ? 0.f : exponent);
    gradient *= score;
  });

  if (Shape::kTransposed && problem.has_dropout()) {
    site.for_each_strip([&](int strip) {
      scores[strip].for_each([&](float& x, int half, int slot) {
        if (dropped[strip] & bit(half, slot)) x = 0.f;
      });
    });
  }
}

// Recomputes a tile for a backward. `weights` receives the softmax's weights, those that were
// dropped being zero in a transposed pass, and `gradients` the scores' gradients before the scale.
template <class Shape>
SDPA_DEVICE void differentiate_tile(Scores<Shape>& weights, Scores<Shape>& gradients,
                                    Pipeline<Shape>& pipeline, Stage<Shape> stage,
                                    const Site<Shape>& site) {
  const Problem& problem = site.problem;
  score_product(weights, site.warp, pipeline.resident[0], stage.tile(0));
  score_product(gradients, site.warp, pipeline.resident[1], stage.tile(1));
  sum_over_slices(site.warp, weights, gradients);
  pipeline.look_ahead(stage);

  const WarpTerms<Shape> terms(stage, site.warp);
  const bool plain = Shape::kConfig.pass != Pass::MaskGradient && !terms.any_shift() &&
                     site.only_scales() && !site.step.is(Step::kEdge) && !problem.has_dropout();
  if (plain) {
    differentiate_plainly(weights, gradients, terms, problem.scale);
  } else {
    differentiate_with_options(weights, gradients, terms, site);
  }
}

}  // namespace sdpa_ext::cuda::efficient
