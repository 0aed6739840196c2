// dQ's own pass, for queries that see few keys. Summing dQ over the backward kernel's blocks would
// then move more bytes than all the inputs and gradients do, so it is cheaper to compute the scores
// a second time.
//
// It is laid out like the forward: each consumer warpgroup owns 64 queries, and keeps their dQ in
// registers. It runs first, and leaves the LSE and delta for the backward kernel.
#pragma once

#include "device/sm90/backward/lse_and_delta.cuh"
#include "device/sm90/forward/block.cuh"
#include "device/tile/dropout.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

// The `dq_` settings of a backward's row, under the forward's names.
template <class Row>
struct GradQueryTuning {
  static constexpr int kHeadDim = Row::kHeadDim;
  static constexpr int kValueDim = Row::kValueDim;
  static constexpr int kQueries = Row::kDqQueries;
  static constexpr int kKeys = Row::kDqKeys;
  static constexpr int kStages = Row::kDqStages;
  static constexpr int kQueryStages = 1;
  static constexpr int kMaskStages = Row::kDqStages - 1;  // Keys are held a step longer.
  static constexpr bool kQueryInRegisters = Row::kDqInRegisters;
  static constexpr bool kLeanProducer = Row::kLeanProducer;

  static constexpr int kBlockQueries = Row::kQueries;  // Of the QueryBlocks.
  static_assert(kQueries % kBlockQueries == 0, "A tile must fill whole blocks of lse_delta.");
};

template <class Element, class Variant, class Row>
struct GradQueryConfig : ForwardConfig<Element, Variant, GradQueryTuning<Row>> {
  static_assert(Variant::kOnlyAdds, "dQ's own pass takes no derivative of a mod.");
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

 public:
  SDPA_DEVICE GradQueryConsumer(const GradQueryArguments& arguments, const User& user,
                                ForwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        user_(user),
        shared_(shared),
        warp_(warp),
        mask_(arguments.mask, shared, warp) {}

  SDPA_DEVICE void run() {
    for (; receive_work(); ++works_) {
      step<true>();
      while (!step_.flags.last()) step<false>();
      start_grad_query();
      finish_grad_query();
      store_grad_query();
    }
  }

 private:
  // Starts this tile's scores and dP, and the last tile's share of dQ. Each product hides the
  // arithmetic on the one before.
  template <bool kFirst>
  SDPA_DEVICE void step() {
    shared_.key_ring.wait_until_full(steps_);
    shared_.value_ring.wait_until_full(steps_);
    step_ = shared_.step[steps_];

    Scores weights, grad_scores;
    start_scores_and_grad_weights(weights, grad_scores);
    score_mod_.prepare(site());
    if constexpr (!kFirst) start_grad_query();

    finish_product<kFirst ? 1 : 2>(weights);
    recover_weights(weights);
    finish_product<kFirst ? 0 : 1>(grad_scores);
    shared_.value_ring.release(steps_);
    if (!Config::kQueryInRegisters && step_.flags.last()) shared_.query_ring.release(works_);
    differentiate_softmax(grad_scores, weights);

    if constexpr (kFirst) {
      grad_query_.fill(0.f);
    } else {
      finish_grad_query();
    }
    grad_scores_ = tile::to_operand<Element>(grad_scores);
    ++steps_;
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
    }
    publish_lse_and_delta();
    return true;
  }

  // A quad shares each of its rows, 16 bytes to a lane. The output comes from the L2 cache, and
  // all its loads are in flight together: a lane with nothing to read repeats another's.
  SDPA_DEVICE void compute_lse_and_delta() {
    constexpr int kParts = ceil_div(Config::kValueDim, 32);
    const Sequence& sequence = work().sequence;
    const auto column_of = [&](int part) { return 32 * part + 4 * tile::first_column_of_lane(); };
    uint4 out[2][kParts];
    RowStatistics statistics[2];
    float grad_lse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = sequence.query_begin + lesser(place().row(half), sequence.query_length - 1);
      const Element* source = arguments_.outputs.out.row<Element>(work().batch, work().head, row);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int column = lesser(column_of(part), problem_.value_dim - 8);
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
    float* target = blocks.lse_delta + int64_t{block} * floats_in_lse_and_delta(kQueries);
    // The first two lanes of a quad write a row each.
    const int half = tile::lane() % 4;
    const LseAndDelta own = half == 0 ? lse_delta_[0] : lse_delta_[1];
    if (half < 2) own.store(target, kQueries, place().row(half) - tile * kQueries);
    // There are 16 flags, one for each 16 queries. A shorter tile repeats its own to fill them.
    const int flag = first_row % kQueries / 16 + tile::lane() * (kQueries / 16);
    if (flag < 16) reinterpret_cast<uint8_t*>(target)[flag] = any_shift_;
  }

  SDPA_DEVICE void start_scores_and_grad_weights(Scores& scores, Scores& grad_weights) {
    const auto start = [&](auto&& query, auto&& grad_out) {
      start_product<Element, Config::kHeadDim>(scores, query, shared_.key[steps_].across(), false);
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

  SDPA_DEVICE void start_grad_query() {
    start_product<Element, Config::kKeys>(grad_query_, grad_scores_, shared_.key[steps_ - 1].down(),
                                          true);
  }

  SDPA_DEVICE void finish_grad_query() {
    finish_product<0>(grad_query_);
    shared_.key_ring.release(steps_ - 1);
  }

  // Turns scores into the forward's weights, before dropout.
  SDPA_DEVICE void recover_weights(Scores& scores) {
    float scale = problem_.scale;
    score_mod_.apply(scores, scale, site(), score::NoChain());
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

  // Turns dP into dS = P * (dP - delta).
  SDPA_DEVICE void differentiate_softmax(Scores& grad, const Scores& weights) const {
    if (Variant::drops(problem_)) {
      const float probability = problem_.dropout.probability;
      tile::drop_weights(grad, place(), DropoutStream(work().dropout),
                         dropout_threshold(probability));
      grad.scale(dropout_gain(probability));
    }
    grad.for_each([&](float& x, int half, int slot) {
      x = weights(half, slot) * (x - lse_delta_[half].delta);
    });
  }

  SDPA_DEVICE void store_grad_query() const {
    const RowTensor& target = arguments_.gradients.query;
    const Sequence& sequence = work().sequence;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = place().row(half);
      Element* start = target.row<Element>(work().batch, work().head, sequence.query_begin + row);
      tile::store_row(row < sequence.query_length ? start : nullptr, problem_.head_dim, grad_query_,
                      half, problem_.scale);
    }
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

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  MaskReader mask_;
  ScoreMod score_mod_;
  ForwardStep step_{};

  LseAndDelta lse_delta_[2];
  bool any_shift_;  // In the warp.

  tile::Operand<Config::kHeadDim> query_;  // These two if kQueryInRegisters.
  tile::Operand<Config::kValueDim> grad_out_;
  tile::Operand<Config::kKeys> grad_scores_;  // Of the step before.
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
