// The forward-only variants, for attention to a KV cache.
#pragma once

#include "device/score/mask_reader.cuh"
#include "device/score/variants.cuh"

namespace sdpa_ext::score {

// Leaves no scale pending, so that a score has the same bits with and without a mask of zeros.
struct Scale : UnusualScale {};

// Adds any mask straight from global memory, in a kernel with packed heads.
struct AddMaskInPlace : ScoreMod {
  SDPA_HOST_DEVICE static bool is_on(const Problem& problem) { return problem.has_mask(); }

  template <class Scores, class Site, class Chain>
  SDPA_DEVICE void apply(Scores& scores, float& scale, const Site& site, Chain) const {
    if (site.sequence.key_length == 0) return;  // The reader needs a key to fall back on.
    GlobalMaskReader<false>().add_to(scores, scale, site);
    scale = 1.f;
    if (site.first_column >= site.key_origin) return;
    // The tile before the origin is loaded whole, but the keys from there on are the next one's.
    scores.for_each([&](float& x, int row, int slot) {
      if (site.key(row, slot) >= site.key_origin) x = -tile::kInfinity;
    });
  }
};

}  // namespace sdpa_ext::score

namespace sdpa_ext::variant {

// Of the sm_80 kernels. A paged problem has no mask.
struct Paged : General {
  using Keys = kv::PagedKeys;
};

// The rest are the flash forward's. Their tiles pack heads, and their work is planned on the
// device.
struct Packed : Plain {
  using Keys = kv::AnyKeys;
  static constexpr bool kPacksHeads = true;
  static constexpr bool kTakesBits = false;
};

// No step's arithmetic on a row depends on the warp's other rows.
struct Invariant : Packed {
  using ScoreMod = score::Scale;
  static constexpr bool kExactMaximum = true;
};

// Every option but dropout. With none on, it has the bits of Invariant.
struct PackedGeneral : Invariant {
  using ScoreMod =
      score::InOrder<score::Optional<score::Softcap<true>>, score::Optional<score::UnusualScale>,
                     score::Optional<score::Alibi>, score::Optional<score::AddMaskInPlace>,
                     score::Scale>;
};

// In these two the values are read from the keys' tile.
struct Latent : Packed {
  static constexpr bool kValueInKey = true;
};

struct LatentGeneral : PackedGeneral {
  static constexpr bool kValueInKey = true;
};

}  // namespace sdpa_ext::variant
