// dQ's own pass, for queries that see few keys. Summing dQ over the backward kernel's blocks would
// then move more bytes than all the inputs and gradients do, so it is cheaper to compute the scores
// a second time.
//
// It is laid out like the forward: each consumer warpgroup owns 64 queries, and keeps their dQ in
// registers. It runs first, and leaves the LSE and delta for the backward kernel. In float32, which
// always has this pass, it leaves the split queries and output's gradient too.
#pragma once

#include "device/sm90/backward/lse_and_delta.cuh"
#include "device/sm90/forward/block.cuh"
#include "device/tile/dropout.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

// The `dq_` settings of a backward's row, under the forward's names.
template <class Element, class Row>
struct GradQueryTuning {
  static constexpr int kHeadDim = Row::kHeadDim;
  static constexpr int kValueDim = Row::kValueDim;
  static constexpr int kQueries = Row::kDqQueries;
  static constexpr int kKeys = Row::kDqKeys;
  static constexpr int kStages = Row::kDqStages;
  static constexpr int kQueryStages = Row::kDqQueryStages;
  static constexpr int kMaskStages = Row::kDqStages - 1;  // Keys are held a step longer.
  static constexpr bool kQueryInRegisters = Row::kDqInRegisters;
  static constexpr bool kLeanProducer = Row::kLeanProducer;
  // Float32 has no room for the keys of two steps.
  static constexpr bool kLags = !kIsSplit<Element>;
  static constexpr bool kPingPong = Row::kDqPingPong;

  static constexpr int kBlockQueries = Row::kQueries;  // Of the QueryBlocks.
  static_assert(kQueries % kBlockQueries == 0, "A tile must fill whole blocks of lse_delta.");
};

template <class Element, class Variant, class Row>
struct GradQueryConfig : ForwardConfig<Element, Variant, GradQueryTuning<Element, Row>> {
  static_assert(!kIsSplit<Element> || !Row::kDqInRegisters);
  using Arguments = GradQueryArguments;
  static constexpr bool kForGradient = true;

  static constexpr int shared_bytes() { return sizeof(ForwardShared<GradQueryConfig>); }
};

template <class Config>
class GradQueryConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using ScoreMod = typename Variant::ScoreMod;
  using User = typename Variant::User;
  using MaskReader = PipelinedMaskReader<Variant, ForwardShared<Config>>;
  using Site = score::Site<Element, score::OneHead<false>, MaskReader, User, Config>;
  using Scores = tile::Fragment<Config::kKeys>;
  using Scoring = ScoreProduct<Element, Config::kHeadDim, Config::kKeys>;
  using Factors = PrefetchedValues<Config::kKeys, 16>;
  using QueryAddend = Addend<Element, Config::kHeadDim>;

 public:
  SDPA_DEVICE GradQueryConsumer(const GradQueryArguments& arguments, const User& user,
                                ForwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        user_(user),
        shared_(shared),
        warp_(warp),
        ping_pong_{static_cast<uint32_t>(warp) / 4},
        mask_(arguments.mask, shared, warp) {}

  SDPA_DEVICE void run() {
    ping_pong_.open();
    for (; receive_work(); ++works_) {
      if constexpr (Config::kLags) {
        step<false>();
        while (!step_.flags.last()) step<true>();
        add_to_grad_query();
      } else {
        grad_query_.fill(0.f);
        ping_pong_.take();
        do {
          step<false>();
          ping_pong_.take();
          add_to_grad_query();
        } while (!step_.flags.last());
      }
      store_grad_query();
    }
    ping_pong_.close();
  }

 private:
  // Starts this tile's scores and dP, and with kAddsLast the last tile's share of dQ. Each product
  // hides the arithmetic on the one before.
  template <bool kAddsLast>
  SDPA_DEVICE void step() {
    shared_.key_ring.wait_until_full(steps_);
    shared_.value_ring.wait_until_full(steps_);
    step_ = shared_.step[steps_];
    if constexpr (Config::kSplit) key_factors_ = Factors(shared_.factors[steps_].key);

    Scores weights, grad_scores, derivative;
    Scoring scoring;
    QueryAddend addend;
    start_scores_and_grad_weights(weights, scoring, grad_scores);
    score_mod_.prepare(site());
    if constexpr (kAddsLast) start_grad_query(addend);
    ping_pong_.pass();

    scoring.template finish<1 + kAddsLast>(weights);
    recover_weights(weights, derivative);
    finish_product<kAddsLast>(grad_scores);
    shared_.value_ring.release(steps_);
    if (!Config::kQueryInRegisters && step_.flags.last()) shared_.query_ring.release(works_);
    differentiate(grad_scores, weights, derivative);

    if constexpr (kAddsLast) {
      finish_grad_query(addend);
    } else if constexpr (Config::kLags) {
      grad_query_.fill(0.f);
    }
    if constexpr (Config::kSplit) {
      grad_scores_ = tile::split_weights(grad_scores, key_factors_);
    } else {
      grad_scores_ = tile::to_operand<Element>(grad_scores);
    }
    ++steps_;
  }

  SDPA_DEVICE void add_to_grad_query() {
    QueryAddend addend;
    start_grad_query(addend);
    if (step_.flags.last()) ping_pong_.pass();
    finish_grad_query(addend);
  }

  SDPA_DEVICE bool receive_work() {
    shared_.query_ring.wait_until_full(works_);
    if (work().batch < 0) return false;
    compute_lse_and_delta();
    if constexpr (Config::kQueryInRegisters) {
      query_ = shared_.query[works_].to_registers(16 * warp_);
      grad_out_ = shared_.grad_out[works_].to_registers(16 * warp_);
      ptx::fence_for_async_units();
      shared_.query_ring.release(works_);
    } else if constexpr (Config::kSplit) {
      query_factors_ = split(shared_.query[works_], problem_.head_dim, arguments_.copies.query);
      grad_out_factors_ =
          split(shared_.grad_out[works_], problem_.value_dim, arguments_.copies.grad_out);
    }
    publish_lse_and_delta();
    return true;
  }

  template <class Tile>
  SDPA_DEVICE RowFactors split(Tile& rows, int columns, const RowTensor& copy) const {
    return rows.split(warp_, columns, {row_of(copy, 0), row_of(copy, 1)});
  }

  // A quad shares each of its rows, 16 bytes to a lane. The output comes from the L2 cache, and
  // all its loads are in flight together: a lane with nothing to read repeats another's.
  SDPA_DEVICE void compute_lse_and_delta() {
    constexpr int kChunk = 16 / sizeof(Element);
    constexpr int kParts = ceil_div(Config::kValueDim, 4 * kChunk);
    const Sequence& sequence = work().sequence;
    const auto column_of = [&](int part) { return kChunk * (4 * part + tile::lane() % 4); };
    uint4 out[2][kParts];
    RowStatistics statistics[2];
    float grad_lse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = sequence.query_begin + lesser(place().row(half), sequence.query_length - 1);
      const Element* source = arguments_.outputs.out.row<Element>(work().batch, work().head, row);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int column = lesser(column_of(part), problem_.value_dim - kChunk);
        out[half][part] = __ldcs(reinterpret_cast<const uint4*>(source + column));
      }
      const int64_t index = problem_.row_index(work().batch, work().head, row);
      statistics[half] = arguments_.outputs.statistics[index];
      grad_lse[half] = arguments_.gradients.lse != nullptr ? arguments_.gradients.lse[index] : 0.f;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp_ + tile::first_row_of_lane() + 8 * half;
      float overlap = 0.f;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint4 grad_out = shared_.grad_out[works_].chunk(row, column_of(part));
        const float sum = dot<Element>(out[half][part], grad_out);
        overlap += column_of(part) < problem_.value_dim ? sum : 0.f;
      }
      const auto lse_delta =
          LseAndDelta::of<Element>(statistics[half], tile::quad_sum(overlap), grad_lse[half]);
      lse_delta_[half] = place().row(half) < sequence.query_length ? lse_delta : LseAndDelta();
    }
    any_shift_ = __any_sync(tile::kWholeWarp,
                            lse_delta_[0].lse.shift != 0.f || lse_delta_[1].lse.shift != 0.f);
  }

  SDPA_DEVICE void publish_lse_and_delta() const {
    constexpr int kQueries = Config::kBlockQueries;
    const uint32_t first_row = place().first_row;
    const int tile = first_row / kQueries;
    if (tile * kQueries >= work().sequence.query_length) return;
    const QueryBlocks& blocks = arguments_.blocks;
    const int block = blocks.index(problem_, work().sequence, work().batch, work().head, tile);
    float* target =
        blocks.lse_delta + int64_t{block} * floats_in_lse_and_delta(kQueries, Config::kSplit);
    // The first two lanes of a quad write a row each.
    const int half = tile::lane() % 4;
    const LseAndDelta own = half == 0 ? lse_delta_[0] : lse_delta_[1];
    const int query = place().row(half) - tile * kQueries;
    if (half < 2) {
      own.store(target, kQueries, query);
      if constexpr (Config::kSplit) {
        const auto of = [&](const RowFactors& rows) { return half == 0 ? rows.of[0] : rows.of[1]; };
        LseDeltaAndFactors<kQueries>::store_factors(target, query, of(query_factors_),
                                                    of(grad_out_factors_));
      }
    }
    // There are 16 flags, one for each 16 queries. A shorter tile repeats its own to fill them.
    const int flag = first_row % kQueries / 16 + tile::lane() * (kQueries / 16);
    if (flag < 16) reinterpret_cast<uint8_t*>(target)[flag] = any_shift_;
  }

  SDPA_DEVICE void start_scores_and_grad_weights(Scores& scores, Scoring& scoring,
                                                 Scores& grad_weights) {
    const auto start = [&](auto&& query, auto&& grad_out) {
      scoring.start(scores, query, shared_.key[steps_].across());
      start_product<Element, Config::kValueDim>(grad_weights, grad_out,
                                                shared_.value[steps_].across(), false);
    };
    if constexpr (Config::kQueryInRegisters) {
      start(query_, grad_out_);
    } else {
      const int first_row = warpgroup() * kWarpgroupRows;
      start(shared_.query[works_].across(first_row), shared_.grad_out[works_].across(first_row));
    }
  }

  SDPA_DEVICE void start_grad_query(QueryAddend& addend) {
    addend.start(grad_query_, grad_scores_, shared_.key[steps_ - 1]);
  }

  SDPA_DEVICE void finish_grad_query(QueryAddend& addend) {
    addend.template finish<0>(grad_query_);
    shared_.key_ring.release(steps_ - 1);
  }

  // Turns scores into the forward's weights, before dropout, and finds the mods' derivative.
  SDPA_DEVICE void recover_weights(Scores& scores, Scores& derivative) {
    if constexpr (Config::kSplit) {
      query_factors_.restore(scores, key_factors_);
      value_factors_ = Factors(shared_.factors[steps_].value);
    }
    float scale = problem_.scale;
    if (ScoreMod::has_derivative(problem_)) derivative.fill(1.f);
    score_mod_.apply(scores, scale, site(),
                     [&](int half, int slot, float factor) { derivative(half, slot) *= factor; });
    if (any_shift_) [[unlikely]] {
      scores.for_each(
          [&](float& x, int half, int) { x = __fmul_rn(x, scale) - lse_delta_[half].lse.shift; });
      scale = 1.f;
    }
    const float factor = scale * tile::kLog2E;
    scores.for_each(
        [&](float& x, int half, int) { x = ptx::exp2(x * factor - lse_delta_[half].lse.offset); });
    // Coming last, its branch also keeps ptxas from moving the wait for dP above the exponentials.
    Variant::MaskMod::hide(scores, site(), 0.f);
    mask_.release(step_.flags.partial());
  }

  // Turns dP into dS = P * (dP - delta), and takes that back through the mods.
  SDPA_DEVICE void differentiate(Scores& grad, const Scores& weights,
                                 const Scores& derivative) const {
    if constexpr (Config::kSplit) grad_out_factors_.restore(grad, value_factors_);
    if (Variant::drops(problem_)) {
      const float probability = problem_.dropout.probability;
      tile::drop_weights(grad, place(), DropoutStream(work().dropout),
                         dropout_threshold(probability));
      grad.scale(dropout_gain(probability));
    }
    grad.for_each([&](float& x, int half, int slot) {
      x = weights(half, slot) * (x - lse_delta_[half].delta);
    });
    if (ScoreMod::has_derivative(problem_)) {
      grad.for_each([&](float& x, int half, int slot) { x *= derivative(half, slot); });
    }
  }

  SDPA_DEVICE void store_grad_query() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tile::store_row(row_of(arguments_.gradients.query, half), problem_.head_dim, grad_query_,
                      half, problem_.scale);
    }
  }

  // One of the lane's two rows, or null if it does not exist.
  SDPA_DEVICE Element* row_of(const RowTensor& tensor, int half) const {
    const Sequence& sequence = work().sequence;
    const int row = place().row(half);
    Element* start = tensor.row<Element>(work().batch, work().head, sequence.query_begin + row);
    return row < sequence.query_length ? start : nullptr;
  }

  SDPA_DEVICE const ForwardWork& work() const { return shared_.work[works_]; }
  SDPA_DEVICE int warpgroup() const { return warp_ / 4; }
  SDPA_DEVICE Site site() const {
    const ForwardWork& work = shared_.work[works_];
    return {{place(), work.head},
            problem_,
            work.sequence,
            work.batch,
            step_.flags.on_edge(warpgroup()),
            step_.flags.partial(),
            arguments_.mask.blocks,
            mask_,
            user_};
  }
  SDPA_DEVICE tile::Placement<false> place() const {
    return {work().first_query + 16 * static_cast<int>(warp_), step_.first_key};
  }

  const GradQueryArguments& arguments_;
  const Problem& problem_;
  const User& user_;
  ForwardShared<Config>& shared_;
  const uint32_t warp_;
  const PingPong<Config::kWarpgroups, Config::kPingPong> ping_pong_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  MaskReader mask_;
  ScoreMod score_mod_;
  ForwardStep step_{};

  LseAndDelta lse_delta_[2];
  bool any_shift_;  // In the warp.

  tile::Operand<Config::kHeadDim> query_;  // These two if kQueryInRegisters.
  tile::Operand<Config::kValueDim> grad_out_;
  RowFactors query_factors_, grad_out_factors_;  // These four if kSplit.
  Factors key_factors_, value_factors_;
  WeightsOf<Element, Config::kKeys> grad_scores_;  // Of the step before.
  tile::Fragment<Config::kHeadDim> grad_query_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    flash_grad_query_kernel(const __grid_constant__ GradQueryArguments arguments,
                            const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), 1));
  stream_keys<GradQueryConsumer, Config>(arguments, user);
}

}  // namespace sdpa_ext::flash
