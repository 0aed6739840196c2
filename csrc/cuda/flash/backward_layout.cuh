// The backward kernel's compile-time configuration and its shared memory.
#pragma once

#include "core/dropout.h"
#include "cuda/flash/row_terms.cuh"
#include "cuda/flash/transposed_sums.cuh"
#include "cuda/flash/variant.cuh"

namespace sdpa_ext::flash {

// dK and dV of the widest heads do not fit a warpgroup's registers together, so they take a pass
// each.
enum class Pass { Whole, ValueOnly, QueryAndKey };

// `Tuning` is a row of the tuning table, which describes its members.
template <class ElementType, class VariantType, class Tuning, Pass kPass>
struct BackwardConfig : Tuning {
  using Element = ElementType;
  using Variant = VariantType;
  using MaskElement = std::conditional_t<Variant::kEverything, float, Element>;

  static constexpr bool kGradValue = kPass != Pass::QueryAndKey;
  static constexpr bool kGradScores = kPass != Pass::ValueOnly;  // And from them dQ and dK.
  // A pass for dV alone has room to spare.
  static constexpr bool kKeyInRegisters = Tuning::kKeyInRegisters && kPass != Pass::QueryAndKey;
  static constexpr int kGradStages = kGradScores ? Tuning::kGradStages : Tuning::kStages;

  static constexpr bool kPrepares = Tuning::kChores && kPass != Pass::QueryAndKey;
  static constexpr bool kFinishes = Tuning::kChores && kGradScores;

  static constexpr int kWarpgroups = Tuning::kKeys / kWarpgroupRows;
  using Warps = Roles<kWarpgroups, !Variant::kMaskAndDropout && Tuning::kLeanProducer>;

  using KeyTile = SharedTile<Element, Tuning::kKeys, Tuning::kHeadDim>;
  using ValueTile = SharedTile<Element, Tuning::kKeys, Tuning::kValueDim>;
  using QueryTile = SharedTile<Element, Tuning::kQueries, Tuning::kHeadDim>;
  using GradOutTile = SharedTile<Element, Tuning::kQueries, Tuning::kValueDim>;
  using GradScoreTile = SharedTile<Element, Tuning::kQueries, Tuning::kKeys>;
  using MaskTile = SharedTile<MaskElement, Tuning::kQueries, Tuning::kKeys>;

  // dQ is computed transposed, a panel of the head dim at a time. Warpgroups share out the panels
  // where that is even, and the queries otherwise.
  static constexpr bool kSharePanels = KeyTile::kPanels % kWarpgroups == 0;
  static constexpr int kOwnPanels = KeyTile::kPanels / (kSharePanels ? kWarpgroups : 1);
  static constexpr int kOwnQueries = Tuning::kQueries / (kSharePanels ? 1 : kWarpgroups);
};

// A tile of keys.
struct BackwardWork {
  int batch;  // Negative when the block has no more work.
  int kv_head;
  int plane;
  int first_key;
  int rows;  // Of dK and dV that exist, from the first key on.
  bool has_steps;
  Sequence sequence;
};

// A tile of queries.
struct alignas(16) BackwardStep {
  StepFlags flags;
  int block;  // Among the QueryBlocks.
  int head;
  int first_query;
};

template <class Config>
struct BackwardShared {
  static constexpr bool kHasMask = Config::Variant::kMaskAndDropout;
  static constexpr bool kGradScores = Config::kGradScores;
  static constexpr int kWarps = Config::Warps::kConsumerWarps;
  static constexpr int kStagingBuffers =
      kGradScores && Config::kStageSums ? kWarps * Config::kOwnPanels : 0;

  Stages<typename Config::KeyTile, Config::kKeyStages> key;
  Stages<typename Config::QueryTile, Config::kStages> query;
  Stages<typename Config::GradOutTile, Config::kGradStages> grad_out;
  [[no_unique_address]] Stages<typename Config::ValueTile, kGradScores ? 1 : 0> value;
  [[no_unique_address]] Stages<typename Config::GradScoreTile, kGradScores ? 2 : 0> grad_scores;
  [[no_unique_address]] Stages<typename Config::MaskTile, kHasMask ? Config::kMaskStages : 0> mask;
  [[no_unique_address]] Stages<SumStaging<Config::kOwnQueries>, kStagingBuffers> staging;

  // Published with its key tile, and read until it is reported, which the spare slots allow.
  Stages<BackwardWork, 8> work;
  // These are published and released with their query tile.
  Stages<RowTerms<Config::kQueries>, Config::kStages> terms;
  Stages<DropoutStream, Config::kStages> dropout;
  // Likewise, but read for one step longer, which the spare slots allow.
  Stages<BackwardStep, 8> step;
  static_assert(Config::kStages <= 6);

  Ring<Config::kKeyStages> key_ring;
  Ring<1> value_ring;
  Ring<Config::kStages> query_ring;
  Ring<Config::kGradStages> grad_out_ring;
  Ring<Config::kMaskStages> mask_ring;
  Ring<2> grad_score_ring;  // Between the consumers: each needs the dS of all for its dQ.
  Ring<2> retire_ring;      // From the consumers to the warp that reports their tickets.
  uint32_t ending;          // Set once the block's work has run out.

  SDPA_DEVICE void initialize() {
    key_ring.initialize(1, kWarps);
    value_ring.initialize(1, kWarps);
    query_ring.initialize(1, kWarps);
    grad_out_ring.initialize(1, kWarps);
    if constexpr (kHasMask) mask_ring.initialize(1, kWarps);
    grad_score_ring.initialize(kWarps, kWarps);
    retire_ring.initialize(kWarps, 1);
    ending = 0;
  }
};

}  // namespace sdpa_ext::flash
