// A user's score_mod and mask_mod, on the interface that the built-in options use. `User` is the
// struct that jit/emitter.h writes, so these are only ever compiled at run time.
#pragma once

#include "device/ptx/reduction.cuh"
#include "device/score/mod_operations.cuh"
#include "device/score/variants.cuh"

namespace sdpa_ext::score {

// Adds to float32 gradients in global memory. A run of addends for one address, as a table indexed
// by query - key gives along a diagonal, costs one atomic.
class GradientRuns {
 public:
  // Before each score's addends, which come in the same order for all.
  SDPA_DEVICE void next_score() { load_ = 0; }

  SDPA_DEVICE void add(float* address, float addend) {
    if (load_ == kMostLoads) return flush({address, addend});
    Run& run = runs_[load_++];
    const bool goes_on = address == run.address;
    if (!goes_on) flush(run);
    run = {address, goes_on ? run.sum + addend : addend};
  }

  SDPA_DEVICE void finish() {
#pragma unroll
    for (const Run& run : runs_) flush(run);
  }

 private:
  static constexpr int kMostLoads = 4;

  struct Run {
    float* address = nullptr;
    float sum = 0.f;
  };

  SDPA_DEVICE static void flush(const Run& run) { ptx::add_unless_zero(run.address, run.sum); }

  Run runs_[kMostLoads];
  int load_ = 0;
};

template <class User>
struct UserScore : ScoreMod {
  static constexpr bool kHasGradients = User::kHasCapturedGradients;

  SDPA_DEVICE static bool has_derivative(const Problem&) { return !User::kHasUnitDerivative; }

  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site& site, Chain chain) const {
    apply_scale(scores, scale);
    scores.for_each([&](float& x, int row, int slot) {
      const int head = site.head(row), query = site.query(row, slot), key = site.key(row, slot);
      if constexpr (!User::kHasUnitDerivative) {
        // Where a score is hidden this may be infinite or NaN, and must still multiply to 0.
        const float derivative = site.user.derivative(x, site.batch, head, query, key);
        chain(row, slot, fabsf(derivative) < tile::kInfinity ? derivative : 0.f);
      }
      x = site.user.score(x, site.batch, head, query, key);
    });
  }

  template <class Scores, class Site>
  SDPA_DEVICE void add_gradients(Scores& products, Scores& gradient, const Site& site) const {
    if constexpr (kHasGradients) {
      // A tile's worth of long gradients takes minutes to compile, so their loop stays rolled, and
      // these go through local memory.
      float inputs[Scores::kSlots][Scores::kRows], grads[Scores::kSlots][Scores::kRows];
      gradient.for_each([&](float& x, int row, int slot) {
        inputs[slot][row] = __fmul_rn(products(row, slot), site.problem.scale);
        grads[slot][row] = x;
      });
      GradientRuns runs;
#pragma unroll(User::kHasShortGradients ? Scores::kSlots : 1)
      for (int first = 0; first < Scores::kSlots; ++first) {
#pragma unroll
        for (int row = 0; row < Scores::kRows; ++row) {
          const int slot = (first + 2 * row) % Scores::kSlots;  // Eight down is eight along.
          runs.next_score();
          site.user.captured_gradients(
              inputs[slot][row], grads[slot][row], site.batch, site.head(row),
              site.query(row, slot), site.key(row, slot),
              [&](float* address, float addend) { runs.add(address, addend); });
        }
      }
      runs.finish();
    }
  }
};

// A tile may span several of a BlockMask's blocks, so each score follows its own: it is hidden in
// an empty block, and seen in a full one whatever the mask_mod says.
template <int kBlockQueries, int kBlockKeys>
class UserMask {
 public:
  template <class Scores, class Site>
  SDPA_DEVICE static void hide(Scores& scores, const Site& site, float hidden) {
    if (site.partial) {
      scores.for_each([&](float& x, int row, int slot) {
        const int coverage = coverage_at<Scores>(site, row, slot);
        const bool visible = site.user.visible(site.batch, site.head(row), site.query(row, slot),
                                               site.key(row, slot));
        if (!((coverage == kFull) | ((coverage == kPartial) & visible))) x = hidden;
      });
    }
    Band::hide(scores, site, hidden);
  }

 private:
  // A tile inside one block needs no lookup. Where a lane's rows or columns all lie in one block,
  // their lookups are one.
  template <class Scores, class Site>
  SDPA_DEVICE static int coverage_at(const Site& site, int row, int slot) {
    using Tile = typename Site::Tile;
    if (kBlockQueries % Tile::kQueries == 0 && kBlockKeys % Tile::kKeys == 0) return kPartial;
    if ((Site::kTransposed ? kBlockKeys : kBlockQueries) % (8 * Scores::kRows) == 0) row = 0;
    if ((Site::kTransposed ? kBlockQueries : kBlockKeys) % (4 * Scores::kSlots) == 0) slot = 0;
    const uint32_t query = lesser(site.query(row, slot), site.sequence.query_length - 1);
    const uint32_t key = lesser(site.key(row, slot), site.sequence.key_length - 1);
    return site.blocks.at(site.batch, site.head(row), query / kBlockQueries, key / kBlockKeys);
  }
};

}  // namespace sdpa_ext::score

namespace sdpa_ext::variant {

// Block sides of 0 mean that there is no mask. kScales applies a scale that cannot wait.
template <class UserMod, int kBlockQueries, int kBlockKeys, bool kScales, bool kWantsMaximum>
struct WithUserMod : Plain {
  static constexpr bool kMasks = kBlockQueries > 0;

  using User = UserMod;
  using ScoreMod =
      Conditional<User::kChangesScores || kScales, score::UserScore<User>, Plain::ScoreMod>;
  using MaskMod = Conditional<kMasks, score::UserMask<kBlockQueries, kBlockKeys>, Plain::MaskMod>;
  using Blocks = Conditional<kMasks, kv::MappedBlocks<kBlockQueries, kBlockKeys>, Plain::Blocks>;

  static constexpr bool kOnlyAdds = User::kHasUnitDerivative;
  static constexpr bool kLastKeysFirst = User::kChangesScores;  // Most favour near keys.
  static constexpr bool kExactMaximum = kWantsMaximum;
  static constexpr bool kHidesPadding = User::kChangesScores;
};

}  // namespace sdpa_ext::variant
