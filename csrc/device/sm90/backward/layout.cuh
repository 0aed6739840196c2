// The backward kernel's compile-time configuration and its shared memory.
#pragma once

#include "device/problem/dropout.h"
#include "device/score/variants.cuh"
#include "device/sm90/backward/accumulator.cuh"
#include "device/sm90/backward/lse_and_delta.cuh"
#include "device/sm90/backward/read_ahead.cuh"
#include "device/sm90/backward/staging_buffer.cuh"
#include "device/sm90/backward/turn.cuh"
#include "device/sm90/pipeline/mask_tile.cuh"
#include "device/sm90/pipeline/product.cuh"
#include "device/sm90/pipeline/roles.cuh"
#include "device/sm90/pipeline/walk.cuh"

namespace sdpa_ext::flash {

// A pass computes a set of these. dK and dV of the widest heads do not fit a warpgroup's registers
// together, and dQ may have a kernel of its own (dq_kernel.cuh).
enum GradientOf { kOfQuery = 1, kOfKey = 2, kOfValue = 4 };

template <class Config>
struct BackwardShared;

// `Tuning` is a row of the tuning table, which describes its members.
template <class ElementType, class VariantType, class Tuning, int kPass>
struct BackwardConfig : Tuning {
  using Element = ElementType;
  using Variant = VariantType;
  using Arguments = BackwardArguments;
  using User = typename Variant::User;

  static constexpr bool kGradValue = kPass & kOfValue;
  static constexpr bool kGradScores = kPass & kOfKey;  // And from them dK.
  static constexpr bool kGradQuery = kPass & kOfQuery;
  static_assert(kGradScores || !kGradQuery);
  static constexpr bool kSplit = kIsSplit<Element>;
  static_assert(!kSplit || (kPass == (kOfKey | kOfValue) && !Tuning::kStaging));
  // Whether the runs of the scores' product leave no registers for dP until they are added.
  static constexpr bool kIsCrowded = kSplit && Tuning::kHeadDim == 128;
  // A pass for dV alone has room to spare.
  static constexpr int kGradStages = kGradScores ? Tuning::kGradStages : Tuning::kStages;

  static constexpr bool kPreprocesses = Tuning::kProcessDepth && kGradValue;
  static constexpr bool kPostprocesses = Tuning::kProcessDepth && kGradQuery;
  static constexpr int kReadAhead = kPreprocesses ? Tuning::kProcessDepth : 1;
  static_assert(!Tuning::kProcessDepth || !Tuning::kDqKeys,
                "dQ's own pass leaves nothing to process.");

  // The second pass reads nothing that the first writes, unless the first also runs the
  // preprocess. Otherwise they may run at the same time.
  static constexpr bool kPassesOverlap = Tuning::kPasses == 2 && !Tuning::kProcessDepth;
  // Whether the producer starts before the kernel ahead of it has ended (producer.cuh).
  static constexpr bool kStartsEarly = !kPassesOverlap && !kSplit;

  static constexpr int kWarpgroups = Tuning::kKeys / kWarpgroupRows;
  using Warps = Roles<kWarpgroups, Tuning::kLeanProducer>;
  static_assert(Warps::kConsumerWarps <= TurnWords::kEach);

  using KeyTile = OperandTile<Element, Tuning::kKeys, Tuning::kHeadDim>;
  using ValueTile = OperandTile<Element, Tuning::kKeys, Tuning::kValueDim>;
  using QueryTile = OperandTile<Element, Tuning::kQueries, Tuning::kHeadDim>;
  using GradOutTile = OperandTile<Element, Tuning::kQueries, Tuning::kValueDim>;
  using GradScoreTile = SharedTile<Element, Tuning::kQueries, Tuning::kKeys>;
  using MaskTile = MaskTileOf<Element, Variant, Tuning::kQueries, Tuning::kKeys>;
  using StoredTerms = Conditional<kSplit, LseDeltaAndFactors<Tuning::kQueries>,
                                  StoredLseAndDelta<Tuning::kQueries>>;
  using LoadedTerms = Conditional<kSplit, StoredTerms, TileLseAndDelta<Tuning::kQueries>>;

  // dQ is computed transposed, a swizzle atom of the head dim at a time. Warpgroups share out the
  // swizzle atoms where that is even, and the queries otherwise.
  static constexpr bool kShareAtoms = KeyTile::kAtoms % kWarpgroups == 0 || !kGradQuery;
  static constexpr int kOwnAtoms = ceil_div(KeyTile::kAtoms, kShareAtoms ? kWarpgroups : 1);
  static constexpr int kOwnQueries = Tuning::kQueries / (kShareAtoms ? 1 : kWarpgroups);
  SDPA_DEVICE static int first_own_atom(int warpgroup) {
    return kShareAtoms ? warpgroup * kOwnAtoms : 0;
  }
  SDPA_DEVICE static int first_own_query(int warpgroup) {
    return kShareAtoms ? 0 : warpgroup * kOwnQueries;
  }

  static constexpr bool kStaging = Tuning::kStaging || (!kGradScores && kWarpgroups > 1);
  static constexpr bool kHasStoreWarp = kStaging || kPostprocesses;
  static_assert(kWarpgroups > 1 || !(kHasStoreWarp || kPreprocesses), "There are no spare warps.");
  using Box = Conditional<kGradQuery, StagingBuffer<Element, 4 * kOwnAtoms, kOwnQueries>,
                          StagingBuffer<Element, 4, 64>>;

  static constexpr int kThreads = Warps::kThreads;
  static constexpr int shared_bytes() { return sizeof(BackwardShared<BackwardConfig>); }
};

// A tile of keys.
struct BackwardWork {
  int batch;  // Negative when the block has no more work.
  int kv_head;
  int batch_head;
  int part;  // Among the (batch, head)'s tiles of keys times their splits.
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
  [[no_unique_address]] Stages<typename Config::Box, Config::kStaging ? Config::kWarpgroups : 0>
      staging;
  ReadAhead<Config::kReadAhead> read_ahead[ProcessQueue::kWarps];

  // Published with its key tile, and read until its gradients have left, which the spare slots
  // allow.
  Stages<BackwardWork, 8> work;
  // These are published and released with their query tile.
  Stages<typename Config::LoadedTerms, Config::kStages> lse_delta;
  [[no_unique_address]] Stages<DropoutStream, Config::Variant::kDropout ? Config::kStages : 0>
      dropout;
  // Likewise, but read for two steps longer, which the spare slots allow.
  Stages<BackwardStep, 8> step;
  [[no_unique_address]] Stages<Turn, Config::kGradQuery ? 8 : 0> turn;  // At dQ's accumulator.
  static_assert(Config::kStages <= 5);

  Ring<Config::kKeyStages> key_ring;
  Ring<Config::kValueStages> value_ring;
  Ring<Config::kStages> query_ring;
  Ring<Config::kGradStages> grad_out_ring;
  [[no_unique_address]] Ring<kHasMask ? Config::kMaskStages : 0> mask_ring;
  // Between the consumers: each needs the dS of all for its dQ. A warp marks one stage full only
  // when it has read the other, so nothing is released.
  Ring<2> grad_score_ring;
  Ring<1> staging_rings[Config::kWarpgroups];
  StagedItem staged_items[Config::kWarpgroups];
  // Each of two store warps arrives at its own when it is done with an item.
  ptx::Barrier delivered[2];
  uint32_t ending;  // Set in the last round of work tiles.

  SDPA_DEVICE void initialize(const MaskSource& source) {
    const Arrivals producer = Arrivals::thread();
    const Arrivals store_warp = Arrivals::thread();
    const Arrivals consumers = Arrivals::warps(Config::Warps::kConsumerWarps);
    key_ring.initialize(producer, consumers);
    value_ring.initialize(producer, consumers);
    query_ring.initialize(producer, consumers);
    grad_out_ring.initialize(producer, consumers);
    if constexpr (kHasMask) mask_ring.initialize(Config::MaskTile::writers(source), consumers);
    grad_score_ring.initialize(consumers, consumers);
    for (auto& ring : staging_rings) ring.initialize(Arrivals::warps(4), store_warp);
    for (auto& barrier : delivered) barrier.initialize(store_warp.arrivals);
    ending = 0;
  }
};

}  // namespace sdpa_ext::flash
