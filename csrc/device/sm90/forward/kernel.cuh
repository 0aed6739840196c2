// The flash forward kernel. Each consumer warpgroup owns 64 queries of the block's tile.
//
// A step starts two products, this tile's scores and the last tile's share of the output, and
// runs the softmax while they and the other warpgroups' products keep the tensor cores busy. The
// steps run on unbroken from one tile of queries into the next: the first scores of the new one
// start together with the last output of the old.
//
// Where float32 lacks the registers for both products at once, a step runs its own two in turn.
#pragma once

#include "device/sm90/forward/block.cuh"
#include "device/tile/dropout.cuh"
#include "device/tile/softmax.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

template <class Config>
class ForwardConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using ScoreMod = typename Variant::ScoreMod;
  using User = typename Variant::User;
  using Arguments = typename Config::Arguments;
  using MaskReader =
      PipelinedMaskReader<Variant, ForwardShared<Config>, Config::kEarlyMask ? Config::kKeys : 0>;
  using Site = score::Site<Element, typename Config::Work::Place, MaskReader, User, Config>;
  using Scores = tile::Fragment<Config::kKeys>;
  using Softmax = tile::OnlineSoftmax<Element, /*kCountsRounding=*/true>;
  static_assert(!Config::kSplit || !Config::kQueryInRegisters);

  using Factors = PrefetchedValues<Config::kKeys, Config::kLags ? 8 : 16>;

  // What a step has running on the tensor cores.
  struct Products {
    Scores scores;
    ScoreProduct<Element, Config::kHeadDim, Config::kKeys> of_scores;
    Addend<Element, Config::kValueDim> of_output;
  };

  // A step trusts the present shifts, and is done again if its weights leave their range. Where the
  // maxima keep jumping it is cheaper to take them first, so each jump earns some exact steps.
  // The count starts anew with each tile of queries, or results would depend on the schedule.
  static constexpr int kExactStepsPerJump = 8;
  static constexpr int kMostExactSteps = 32;

  // The output's product reads the last weights from registers, so the new ones cannot take their
  // place until it ends. What is made of them meanwhile is set aside.
  static constexpr int kEarly = Config::kEarlyKeys;
  static constexpr int kLate = Config::kKeys - kEarly;
  static constexpr bool kMaximaFirst = kEarly > 0 || Config::kEarlyExponents;  // In an exact step.
  struct EarlyWeights {
    tile::Operand<greater(kEarly, 16)> weights;
    tile::Fragment<kLate> exponents;  // If kEarlyExponents.
  };

 public:
  SDPA_DEVICE ForwardConsumer(const Arguments& arguments, const User& user,
                              ForwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        user_(user),
        shared_(shared),
        warp_(warp),
        ping_pong_{static_cast<uint32_t>(warp) / 4},
        mask_(arguments.mask, shared, warp) {}

  SDPA_DEVICE void run() {
    if (!receive_work()) return;
    ping_pong_.open();
    if constexpr (Config::kLags) {
      run_lagging_steps();
    } else {
      run_whole_steps();
    }
    ping_pong_.close();
  }

 private:
  SDPA_DEVICE void run_lagging_steps() {
    opening_step();
    while (true) {
      while (!step_.flags.last()) inner_step();
      ++works_;
      if (!receive_work()) break;
      crossing_step();
    }
    if (Variant::kPacksHeads || gridDim.y == 1) {
      closing_step();
    } else {
      Products products;
      start_output(products);
      finish_output(products);
      store_split();
    }
  }

  SDPA_DEVICE void inner_step() {
    Products products;
    start_scores(products);
    start_output(products);
    ping_pong_.pass();
    finish_scores<1>(products);
    const float scale = complete_scores(products.scores);
    // Float32's products take long enough to hide the search for the maximum.
    if constexpr (Config::kSplit) {
      weigh_after_maximum(products, scale);
    } else {
      weigh_with_present_shifts(products, scale);
    }
    end_step();
  }

  // Each of these makes the new weights, and finishes the output's product on the way.
  SDPA_DEVICE void weigh_after_maximum(Products& products, float scale) {
    const auto tile = softmax_.template advance<Variant::kExactMaximum>(products.scores, scale);
    finish_output(products);
    if (tile.moved) [[unlikely]]
      output_.scale_rows(tile.correction);
    weights_ = to_operand(products.scores);
  }

  SDPA_DEVICE void weigh_with_present_shifts(Products& products, float scale) {
    Scores& scores = products.scores;
    tile::TileSoftmax tile = softmax_.keep_shifts(scale);
    EarlyWeights early;
    // The branch also keeps ptxas from moving the wait above this arithmetic.
    if (!is_exact()) [[likely]] {
      start_weights(tile, scores, early);
    } else if constexpr (kMaximaFirst) {
      tile = softmax_.move_shifts(scores, scale);
    }
    finish_output(products);
    if (is_exact() || !finish_weights(tile, scores, early)) [[unlikely]] {
      if (!kMaximaFirst || !is_exact()) tile = softmax_.move_shifts(scores, scale);
      rescale_and_weigh(tile, scores);
    }
    softmax_.add(tile);
  }

  // The first step of a tile of queries, and the end of the tile before.
  SDPA_DEVICE void crossing_step() {
    Products products;
    start_scores(products);
    start_output(products);
    ping_pong_.pass();
    float gain[2];
    finish_softmax(gain);
    finish_scores<1>(products);
    start_softmax(products.scores);

    finish_output(products);
    weights_ = to_operand(products.scores);
    store_output(gain);
    output_.fill(0.f);
    end_step();
  }

  // The two halves of a crossing step, for a block's first and last tile.
  SDPA_DEVICE void opening_step() {
    Products products;
    start_scores(products);
    ping_pong_.pass();
    finish_scores<0>(products);
    start_softmax(products.scores);
    weights_ = to_operand(products.scores);
    output_.fill(0.f);
    end_step();
  }

  SDPA_DEVICE void closing_step() {
    Products products;
    start_output(products);
    float gain[2];
    finish_softmax(gain);
    finish_output(products);
    store_output(gain);
  }

  SDPA_DEVICE void run_whole_steps() {
    do {
      softmax_ = Softmax();
      output_.fill(0.f);
      do whole_step();
      while (!step_.flags.last());
      ++works_;
      if (gridDim.y > 1) return store_split();
      float gain[2];
      finish_softmax(gain);
      store_output(gain);
    } while (receive_work());
  }

  SDPA_DEVICE void whole_step() {
    Products products;
    start_scores(products);
    ping_pong_.pass();
    finish_scores<0>(products);
    const float scale = complete_scores(products.scores);
    const auto tile = softmax_.template advance<Variant::kExactMaximum>(products.scores, scale);
    weights_ = to_operand(products.scores);
    end_step();
    start_output(products);
    if (tile.moved) [[unlikely]]
      output_.scale_rows(tile.correction);
    finish_output(products);
  }

  // The block has seen only a share of the keys, and leaves its result to be merged.
  SDPA_DEVICE void store_split() {
    const auto& work = shared_.work[works_ - 1];
    const SplitResults& results = arguments_.split_results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const tile::RowResult result = softmax_.finish(half);
      const int row = finished_row(half);
      if (row >= work.sequence.query_length) continue;
      const int64_t index = results.index(problem_, work.batch, work.head, row, blockIdx.y);
      if (tile::first_column_of_lane() == 0) results.statistics[index] = result.statistics;
      tile::store_row(results.means + index * problem_.value_dim, problem_.value_dim, output_, half,
                      result.gain * gain_of_kept());
    }
  }

  SDPA_DEVICE bool receive_work() {
    shared_.query_ring.wait_until_full(works_);
    if (shared_.work[works_].batch < 0) return false;
    if constexpr (Config::kQueryInRegisters) {
      query_ = shared_.query[works_].to_registers(16 * warp_);
      ptx::fence_for_async_units();
      shared_.query_ring.release(works_);
    } else if constexpr (Config::kSplit) {
      query_factors_ = shared_.query[works_].split(warp_, problem_.head_dim);
    }
    return true;
  }

  SDPA_DEVICE void start_scores(Products& products) {
    shared_.key_ring.wait_until_full(steps_);
    step_ = shared_.step[steps_];
    if constexpr (Config::kSplit) key_factors_ = Factors(shared_.factors[steps_].key);
    ping_pong_.take();
    const auto key = shared_.key[steps_].across();
    if constexpr (Config::kQueryInRegisters) {
      products.of_scores.start(products.scores, query_, key);
    } else {
      auto query = shared_.query[works_].across(ping_pong_.warpgroup * kWarpgroupRows);
      products.of_scores.start(products.scores, query, key);
    }
    score_mod_.prepare(site());
  }

  template <int kLater>
  SDPA_DEVICE void finish_scores(Products& products) {
    mask_.fetch(step_.flags.partial());
    products.of_scores.template finish<kLater>(products.scores);
    shared_.key_ring.release(steps_);
    if (!Config::kQueryInRegisters && step_.flags.last()) shared_.query_ring.release(works_);
    if constexpr (Config::kSplit) {
      query_factors_.restore(products.scores, key_factors_);
      value_factors_ = Factors(shared_.factors[steps_].value);
    }
  }

  SDPA_DEVICE void start_output(Products& products) {
    shared_.value_ring.wait_until_full(steps_ - 1);
    products.of_output.start(output_, weights_, shared_.value[steps_ - 1]);
  }

  SDPA_DEVICE void finish_output(Products& products) {
    products.of_output.template finish<0>(output_);
    shared_.value_ring.release(steps_ - 1);
  }

  // Applies all that comes between the product and the softmax. Returns the scale still pending.
  SDPA_DEVICE float complete_scores(Scores& scores) {
    float scale = problem_.scale;
    score_mod_.apply(scores, scale, site(), score::NoChain());
    Variant::MaskMod::hide(scores, site(), -tile::kInfinity);
    return scale;
  }

  SDPA_DEVICE void start_softmax(Scores& scores) {
    softmax_ = Softmax();
    const float scale = complete_scores(scores);
    tile::TileSoftmax tile = softmax_.move_shifts(scores, scale);
    scores = tile.weigh(scores);
    softmax_.add(tile);
    if (Config::kSplit) return;
    exact_steps_ = 0;
    plan_exact_steps(Softmax::is_sparse(tile) |
                     __all_sync(tile::kWholeWarp, rises_steeply(scores)));
  }

  SDPA_DEVICE static bool rises_steeply(const Scores& weights) {
    return (weights(0, 0) > 0.f) & (weights(0, Scores::kSlots - 1) > 256.f * weights(0, 0));
  }

  SDPA_DEVICE void plan_exact_steps(bool expects_jumps) {
    const int earned = exact_steps_ - 1 + (expects_jumps ? kExactStepsPerJump : 0);
    const int needed = softmax_.can_keep_shifts() ? 0 : 1;
    exact_steps_ = __reduce_max_sync(tile::kWholeWarp, clamp(earned, needed, kMostExactSteps));
  }

  SDPA_DEVICE void start_weights(tile::TileSoftmax& tile, const Scores& scores,
                                 EarlyWeights& early) const {
    if constexpr (kEarly > 0) {
      early.weights = to_operand(tile.weigh(scores.template part<kEarly>(0)));
    }
    if constexpr (Config::kEarlyExponents) {
      early.exponents = tile.exponents(scores.template part<kLate>(kEarly));
    }
  }

  // Returns whether the present shifts served.
  SDPA_DEVICE bool finish_weights(tile::TileSoftmax& tile, const Scores& scores,
                                  const EarlyWeights& early) {
#pragma unroll
    for (int i = 0; i < kEarly / 4; ++i) weights_.pairs[i] = ptx::real_copy(early.weights.pairs[i]);
    const auto late = Config::kEarlyExponents ? tile.exponentiate(early.exponents)
                                              : tile.weigh(scores.template part<kLate>(kEarly));
    weights_.insert(kEarly, to_operand(late, kEarly));
    ptx::pin(weights_.pairs);

    if (!__all_sync(tile::kWholeWarp, softmax_.is_flat(tile))) [[unlikely]] {
      // Dropout has zeroed some of the rounded weights, and so their sum is lost.
      if (Variant::drops(problem_) || !__all_sync(tile::kWholeWarp, Softmax::is_in_range(tile))) {
        return false;
      }
      softmax_.count_rounding(tile, weights_);
      // A walk from the diagonal takes some rows' shifts from a few keys, too low for all the rest.
      if (Variant::kLastKeysFirst && __any_sync(tile::kWholeWarp, Softmax::has_low_shift(tile))) {
        exact_steps_ = 1;
      }
    }
    return true;
  }

  // The rest of a step whose shifts have moved.
  SDPA_DEVICE void rescale_and_weigh(tile::TileSoftmax& tile, const Scores& scores) {
    // A correction of 0 is that of a row's first key.
    const auto jumped = [](float correction) {
      return (correction > 0.f) & (correction < 0x1p-8f);
    };
    plan_exact_steps(jumped(tile.correction[0]) | jumped(tile.correction[1]));
    output_.scale_rows(tile.correction);
    weights_ = to_operand(tile.weigh(scores));
  }

  // Applies dropout to weights that start `first_key` into the tile, and rounds them.
  template <int kColumns>
  SDPA_DEVICE WeightsOf<Element, kColumns> to_operand(tile::Fragment<kColumns> weights,
                                                      int first_key = 0) const {
    if (Variant::drops(problem_)) {
      tile::drop_weights(weights, place(first_key), DropoutStream(shared_.work[works_].dropout),
                         dropout_threshold(problem_.dropout.probability));
    }
    if constexpr (Config::kSplit) {
      return tile::split_weights</*kSigned=*/false>(weights, value_factors_);
    } else {
      return tile::to_operand<Element>(weights);
    }
  }

  SDPA_DEVICE void end_step() {
    mask_.release(step_.flags.partial());
    ++steps_;
  }

  SDPA_DEVICE bool is_exact() const { return Variant::kExactMaximum || exact_steps_ > 0; }
  SDPA_DEVICE float gain_of_kept() const {
    return Variant::kDropout ? dropout_gain(problem_.dropout.probability) : 1.f;
  }
  SDPA_DEVICE Site site() const {
    const auto& work = shared_.work[works_];
    return {work.place(arguments_, 16 * warp_, step_.first_key),
            problem_,
            work.sequence,
            work.batch,
            step_.flags.on_edge(ping_pong_.warpgroup),
            step_.flags.partial(),
            arguments_.mask.blocks,
            mask_,
            user_};
  }
  SDPA_DEVICE tile::Placement<false> place(int first_key = 0) const {
    return {shared_.work[works_].first_query + 16 * warp_, step_.first_key + first_key};
  }

  // The lane's row of the work that has just ended, in its sequence.
  SDPA_DEVICE int finished_row(int half) const {
    return shared_.work[works_ - 1].first_query + 16 * warp_ + tile::first_row_of_lane() + 8 * half;
  }

  SDPA_DEVICE void finish_softmax(float (&gain)[2]) {
    const auto& work = shared_.work[works_ - 1];
    if constexpr (Variant::kPacksHeads) {
      return work.finish_softmax(arguments_, 16 * warp_, softmax_, gain);
    }
    const float sink = problem_.sinks != nullptr ? problem_.sinks[work.head] : -tile::kInfinity;
    const tile::RowResult rows[2] = {softmax_.finish(0, sink), softmax_.finish(1, sink)};
    gain[0] = rows[0].gain * gain_of_kept();
    gain[1] = rows[1].gain * gain_of_kept();
    // The first two lanes of a quad write a row each.
    const int half = tile::lane() % 4;
    if (half < 2 && finished_row(half) < work.sequence.query_length) {
      const tile::RowResult result = half == 0 ? rows[0] : rows[1];
      const int64_t index =
          problem_.row_index(work.batch, work.head, work.sequence.query_begin + finished_row(half));
      arguments_.outputs.lse[index] = result.lse();
      arguments_.outputs.statistics[index] = result.statistics;
    }
  }

  SDPA_DEVICE void store_output(const float (&gain)[2]) {
    const auto& work = shared_.work[works_ - 1];
    if constexpr (Variant::kPacksHeads) {
      return work.template store_output<Element>(arguments_, 16 * warp_, 0, output_, gain);
    }
    const RowTensor& out = arguments_.outputs.out;
    Element* first =
        out.row<Element>(work.batch, work.head, work.sequence.query_begin + finished_row(0));
    const int rows = work.sequence.query_length - finished_row(0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Element* row = 8 * half < rows ? first + 8 * half * out.row_stride : nullptr;
      tile::store_row(row, problem_.value_dim, output_, half, gain[half]);
    }
  }

  const Arguments& arguments_;
  const Problem& problem_;
  const User& user_;
  ForwardShared<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups, Config::kPingPong> ping_pong_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  MaskReader mask_;
  ScoreMod score_mod_;
  ForwardStep step_;

  tile::Operand<Config::kHeadDim> query_;  // If kQueryInRegisters.
  RowFactors query_factors_;               // These three if kSplit.
  Factors key_factors_, value_factors_;
  WeightsOf<Element, Config::kKeys> weights_;  // Of the step before.

  Softmax softmax_;
  int exact_steps_ = 0;
  tile::Fragment<Config::kValueDim> output_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    flash_forward_kernel(const __grid_constant__ typename Config::Arguments arguments,
                         const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), Config::kBlocks));
  stream_keys<ForwardConsumer, Config>(arguments, user);
}

}  // namespace sdpa_ext::flash
