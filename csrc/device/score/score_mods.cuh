// The built-in options that change scores.
#pragma once

#include "device/score/interface.cuh"

namespace sdpa_ext::score {

// softcap * tanh(score / softcap). Without kAnyCap, the cap must be a usual one.
template <bool kAnyCap>
struct Softcap : ScoreMod {
  SDPA_HOST_DEVICE static bool is_on(const Problem& problem) { return problem.softcap != 0.f; }
  SDPA_DEVICE static bool has_derivative(const Problem&) { return true; }

  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site& site, Chain chain) const {
    const float cap = site.problem.softcap;
    const auto with_tanh = [&](auto tanh_of) {
      scores.for_each([&](float& x, int row, int slot) {
        const float tanh = tanh_of(x);
        chain(row, slot, 1.f - tanh * tanh);
        x = __fmul_rn(cap, tanh);
      });
    };
    if (sizeof(typename Site::Element) == 4 || (kAnyCap && !is_usual_cap(cap))) {
      const float inverse = 1.f / cap;
      with_tanh([&](float x) { return tanhf(x * scale * inverse); });
    } else {
      // This is off by 2^-23 of the cap. tanh.approx is off by 2^-11, which would show in float16.
      const float factor = 2.f * tile::kLog2E * scale * ptx::reciprocal(cap);
      with_tanh(
          [&](float x) { return fmaf(-2.f, ptx::reciprocal(1.f + ptx::exp2(x * factor)), 1.f); });
    }
    scale = 1.f;
  }
};

// Applies a scale that cannot wait for the softmax: one that is not positive, or is extreme.
struct UnusualScale : ScoreMod {
  SDPA_HOST_DEVICE static bool is_on(const Problem& problem) { return !problem.scale_can_wait(); }

  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site&, Chain) const {
    apply_scale(scores, scale);
  }
};

// score - slope * |query + diagonal - key|
class Alibi : public ScoreMod {
 public:
  SDPA_HOST_DEVICE static bool is_on(const Problem& problem) {
    return problem.alibi_slopes != nullptr;
  }

  template <class Site>
  SDPA_DEVICE void prepare(const Site& site) {
#pragma unroll
    for (int row = 0; row < Site::kMostRows; ++row) {
      slopes_[row] = __ldg(site.problem.alibi_slopes + site.head(row));
      distances_[row] = site.query(row, 0) + site.sequence.diagonal - site.key(row, 0);
    }
  }

  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site&, Chain) const {
    // In 16 bits the slope is divided by the pending scale, which saves an operation a score.
    if constexpr (sizeof(typename Site::Element) == 4) apply_scale(scores, scale);
    const float inverse = ptx::reciprocal(scale);
    scores.for_each([&](float& x, int row, int slot) {
      const float along = tile::column_of_slot(slot) * (Site::kTransposed ? 1 : -1);
      x = fmaf(-slopes_[row] * inverse, fabsf(distances_[row] + along), x);
    });
  }

 private:
  float slopes_[4];
  float distances_[4];  // Of each row's first slot.
};

// Adds the mask tensor, through the kernel's reader. False counts as -inf.
struct AddMask : ScoreMod {
  template <class Site>
  SDPA_DEVICE static bool is_idle(const Site& site) {
    return !site.partial;
  }

  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site& site, Chain) const {
    if (is_idle(site)) return;
    site.mask.add_to(scores, scale, site);
    scale = 1.f;
  }
};

// Every built-in option, in the order of the formula in problem.h.
using AnyOptions =
    InOrder<Optional<Softcap<true>>, Optional<UnusualScale>, Optional<Alibi>, AddMask>;

}  // namespace sdpa_ext::score
