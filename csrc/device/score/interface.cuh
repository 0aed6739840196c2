// The interface through which every option reaches the scores, in every kernel and direction.
//
// A kernel multiplies queries by keys, and hands a warp's products to its variant's ScoreMod and
// then to its MaskMod. `scores` is a tile::Fragment or a tile::Stack: scores(row, slot) belongs to
// site.query(row, slot) and site.key(row, slot), which may lie past the sequence's ends.
#pragma once

#include "device/kv/block_map.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::score {

// Scores of one head. Transposed, their rows are keys.
template <bool kIsTransposed>
struct OneHead : tile::Placement<kIsTransposed> {
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kMostRows = 4;

  int only_head;

  SDPA_DEVICE int head(int) const { return only_head; }
};

struct UnknownTile {
  static constexpr int kQueries = kMaxLength;
  static constexpr int kKeys = kMaxLength;
};

// Where a warp's scores lie, and what a mod may read there. `Place` is OneHead or one like it.
// `Tile` has the sides of the region that `partial` describes.
template <class ElementType, class Place, class MaskReader, class User,
          class TileType = UnknownTile>
struct Site : Place {
  using Element = ElementType;
  using Tile = TileType;

  const Problem& problem;
  const Sequence& sequence;
  int batch;
  bool on_edge;  // Some of the scores lie outside the sequence's band.
  bool partial;  // The block source says that the mask matters here.
  const BlockMap& blocks;
  const MaskReader& mask;
  const User& user;
};

// The kernel parameter of a variant that has no code of the user's.
struct NoUser {};

// A ScoreMod derives from this, and defines
//
//   apply(scores, float& scale, site, chain)
//
// The true scores are `scores` times `scale`. A mod may leave that factor pending, so that the
// softmax folds it into its exponent, or apply it and set it to 1. One that does more than add to
// the true scores calls chain(row, slot, d new / d old) on each, and says so in `has_derivative`.
struct ScoreMod {
  static constexpr bool kHasGradients = false;

  SDPA_DEVICE static bool has_derivative(const Problem&) { return false; }

  // Whether `apply` would leave these scores as they are.
  template <class Site>
  SDPA_DEVICE static bool is_idle(const Site&) {
    return false;
  }

  // Runs while the tensor cores compute the scores, which hides the latency of its loads.
  template <class Site>
  SDPA_DEVICE void prepare(const Site&) {}

  // If kHasGradients: adds to the gradients of the tensors that it reads, given the products before
  // any mod and the gradient of the final scores.
  template <class Scores, class Site>
  SDPA_DEVICE void add_gradients(Scores&, Scores&, const Site&) const {}
};

// For a forward, which wants no derivative.
struct NoChain {
  SDPA_DEVICE void operator()(int, int, float) const {}
};

template <class Scores>
SDPA_DEVICE void apply_scale(Scores& scores, float& scale) {
  // No later addition may fuse with this, or two kernels could round one score differently.
  scores.for_each([&](float& x, int, int) { x = __fmul_rn(x, scale); });
  scale = 1.f;
}

// A mod that runs only if `Mod::is_on(problem)`, behind a branch that the whole grid takes or
// skips.
template <class Mod>
struct Optional : Mod {
  SDPA_DEVICE static bool has_derivative(const Problem& problem) {
    return Mod::has_derivative(problem) && Mod::is_on(problem);
  }
  template <class Site>
  SDPA_DEVICE static bool is_idle(const Site& site) {
    return !Mod::is_on(site.problem);
  }
  template <class Site>
  SDPA_DEVICE void prepare(const Site& site) {
    if (Mod::is_on(site.problem)) Mod::prepare(site);
  }
  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site& site, Chain chain) const {
    if (Mod::is_on(site.problem)) Mod::apply(scores, scale, site, chain);
  }
};

// Several mods, applied from left to right.
template <class... Mods>
struct InOrder : Mods... {
  static constexpr bool kHasGradients = (Mods::kHasGradients || ...);

  SDPA_DEVICE static bool has_derivative(const Problem& problem) {
    return (Mods::has_derivative(problem) || ...);
  }
  template <class Site>
  SDPA_DEVICE static bool is_idle(const Site& site) {
    return (true & ... & Mods::is_idle(site));
  }
  template <class Site>
  SDPA_DEVICE void prepare(const Site& site) {
    (Mods::prepare(site), ...);
  }
  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site& site, Chain chain) const {
    (Mods::apply(scores, scale, site, chain), ...);
  }
  template <class Scores, class Site>
  SDPA_DEVICE void add_gradients(Scores& products, Scores& gradient, const Site& site) const {
    (Mods::add_gradients(products, gradient, site), ...);
  }
};

// A MaskMod defines
//
//   static hide(scores, site, float hidden)
//
// which sets what may not be seen to `hidden`: -inf before a softmax, or 0 after one.

}  // namespace sdpa_ext::score
