// The compile-time configuration and shared memory of the forward kernel, and of dQ's own pass.
#pragma once

#include "device/kv/variants.cuh"
#include "device/sm90/forward/packed_work.cuh"
#include "device/sm90/pipeline/mask_tile.cuh"
#include "device/sm90/pipeline/product.cuh"
#include "device/sm90/pipeline/roles.cuh"

namespace sdpa_ext::flash {

template <class Config>
struct ForwardShared;

// `Tuning` is a row of the tuning table, which describes its members.
template <class ElementType, class VariantType, class Tuning>
struct ForwardConfig : Tuning {
  using Element = ElementType;
  using Variant = VariantType;
  using Arguments = Conditional<Variant::kPacksHeads, PackedArguments, ForwardArguments>;
  using Work = Conditional<Variant::kPacksHeads, PackedWork, ForwardWork>;
  using User = typename Variant::User;
  static constexpr bool kForGradient = false;
  static constexpr bool kSplit = kIsSplit<Element>;

  // Warpgroups that share the same rows, each with a slice of the value dim (wide_kernel.cuh).
  static constexpr int kSlices = Tuning::kValueDim > 256 ? 2 : 1;
  static constexpr int kWarpgroups = Tuning::kQueries / kWarpgroupRows * kSlices;
  static constexpr int kLoaders = Variant::Keys::kOneRun ? 0 : 3;
  using Warps = Roles<kWarpgroups, Tuning::kLeanProducer, 1 + kLoaders>;

  using QueryTile = OperandTile<Element, Tuning::kQueries, Tuning::kHeadDim>;
  using GradOutTile = OperandTile<Element, Tuning::kQueries, Tuning::kValueDim>;
  using KeyTile = OperandTile<Element, Tuning::kKeys, Tuning::kHeadDim>;
  using ValueTile = OperandTile<Element, Tuning::kKeys, Tuning::kValueDim>;
  using MaskTile = MaskTileOf<Element, Variant, Tuning::kQueries, Tuning::kKeys>;

  static constexpr int kThreads = Warps::kThreads;
  static constexpr int shared_bytes() { return sizeof(ForwardShared<ForwardConfig>); }
};

// A tile of keys.
struct alignas(8) ForwardStep {
  int first_key;
  StepFlags flags;
};

// What the producer asks of the loaders (loader.cuh).
struct TileRequest {
  RowRange rows;  // The batch entry is negative after the last.
  ForwardStep step;
};

// What each thread of one warpgroup leaves for its twin in another.
template <int kKeys>
struct SharedWeights {
  uint4 pairs[kKeys / 16][128];
  float2 factors[128];  // Of its two rows of the output.
};

template <class Config>
struct ForwardShared {
  static constexpr bool kHasMask = Config::Variant::kMask;
  static constexpr bool kValueInKey = Config::Variant::kValueInKey;
  static constexpr bool kIsSliced = Config::kSlices > 1;
  static constexpr int kRequests = Config::kLoaders > 0 ? 2 : 0;

  Stages<typename Config::QueryTile, Config::kQueryStages> query;
  Stages<typename Config::KeyTile, Config::kStages> key;
  [[no_unique_address]] Stages<typename Config::ValueTile, kValueInKey ? 0 : Config::kStages> value;
  [[no_unique_address]] Stages<typename Config::GradOutTile,
                               Config::kForGradient ? Config::kQueryStages : 0> grad_out;
  [[no_unique_address]] Stages<typename Config::MaskTile, kHasMask ? Config::kMaskStages : 0> mask;
  [[no_unique_address]] Stages<SharedWeights<Config::kKeys>, kIsSliced> weights;

  // Published with its query tile, and read until its output is stored. That is before the
  // consumers release the query tile after next, so two more slots need no barriers.
  Stages<typename Config::Work, 4> work;
  static_assert(Config::kQueryStages <= 2);
  Stages<ForwardStep, Config::kStages> step;  // Published and released with its key tile.
  // Published with it too, but read until the step ends, which one more slot allows.
  [[no_unique_address]] Stages<KeyTileFactors<Config::kKeys>,
                               Config::kSplit ? Config::kStages + 1 : 0> factors;
  [[no_unique_address]] Stages<TileRequest, kRequests> request;
  [[no_unique_address]] Stages<RandomState, Config::Variant::kDropout> random_state;  // Producer's.

  Ring<Config::kQueryStages> query_ring;
  Ring<Config::kStages> key_ring;
  Ring<Config::kStages> value_ring;
  Ring<kHasMask ? Config::kMaskStages : 0> mask_ring;
  Ring<kRequests> request_ring;
  Ring<kIsSliced> weights_ring;

  SDPA_DEVICE void initialize(const MaskSource& source) {
    const Arrivals producer = Arrivals::thread();
    const Arrivals consumers = Arrivals::warps(Config::Warps::kConsumerWarps);
    query_ring.initialize(producer, consumers);
    key_ring.initialize(producer, consumers);
    value_ring.initialize(producer, consumers);
    if constexpr (kHasMask) mask_ring.initialize(Config::MaskTile::writers(source), consumers);
    if constexpr (kRequests > 0)
      request_ring.initialize(producer, Arrivals::warps(Config::kLoaders));
    if constexpr (kIsSliced) weights_ring.initialize(Arrivals::warps(4), Arrivals::warps(4));
  }
};

}  // namespace sdpa_ext::flash
