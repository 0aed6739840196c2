// The flash backward kernel. Each consumer warpgroup owns 64 keys of the block's tile, keeps their
// dK and dV in registers, and streams tiles of queries past them.
//
// Scores are computed transposed, keys down and queries across, so that P and dS feed dV and dK
// from registers. A pass may compute only some of the three gradients (layout.cuh), and the parts
// of a step that it does not need then do nothing.
#pragma once

#include "device/sm90/backward/dq_strategy.cuh"
#include "device/sm90/backward/mask_gradient.cuh"
#include "device/sm90/backward/process_warp.cuh"
#include "device/sm90/backward/producer.cuh"
#include "device/sm90/backward/store_warp.cuh"
#include "device/tile/dropout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class BackwardConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using ScoreMod = typename Variant::ScoreMod;
  using User = typename Variant::User;
  using MaskReader = PipelinedMaskReader<Variant, BackwardShared<Config>>;
  using Site = score::Site<Element, score::OneHead<true>, MaskReader, User, Config>;
  using GradQuery = GradQueryStrategy<Config>;
  static constexpr int kQueries = Config::kQueries;
  static constexpr bool kGradValue = Config::kGradValue;
  static constexpr bool kGradScores = Config::kGradScores;
  using Scores = tile::Fragment<kQueries>;
  using PerQuery = PrefetchedValues<kQueries>;
  using Factors = PrefetchedValues<kQueries, Config::kIsCrowded ? 8 : 16>;
  using Scoring = ScoreProduct<Element, Config::kHeadDim, kQueries, /*kTransposed=*/true>;
  static constexpr int kAtOnce = 64;  // The columns of an addend that fit beside dK and dV.
  using KeyAddend = Addend<Element, Config::kHeadDim, kAtOnce>;
  using ValueAddend = Addend<Element, Config::kValueDim, kAtOnce>;

  // Whether a turn of the ping-pong runs from one step's gradients to the next one's dP.
  static constexpr bool kLongTurns = Config::kPingPong == 2;
  static_assert(!Config::kPingPong || (Config::kWarpgroups > 1 && kGradValue && kGradScores));

  // What the backward of the score mod needs from its forward. Unused parts take no registers.
  struct ModTape {
    Scores products;
    Scores derivative;
  };

 public:
  SDPA_DEVICE BackwardConsumer(const BackwardArguments& arguments, const User& user,
                               BackwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        user_(user),
        shared_(shared),
        warp_(warp),
        ping_pong_{static_cast<uint32_t>(warp) / 4},
        writer_(arguments, shared, warp),
        grad_query_(arguments, shared, warp),
        grad_mask_(arguments),
        mask_(arguments.mask, shared, warp) {}

  SDPA_DEVICE void run() {
    ping_pong_.open();
    for (;; ++works_) {
      shared_.key_ring.wait_until_full(works_);
      if (work().batch < 0) break;
      if (work().has_steps) {
        if constexpr (Config::kSplit) split_keys_and_values();
        step<true>();
        while (!flags_.last()) step<false>();
      } else {
        skip_work();
      }
      end_work();
    }
    ping_pong_.close();
    grad_mask_.flush();
    writer_.close();
  }

 private:
  template <bool kFirst>
  SDPA_DEVICE void step() {
    shared_.query_ring.wait_until_full(steps_);
    flags_ = shared_.step[steps_].flags;
    const bool any_shift = shared_.lse_delta[steps_].any_shift();
    const PerQuery lse(shared_.lse_delta[steps_].offset);
    Scores weights, grad_scores;
    ModTape tape;
    typename GradQuery::Part grad_query;
    Scoring scoring;
    KeyAddend to_key;
    ValueAddend to_value;

    start_scores<kFirst>(weights, scoring);  // S = K Q^T
    if constexpr (Config::kIsCrowded) finish_scores<0>(weights, scoring);
    start_grad_weights<kFirst>(grad_scores);  // dP = V dO^T
    ping_pong_.pass();
    if constexpr (!Config::kIsCrowded) finish_scores<kGradScores>(weights, scoring);
    recover_weights(weights, any_shift, lse, tape);  // P = exp(mod(S) - LSE)
    const PerQuery delta(shared_.lse_delta[steps_].delta);
    hide_weights(weights);
    finish_grad_weights(grad_scores);
    differentiate_softmax(grad_scores, weights, delta);  // dS = P (dP - delta)
    differentiate_mods(grad_scores, tape);
    start_grad_value<kFirst>(weights, to_value);                        // dV += P dO
    start_grad_query_and_key<kFirst>(grad_scores, grad_query, to_key);  // dQ = dS^T K, dK += dS Q
    if (kLongTurns && flags_.last()) ping_pong_.pass();
    finish_grad_value<kFirst>(to_value);
    grad_query_.template finish<kFirst>(grad_query, writer_, works_, steps_);
    finish_grad_key(to_key);
    shared_.query_ring.release(steps_++);
  }

  SDPA_DEVICE void split_keys_and_values() {
    key_factors_ = shared_.key[works_].split(warp_, problem_.head_dim);
    shared_.value_ring.wait_until_full(works_);
    value_factors_ = shared_.value[works_].split(warp_, problem_.value_dim);
  }

  // No query sees these keys.
  SDPA_DEVICE void skip_work() {
    grad_key_.fill(0.f);
    grad_value_.fill(0.f);
    if constexpr (kGradScores) {
      shared_.value_ring.wait_until_full(works_);
      shared_.value_ring.release(works_);
    }
  }

  // dV leaves while the other warpgroup finishes its dS, and dK while the next keys arrive.
  SDPA_DEVICE void end_work() {
    if constexpr (!GradQuery::kReadsKeysLate) shared_.key_ring.release(works_);
    if constexpr (kGradValue) {
      const float gain = has_dropout() ? dropout_gain(problem_.dropout.probability) : 1.f;
      writer_.template write_rows<StagedItem::ValueRows>(grad_value_, gain, works_);
    }
    grad_query_.end_work(writer_, works_, steps_);
    if constexpr (kGradScores) {
      writer_.template write_rows<StagedItem::KeyRows>(grad_key_, problem_.scale, works_);
    }
  }

  template <bool kFirst>
  SDPA_DEVICE void start_scores(Scores& scores, Scoring& scoring) {
    if constexpr (Config::kSplit) query_factors_ = Factors(shared_.lse_delta[steps_].query_factors);
    if (kFirst || !kLongTurns) ping_pong_.take();
    const auto query = shared_.query[steps_].across();
    auto key = shared_.key[works_].across(warpgroup() * kWarpgroupRows);
    scoring.start(scores, key, query);
    score_mod_.prepare(site());
  }

  template <bool kFirst>
  SDPA_DEVICE void start_grad_weights(Scores& grad_weights) {
    if constexpr (kGradScores) {
      if constexpr (kFirst) shared_.value_ring.wait_until_full(works_);
      shared_.grad_out_ring.wait_until_full(steps_);
      auto value = shared_.value[works_].across(warpgroup() * kWarpgroupRows);
      start_product<Element, Config::kValueDim, /*kTransposed=*/true>(
          grad_weights, value, shared_.grad_out[steps_].across(), false);
    }
  }

  template <int kLater>
  SDPA_DEVICE void finish_scores(Scores& scores, Scoring& scoring) {
    scoring.template finish<kLater>(scores);
    if constexpr (Config::kSplit) {
      key_factors_.restore(scores, query_factors_);
      grad_out_factors_ = Factors(shared_.lse_delta[steps_].grad_out_factors);
    }
  }

  SDPA_DEVICE void finish_grad_weights(Scores& grad_weights) {
    if constexpr (kGradScores) {
      finish_product<0>(grad_weights);
      if constexpr (!kGradValue) shared_.grad_out_ring.release(steps_);
      if (flags_.last()) shared_.value_ring.release(works_);
      if constexpr (Config::kSplit) value_factors_.restore(grad_weights, grad_out_factors_);
    }
  }

  // Turns scores into the forward's weights, before dropout.
  SDPA_DEVICE void recover_weights(Scores& scores, bool any_shift, const PerQuery& lse,
                                   ModTape& tape) {
    float scale = problem_.scale;
    tape.products = scores;
    if (ScoreMod::has_derivative(problem_)) tape.derivative.fill(1.f);
    score_mod_.apply(scores, scale, site(), [&](int half, int slot, float derivative) {
      tape.derivative(half, slot) *= derivative;
    });
    if (any_shift) [[unlikely]] {
      const auto* stored =
          reinterpret_cast<const typename Config::StoredTerms*>(arguments_.blocks.lse_delta);
      const auto& shift = stored[shared_.step[steps_].block].shift;
#pragma unroll
      for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const float column_shift = shift[slot];
        scores(0, slot) = __fmul_rn(scores(0, slot), scale) - column_shift;
        scores(1, slot) = __fmul_rn(scores(1, slot), scale) - column_shift;
      }
      scale = 1.f;
    }
    const float factor = scale * tile::kLog2E;
    scores.for_each([&](float& x, int, int slot) { x = ptx::exp2(x * factor - lse[slot]); });
  }

  SDPA_DEVICE void hide_weights(Scores& weights) {
    // Coming last, its branch also keeps ptxas from moving the wait for dP above the exponentials.
    Variant::MaskMod::hide(weights, site(), 0.f);
    mask_.release(flags_.partial());
  }

  // Turns dP into dS, and applies dropout to P.
  SDPA_DEVICE void differentiate_softmax(Scores& grad, Scores& weights, const PerQuery& delta) {
    if constexpr (!kGradScores) {
      if (has_dropout()) tile::drop_weights(weights, place(), dropout(), threshold());
    } else if (has_dropout()) {
      const float gain = dropout_gain(problem_.dropout.probability);
      tile::for_each_dropout<kQueries>(
          place(), dropout(), threshold(), [&](bool kept, int half, int slot) {
            float& weight = weights(half, slot);
            grad(half, slot) = weight * ((kept ? grad(half, slot) : 0.f) * gain - delta[slot]);
            weight = kept ? weight : 0.f;
          });
    } else {
      grad.for_each(
          [&](float& x, int half, int slot) { x = weights(half, slot) * (x - delta[slot]); });
    }
  }

  // Takes dS back through the mods, last to first. The mask is added last.
  SDPA_DEVICE void differentiate_mods(Scores& grad, ModTape& tape) {
    if constexpr (kGradScores) {
      if constexpr (Variant::kMask) {
        grad_mask_.write(grad, place(), work(), shared_.step[steps_].head);
      }
      score_mod_.add_gradients(tape.products, grad, site());
      if (ScoreMod::has_derivative(problem_)) {
        grad.for_each([&](float& x, int half, int slot) { x *= tape.derivative(half, slot); });
      }
    }
  }

  template <bool kFirst>
  SDPA_DEVICE void start_grad_value(const Scores& weights, ValueAddend& addend) {
    if constexpr (kGradValue) {
      if constexpr (!kGradScores) shared_.grad_out_ring.wait_until_full(steps_);
      auto operand = to_operand<kOfValue>(weights);
      if (kLongTurns) ping_pong_.take();
      addend.start(grad_value_, operand, shared_.grad_out[steps_], !kFirst);
    }
  }

  template <bool kFirst>
  SDPA_DEVICE void start_grad_query_and_key(const Scores& grad_scores,
                                            typename GradQuery::Part& grad_query,
                                            KeyAddend& addend) {
    if constexpr (kGradScores) {
      auto operand = to_operand<kOfKey>(grad_scores);
      grad_query_.template start<kFirst>(grad_query, operand, works_, steps_);
      addend.start(grad_key_, operand, shared_.query[steps_], !kFirst);
    }
  }

  template <bool kFirst>
  SDPA_DEVICE void finish_grad_value(ValueAddend& addend) {
    if constexpr (kGradValue) {
      addend.template finish<kGradScores + (kFirst ? 0 : GradQuery::kProducts)>(grad_value_);
      shared_.grad_out_ring.release(steps_);
    }
  }

  SDPA_DEVICE void finish_grad_key(KeyAddend& addend) {
    if constexpr (kGradScores) addend.template finish<0>(grad_key_);
  }

  // For the product that gives this gradient.
  template <GradientOf kGradient>
  SDPA_DEVICE WeightsOf<Element, kQueries> to_operand(const Scores& weights) const {
    if constexpr (Config::kSplit) {
      constexpr bool kOfScores = kGradient == kOfKey;
      return tile::split_weights</*kSigned=*/kOfScores>(
          weights, kOfScores ? query_factors_ : grad_out_factors_);
    } else {
      return tile::to_operand<Element>(weights);
    }
  }

  SDPA_DEVICE const BackwardWork& work() const { return shared_.work[works_]; }
  SDPA_DEVICE int warpgroup() const { return warp_ / 4; }
  SDPA_DEVICE tile::Placement<true> place() const {
    return {work().first_key + 16 * static_cast<int>(warp_), shared_.step[steps_].first_query};
  }
  SDPA_DEVICE Site site() const {
    return {{place(), shared_.step[steps_].head},
            problem_,
            work().sequence,
            work().batch,
            flags_.on_edge(warpgroup()),
            flags_.partial(),
            arguments_.mask.blocks,
            mask_,
            user_};
  }
  SDPA_DEVICE bool has_dropout() const { return Variant::drops(problem_); }
  SDPA_DEVICE uint32_t threshold() const { return dropout_threshold(problem_.dropout.probability); }
  SDPA_DEVICE DropoutStream dropout() const {
    if constexpr (Variant::kDropout) return shared_.dropout[steps_];
    return {};
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  const User& user_;
  BackwardShared<Config>& shared_;
  const uint32_t warp_;
  const PingPong<Config::kWarpgroups, (Config::kPingPong > 0)> ping_pong_;
  GradientWriter<Config> writer_;
  GradQuery grad_query_;
  MaskGradientWriter<Config> grad_mask_;
  MaskReader mask_;
  ScoreMod score_mod_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  StepFlags flags_;
  RowFactors key_factors_, value_factors_;  // These four if kSplit.
  Factors query_factors_, grad_out_factors_;

  tile::Fragment<Config::kHeadDim> grad_key_;
  tile::Fragment<Config::kValueDim> grad_value_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    flash_backward_kernel(const __grid_constant__ BackwardArguments arguments,
                          const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), Config::kBlocks));
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardShared<Config>*>(shared_bytes);
  if (threadIdx.x == 0) {
    ptx::prefetch_map(arguments.key.first());
    ptx::prefetch_map(arguments.query.first());
    ptx::prefetch_map(arguments.value.first());
    ptx::prefetch_map(arguments.grad_out.first());
    shared.initialize(arguments.mask);
  }
  clear_tiles_if_padded<Config>(arguments.problem, shared_bytes,
                                reinterpret_cast<uint8_t*>(shared.read_ahead) - shared_bytes);
  ptx::fence_for_async_units();
  __syncthreads();
  const auto assist = [&](int index) {
    // Of two overlapping passes, the first waits for the kernel before on behalf of both. The
    // second waits only as it ends, so that the next kernel finds both done.
    constexpr bool kLeads = Config::kPassesOverlap && Config::kGradValue;
    constexpr bool kFollows = Config::kPassesOverlap && !Config::kGradValue;
    if (!kFollows && (index > 0 || !Config::kStartsEarly)) ptx::wait_for_previous_kernel();
    if (index == 0) {
      if constexpr (kLeads) ptx::allow_next_kernel();
      BackwardProducer<Config>(arguments, shared).run();
      if constexpr (kFollows) ptx::wait_for_previous_kernel();
      if constexpr (!kLeads) ptx::allow_next_kernel();
    } else if (index <= arguments.store_warps) {
      if constexpr (Config::kHasStoreWarp) StoreWarp<Config>(arguments, shared).run(index - 1);
    } else if constexpr (Config::kProcessDepth) {
      ProcessWarp<Config>(arguments, shared).run(3 - index);
    }
  };
  Config::Warps::dispatch(assist, [&](int warp) {
    // Taken from threadIdx, the index need not keep a register.
    BackwardConsumer<Config>(arguments, user, shared, Config::kIsCrowded ? threadIdx.x / 32 : warp)
        .run();
  });
}

}  // namespace sdpa_ext::flash
