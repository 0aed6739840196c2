// What happens to a warp's scores and their tangents between the products. A dot marks a tangent.
#pragma once

#include "device/score/mask_reader.cuh"
#include "device/sm90/tangent/arguments.h"
#include "device/tile/softmax.cuh"

namespace sdpa_ext::flash {

// Of the mods only the mask has a tangent. It matters in full blocks too, which no producer loads,
// so it comes straight from global memory. Returns the scale still pending.
template <class Variant, class Scores, class Site>
SDPA_DEVICE float complete_tangents(Scores& tangents, const Site& site, const Problem& moving) {
  if constexpr (Variant::kMask) {
    if (moving.has_mask() && site.sequence.key_length > 0) {
      using Reader = score::GlobalMaskReader<true>;
      using Place = score::OneHead<Site::kTransposed>;
      const Reader reader;
      const score::Site<typename Site::Element, Place, Reader, score::NoUser> own{
          site, moving,      site.sequence, site.batch, site.on_edge,
          true, site.blocks, reader,        site.user};
      reader.add_to(tangents, site.problem.scale, own);
      return 1.f;
    }
  }
  return site.problem.scale;
}

// A tile of the backward with the product rule applied to each line:
//
//   P  = exp(S - LSE)       Ṗ  = P (Ṡ - LṠE)
//   dS = P (dP - delta)     dṠ = P (dṖ - dėlta) + Ṗ (dP - delta)
//
// `Terms` is a QueryTerms, whose members are indexed by the lane's own queries.
template <class Variant, class Site, int kColumns>
struct DualBackward {
  Dual<tile::Fragment<kColumns>> weights;  // They start as the products of queries and keys,
  Dual<tile::Fragment<kColumns>> grad;     // and these as dP.

  template <class Terms>
  SDPA_DEVICE void recover_weights(const typename Variant::ScoreMod& mod, const Site& site,
                                   const Terms& terms) {
    float scale = site.problem.scale;
    mod.apply(weights.primal, scale, site, score::NoChain());
    weights.primal.for_each([&](float& x, int half, int slot) {
      const int query = Site::kTransposed ? slot : half;
      const float shifted = __fmul_rn(x, scale) - terms.shift[query];
      x = ptx::exp2(shifted * tile::kLog2E - terms.offset[query]);
    });
    Variant::MaskMod::hide(weights.primal, site, 0.f);
  }

  template <class Terms>
  SDPA_DEVICE void differentiate(const Site& site, const Problem& moving, const Terms& terms) {
    const float scale = complete_tangents<Variant>(weights.tangent, site, moving);
    weights.primal.for_each([&](float weight, int half, int slot) {
      const int query = Site::kTransposed ? slot : half;
      const float growth = weights.tangent(half, slot) * scale - terms.tangent_lse[query];
      const float pull = grad.primal(half, slot) - terms.delta[query];
      const float tangent_pull = grad.tangent(half, slot) - terms.tangent_delta[query];
      weights.tangent(half, slot) = weight * growth;
      grad.primal(half, slot) = weight * pull;
      grad.tangent(half, slot) = weight * (tangent_pull + growth * pull);
    });
  }
};

}  // namespace sdpa_ext::flash
