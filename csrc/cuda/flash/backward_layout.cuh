// The backward kernel's compile-time configuration and its shared memory.
#pragma once

#include "core/dropout.h"
#include "cuda/flash/mask_tile.cuh"
#include "cuda/flash/outbox.cuh"
#include "cuda/flash/read_ahead.cuh"
#include "cuda/flash/row_terms.cuh"
#include "cuda/flash/transposed_sums.cuh"
#include "cuda/flash/variant.cuh"

namespace sdpa_ext::flash {

// A pass computes a set of these. dK and dV of the widest heads do not fit a warpgroup's registers
// together, and dQ may have a kernel of its own (grad_query.cuh).
enum GradientOf { kOfQuery = 1, kOfKey = 2, kOfValue = 4 };

// `Tuning` is a row of the tuning table, which describes its members.
template <class ElementType, class VariantType, class Tuning, int kPass>
struct BackwardConfig : Tuning {
  using Element = ElementType;
  using Variant = VariantType;

  static constexpr bool kGradValue = kPass & kOfValue;
  static constexpr bool kGradScores = kPass & kOfKey;  // And from them dK.
  static constexpr bool kGradQuery = kPass & kOfQuery;
  static_assert(kGradScores || !kGradQuery);
  // A pass for dV alone has room to spare.
  static constexpr int kGradStages = kGradScores ? Tuning::kGradStages : Tuning::kStages;

  static constexpr bool kPrepares = Tuning::kChores && kGradValue;
  static constexpr bool kFinishes = Tuning::kChores && kGradQuery;
  static constexpr int kReadAhead = kPrepares ? Tuning::kChores : 1;
  static_assert(!Tuning::kChores || !Tuning::kDqKeys, "dQ's own pass leaves no chores.");

  // Two passes need nothing of each other but the first one's chores.
  static constexpr bool kPassesOverlap = Tuning::kPasses == 2 && !Tuning::kChores;

  static constexpr int kWarpgroups = Tuning::kKeys / kWarpgroupRows;
  using Warps = Roles<kWarpgroups, Tuning::kLeanProducer>;

  using KeyTile = SharedTile<Element, Tuning::kKeys, Tuning::kHeadDim>;
  using ValueTile = SharedTile<Element, Tuning::kKeys, Tuning::kValueDim>;
  using QueryTile = SharedTile<Element, Tuning::kQueries, Tuning::kHeadDim>;
  using GradOutTile = SharedTile<Element, Tuning::kQueries, Tuning::kValueDim>;
  using GradScoreTile = SharedTile<Element, Tuning::kQueries, Tuning::kKeys>;
  using MaskTile = MaskTileOf<Element, Variant, Tuning::kQueries, Tuning::kKeys>;

  // dQ is computed transposed, a panel of the head dim at a time. Warpgroups share out the panels
  // where that is even, and the queries otherwise.
  static constexpr bool kSharePanels = KeyTile::kPanels % kWarpgroups == 0 || !kGradQuery;
  static constexpr int kOwnPanels = ceil_div(KeyTile::kPanels, kSharePanels ? kWarpgroups : 1);
  static constexpr int kOwnQueries = Tuning::kQueries / (kSharePanels ? 1 : kWarpgroups);
  SDPA_DEVICE static int first_own_panel(int warpgroup) {
    return kSharePanels ? warpgroup * kOwnPanels : 0;
  }
  SDPA_DEVICE static int first_own_query(int warpgroup) {
    return kSharePanels ? 0 : warpgroup * kOwnQueries;
  }

  static constexpr bool kOutbox = Tuning::kOutbox || (!kGradScores && kWarpgroups > 1);
  static constexpr bool kHasCourier = kOutbox || kFinishes;
  static_assert(kWarpgroups > 1 || !(kHasCourier || kPrepares), "There are no spare warps.");
  using Box = std::conditional_t<kGradQuery, Outbox<Element, 4 * kOwnPanels, kOwnQueries>,
                                 Outbox<Element, 4, 64>>;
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

  SDPA_DEVICE RowRange gradient_rows(int first) const {
    return {batch, kv_head, sequence.key_begin + first_key + first, rows - first};
  }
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
  static constexpr bool kHasMask = Config::Variant::kMask;
  static constexpr bool kGradScores = Config::kGradScores;

  Stages<typename Config::KeyTile, Config::kKeyStages> key;
  Stages<typename Config::QueryTile, Config::kStages> query;
  Stages<typename Config::GradOutTile, Config::kGradStages> grad_out;
  [[no_unique_address]] Stages<typename Config::ValueTile, kGradScores ? Config::kValueStages : 0>
      value;
  [[no_unique_address]] Stages<typename Config::GradScoreTile, Config::kGradQuery ? 2 : 0>
      grad_scores;
  [[no_unique_address]] Stages<typename Config::MaskTile, kHasMask ? Config::kMaskStages : 0> mask;
  [[no_unique_address]] Stages<typename Config::Box, Config::kOutbox ? Config::kWarpgroups : 0>
      outbox;
  ReadAhead<Config::kReadAhead> read_ahead[Chores::kWarps];

  // Published with its key tile, and read until its gradients have left, which the spare slots
  // allow.
  Stages<BackwardWork, 8> work;
  // These are published and released with their query tile.
  Stages<RowTerms<Config::kQueries>, Config::kStages> terms;
  [[no_unique_address]] Stages<DropoutStream, Config::Variant::kDropout ? Config::kStages : 0>
      dropout;
  // Likewise, but read for two steps longer, which the spare slots allow.
  Stages<BackwardStep, 8> step;
  static_assert(Config::kStages <= 5);

  Ring<Config::kKeyStages> key_ring;
  Ring<Config::kValueStages> value_ring;
  Ring<Config::kStages> query_ring;
  Ring<Config::kGradStages> grad_out_ring;
  [[no_unique_address]] Ring<kHasMask ? Config::kMaskStages : 0> mask_ring;
  // Between the consumers: each needs the dS of all for its dQ. A warp marks one stage full only
  // when it has read the other, so nothing is released.
  Ring<2> grad_score_ring;
  Ring<1> outbox_rings[Config::kWarpgroups];
  Parcel parcels[Config::kWarpgroups];
  uint32_t ending;  // Set in the last round of tickets.

  SDPA_DEVICE void initialize(const MaskSource& source) {
    const Party producer = Party::thread();
    const Party courier = Party::thread();
    const Party consumers = Party::warps(Config::Warps::kConsumerWarps);
    key_ring.initialize(producer, consumers);
    value_ring.initialize(producer, consumers);
    query_ring.initialize(producer, consumers);
    grad_out_ring.initialize(producer, consumers);
    if constexpr (kHasMask) mask_ring.initialize(Config::MaskTile::writers(source), consumers);
    grad_score_ring.initialize(consumers, consumers);
    for (auto& ring : outbox_rings) ring.initialize(Party::warps(4), courier);
    ending = 0;
  }
};

}  // namespace sdpa_ext::flash
