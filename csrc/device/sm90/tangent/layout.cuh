// The compile-time configurations of the kernels that carry tangents: the forward's and the
// backward's, with dual tiles.
#pragma once

#include "device/sm90/backward/layout.cuh"
#include "device/sm90/forward/layout.cuh"
#include "device/sm90/tangent/dual_tile.cuh"
#include "device/sm90/tangent/tile.h"

namespace sdpa_ext::variant {

// Any mask and scale, and every option that only adds to the scores.
struct Additive : Bias {
  using ScoreMod = score::InOrder<score::Optional<score::UnusualScale>,
                                  score::Optional<score::Alibi>, score::AddMask>;
  static constexpr bool kTakesBits = false;
  static constexpr bool kAnyMask = true;
};

}  // namespace sdpa_ext::variant

namespace sdpa_ext::flash {

// A tile as a row of the tuning table, for either direction.
template <int kDim, TangentTile kTile>
struct TangentTuning {
  static constexpr int kHeadDim = kDim;
  static constexpr int kValueDim = kDim;
  static constexpr int kQueries = kTile.queries;
  static constexpr int kKeys = kTile.keys;
  static constexpr int kStages = kTile.stages;
  static constexpr int kMaskStages = 2;
  static constexpr bool kLeanProducer = false;

  static constexpr int kQueryStages = kTile.own_stages;
  static constexpr bool kQueryInRegisters = false;
  static constexpr bool kLags = true;

  static constexpr int kGradStages = kTile.stages;
  static constexpr int kKeyStages = kTile.own_stages;
  static constexpr int kValueStages = kTile.own_stages;
  static constexpr int kPasses = 1;
  static constexpr int kStaging = 0;
  static constexpr int kProcessDepth = 0;
  static constexpr int kDqKeys = 0;
};

template <class Primal>
struct WithTangents : Primal {
  static_assert(Primal::Variant::kOnlyAdds && !Primal::Variant::kDropout);
  using QueryTile = DualTile<typename Primal::QueryTile>;
  using KeyTile = DualTile<typename Primal::KeyTile>;
  using ValueTile = DualTile<typename Primal::ValueTile>;
};

template <class Element, class Variant, class Tuning>
struct JvpConfig : WithTangents<ForwardConfig<Element, Variant, Tuning>> {
  using Arguments = JvpArguments;

  static constexpr int shared_bytes() { return sizeof(ForwardShared<JvpConfig>); }
};

template <class Element, class Variant, class Tuning>
struct HvpQueryConfig : WithTangents<ForwardConfig<Element, Variant, Tuning>> {
  using Arguments = HvpQueryArguments;
  static constexpr bool kForGradient = true;

  static constexpr int shared_bytes() { return sizeof(ForwardShared<HvpQueryConfig>); }
};

template <class Element, class Variant, class Tuning>
struct HvpKeyConfig : WithTangents<BackwardConfig<Element, Variant, Tuning, kOfKey | kOfValue>> {
  using Arguments = HvpKeyArguments;
  using LoadedTerms = QueryTerms<ColumnValues<Tuning::kQueries>>;
  using StoredTerms = LoadedTerms;

  static constexpr int shared_bytes() { return sizeof(BackwardShared<HvpKeyConfig>); }
};

}  // namespace sdpa_ext::flash
