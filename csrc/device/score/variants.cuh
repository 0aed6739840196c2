// A variant is the set of policies that a kernel is compiled with. The tuning tables name these.
//
// Windows, key lengths, ragged batches and sinks cost a main loop nothing, so all serve them.
#pragma once

#include "device/kv/block_source.h"
#include "device/kv/key_source.cuh"
#include "device/score/mask_mods.cuh"
#include "device/score/score_mods.cuh"

namespace sdpa_ext::variant {

struct Plain {
  using ScoreMod = score::InOrder<>;
  using MaskMod = score::Band;
  using Blocks = kv::BandBlocks;
  using Keys = kv::ContiguousKeys;
  using User = score::NoUser;

  static constexpr bool kOnlyAdds = true;    // To the scaled scores, so that the derivative is 1.
  static constexpr bool kTakesBits = false;  // A bool mask or a mask mod, as MaskBits.
  static constexpr bool kMask = false;       // Reads a mask tensor in the query's dtype,
  static constexpr bool kAnyMask = false;    // or of any dtype and layout.
  static constexpr bool kDropout = false;
  static constexpr bool kLastKeysFirst = false;  // In the flash forward.
  static constexpr bool kExactMaximum = false;   // A row's saved shift is its largest score.
  static constexpr bool kPacksHeads = false;     // These two are for kv/variants.cuh.
  static constexpr bool kValueInKey = false;
  // Whether a backward must treat the end of the queries as an edge. Otherwise the zeros that pad a
  // tile are known to give finite scores.
  static constexpr bool kHidesPadding = false;

  SDPA_DEVICE static bool drops(const Problem&) { return false; }
};

// Under causality a row's largest scores are its last, and the softmax is fastest if they lead.
struct Alibi : Plain {
  using ScoreMod = score::Alibi;
  static constexpr bool kLastKeysFirst = true;
};

struct Softcap : Plain {
  using ScoreMod = score::Softcap<false>;
  static constexpr bool kOnlyAdds = false;
};

// Plain would be 2% slower if it could take them too.
struct Bits : Plain {
  using Blocks = kv::ScannedBlocks;
  static constexpr bool kTakesBits = true;
};

struct Bias : Bits {
  using ScoreMod = score::AddMask;
  static constexpr bool kMask = true;
};

// It is a variant because a branch round dropout costs registers even when it is not taken.
struct Dropout : Bias {
  static constexpr bool kDropout = true;

  SDPA_DEVICE static bool drops(const Problem&) { return true; }
};

// Serves every problem.
struct General : Dropout {
  using ScoreMod = score::AnyOptions;
  static constexpr bool kOnlyAdds = false;
  static constexpr bool kTakesBits = false;
  static constexpr bool kAnyMask = true;

  SDPA_DEVICE static bool drops(const Problem& problem) { return problem.has_dropout(); }
};

}  // namespace sdpa_ext::variant
