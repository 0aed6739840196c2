// The steps between two products that more than one pass takes.
#pragma once

#include "device/score/mask_reader.cuh"
#include "device/score/variants.cuh"
#include "device/sm80/efficient/pipeline.cuh"
#include "device/tile/dropout.cuh"

namespace sdpa_ext::efficient {

// Where a warp's scores lie in the problem.
template <class Shape>
struct Site {
  using Variant = typename Shape::Variant;
  using MaskReader = score::GlobalMaskReader<true>;
  using ForMods = score::Site<typename Shape::Element, score::OneHead<Shape::kTransposed>,
                              MaskReader, typename Shape::User>;
  using Stack = tile::Stack<Shape::kColumns, Shape::kStrips>;

  const Arguments& arguments;
  const typename Shape::User& user;
  const Work& work;
  Warp<Shape> warp;
  Step step;
  MaskReader reader;

  SDPA_DEVICE tile::Placement<Shape::kTransposed> place(int strip) const {
    return {work.first_row + warp.first_row() + 16 * strip, step.first_column()};
  }
  SDPA_DEVICE ForMods for_mods() const {
    return {
        {place(0), step.head},  arguments.problem, work.sequence, work.batch, step.is(Step::kEdge),
        step.is(Step::kMasked), arguments.blocks,  reader,        user};
  }

  // Whether the scores are all visible, and just the scaled products. With no branch in it,
  // the test is scheduled under the score product.
  SDPA_DEVICE bool is_plain() const {
    return !step.is(Step::kEdge | Step::kMasked) & Variant::ScoreMod::is_idle(for_mods());
  }

  // The score mod, and then the mask mod.
  template <class Chain>
  SDPA_DEVICE void apply_mods(Scores<Shape>& scores, float& scale, Chain chain) const {
    Stack stack{scores};
    typename Variant::ScoreMod mod;
    mod.prepare(for_mods());
    mod.apply(stack, scale, for_mods(), chain);
    Variant::MaskMod::hide(stack, for_mods(), -tile::kInfinity);
  }

  // Calls visit(strip) on each, unrolled.
  template <class Visitor>
  SDPA_DEVICE static void for_each_strip(Visitor visit) {
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) visit(strip);
  }
};

// The LSE and delta of the queries that a warp's scores belong to.
template <class Shape>
class WarpLseAndDelta {
 public:
  SDPA_DEVICE WarpLseAndDelta(Stage<Shape> stage, Warp<Shape> warp)
      : first_(stage.lse_delta() + (Shape::kTransposed ? 0 : warp.first_row())) {}

  SDPA_DEVICE const LseAndDelta& operator()(int strip, int half, int slot) const {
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
  const LseAndDelta* first_;
};

template <class Shape>
SDPA_DEVICE void differentiate_plainly(Scores<Shape>& scores, Scores<Shape>& gradients,
                                       WarpLseAndDelta<Shape> lse_delta, float scale) {
  const float factor = scale * tile::kLog2E;
  Site<Shape>::for_each_strip([&](int strip) {
    scores[strip].for_each([&](float& x, int half, int slot) {
      const LseAndDelta& query = lse_delta(strip, half, slot);
      x = ptx::exp2(fmaf(x, factor, -query.offset));
      gradients[strip](half, slot) = x * (gradients[strip](half, slot) - query.delta);
    });
  });
}

template <class Shape>
SDPA_DEVICE void differentiate_with_options(Scores<Shape>& scores, Scores<Shape>& gradients,
                                            WarpLseAndDelta<Shape> lse_delta,
                                            const Site<Shape>& site) {
  static_assert(Shape::kColumns <= 64);
  const Problem& problem = site.arguments.problem;
  const auto bit = [](int half, int slot) { return 1u << (2 * slot + half); };
  const auto for_each_score = [&](auto visit) {
    site.for_each_strip([&](int strip) {
      scores[strip].for_each([&](float& score, int half, int slot) {
        visit(score, gradients[strip](half, slot), lse_delta(strip, half, slot));
      });
    });
  };

  uint32_t dropped[Shape::kStrips] = {};
  if (Shape::Variant::drops(problem)) {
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
  for_each_score(
      [](float&, float& gradient, const LseAndDelta& query) { gradient -= query.delta; });

  // Only a mod with gradients of its own needs these two, which otherwise take no registers.
  Scores<Shape> products, grad_modded;
  site.for_each_strip([&](int strip) {
    products[strip] = scores[strip];
    grad_modded[strip] = gradients[strip];
  });

  float scale = problem.scale;
  site.apply_mods(scores, scale, [&](int row, int slot, float derivative) {
    // The mask is added last, so its gradient passes through no mod.
    if (Shape::kConfig.pass != Pass::MaskGradient) gradients[row / 2](row % 2, slot) *= derivative;
  });
  typename Site<Shape>::Stack stack{scores};
  if (scale != 1.f) score::apply_scale(stack, scale);

  // No weight exceeds 1, however differently a huge score was rounded in the forward.
  for_each_score([](float& score, float& gradient, const LseAndDelta& query) {
    const float exponent = fmaf(score - query.shift, tile::kLog2E, -query.offset);
    score = ptx::exp2(exponent > 0.f ? 0.f : exponent);
    gradient *= score;
  });

  if constexpr (Shape::kTransposed && Shape::Variant::ScoreMod::kHasGradients) {
    typename Site<Shape>::Stack inputs{products}, gradient{grad_modded};
    gradient.for_each([&](float& x, int row, int slot) { x *= stack(row, slot); });
    // The warps that divide a head dim all hold the same scores.
    if (site.warp.slice() == 0) {
      typename Shape::Variant::ScoreMod().add_gradients(inputs, gradient, site.for_mods());
    }
  }

  if (Shape::kTransposed && Shape::Variant::drops(problem)) {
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
  const Problem& problem = site.arguments.problem;
  score_product(weights, site.warp, pipeline.resident[0], stage.tile(0));
  score_product(gradients, site.warp, pipeline.resident[1], stage.tile(1));
  sum_over_slices(site.warp, weights, gradients);
  pipeline.look_ahead(stage);

  const WarpLseAndDelta<Shape> lse_delta(stage, site.warp);
  const bool plain = Shape::kConfig.pass != Pass::MaskGradient && !lse_delta.any_shift() &&
                     site.is_plain() && !Shape::Variant::drops(problem);
  if (plain) {
    differentiate_plainly(weights, gradients, lse_delta, problem.scale);
  } else {
    differentiate_with_options(weights, gradients, lse_delta, site);
  }
}

}  // namespace sdpa_ext::efficient
