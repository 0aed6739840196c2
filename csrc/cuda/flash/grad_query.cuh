// dQ's own pass, for queries that see few keys. Summing dQ over the backward kernel's blocks would
// then move more bytes than all the inputs and gradients do, so it is cheaper to compute the scores
// a second time.
//
// It is laid out like the forward: each consumer warpgroup owns 64 queries, and keeps their dQ in
// registers. It runs first, and leaves the row terms for the backward kernel.
#pragma once

#include "cuda/flash/forward_block.cuh"
#include "cuda/flash/row_terms.cuh"
#include "cuda/runtime.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/store.cuh"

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
  static_assert(kQueries % kBlockQueries == 0, "A tile must fill whole blocks of terms.");
};

template <class Element, class Variant, class Row>
struct GradQueryConfig : ForwardConfig<Element, Variant, GradQueryTuning<Row>> {
  static_assert(!Variant::kEverything, "The general variant has no pass for dQ.");
  using Arguments = GradQueryArguments;
  static constexpr bool kForGradient = true;
};

template <class Config>
class GradQueryConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using Scores = tile::Fragment<Config::kKeys>;

 public:
  SDPA_DEVICE GradQueryConsumer(const GradQueryArguments& arguments, ForwardShared<Config>& shared,
                                int warp)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), warp_(warp) {}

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
    compute_terms();
    if constexpr (Config::kQueryInRegisters) {
      query_ = shared_.query[works_].to_registers(16 * warp_);
      grad_out_ = shared_.grad_out[works_].to_registers(16 * warp_);
      ptx::fence_for_async_units();
      shared_.query_ring.release(works_);
    }
    publish_terms();
    return true;
  }

  // A quad shares each of its rows, 16 bytes to a lane. The output comes from the L2 cache, and
  // all its loads are in flight together: a lane with nothing to read repeats another's.
  SDPA_DEVICE void compute_terms() {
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
      const auto terms =
          QueryTerms::of<Element>(statistics[half], tile::quad_sum(overlap), grad_lse[half]);
      terms_[half] = place().row(half) < sequence.query_length ? terms : QueryTerms();
    }
    any_shift_ = __any_sync(tile::kWholeWarp,
                            terms_[0].recipe.shift != 0.f || terms_[1].recipe.shift != 0.f);
  }

  SDPA_DEVICE void publish_terms() const {
    constexpr int kQueries = Config::kBlockQueries;
    const uint32_t first_row = place().first_row;
    const int tile = first_row / kQueries;
    if (tile * kQueries >= work().sequence.query_length) return;
    const QueryBlocks& blocks = arguments_.blocks;
    const int block = blocks.index(problem_, work().sequence, work().batch, work().head, tile);
    float* target = blocks.terms + int64_t{block} * floats_in_row_terms(kQueries);
    // The first two lanes of a quad write a row each.
    const int half = tile::lane() % 4;
    const QueryTerms own = half == 0 ? terms_[0] : terms_[1];
    if (half < 2) own.store(target, kQueries, place().row(half) - tile * kQueries);
    // The block's warps write the flags in turn, as often as fills all 16.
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
    float scale = problem_.scale;  // What the scores still lack.
    if constexpr (Variant::kMask) {
      if (step_.flags.reads_mask()) {
        shared_.mask_ring.wait_until_full(masks_);
        shared_.mask[masks_].template add_to<false>(scores, scale, 16 * warp_, arguments_.mask,
                                                    problem_.mask, work().batch, work().head);
        scale = 1.f;
      }
    }
    if (any_shift_) [[unlikely]] {
      scores.for_each(
          [&](float& x, int half, int) { x = __fmul_rn(x, scale) - terms_[half].recipe.shift; });
      scale = 1.f;
    }
    const float factor = scale * tile::kLog2E;
    scores.for_each(
        [&](float& x, int half, int) { x = ptx::exp2(x * factor - terms_[half].recipe.offset); });
    // Coming last, the branch also keeps ptxas from moving the wait for dP above the exponentials.
    if (step_.flags.on_edge(warpgroup())) [[unlikely]] {
      tile::hide_invisible(scores, place(), work().sequence, 0.f);
    }
    if constexpr (Variant::kMask) {
      if (step_.flags.reads_mask()) shared_.mask_ring.release(masks_++);
    }
  }

  // Turns dP into dS = P * (dP - delta).
  SDPA_DEVICE void differentiate_softmax(Scores& grad, const Scores& weights) const {
    if (Variant::drops(problem_)) {
      const float probability = problem_.dropout.probability;
      tile::drop_weights(grad, place(), DropoutStream(work().dropout),
                         dropout_threshold(probability));
      grad.scale(dropout_gain(probability));
    }
    grad.for_each(
        [&](float& x, int half, int slot) { x = weights(half, slot) * (x - terms_[half].delta); });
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
  SDPA_DEVICE tile::Placement<false> place() const {
    return {work().first_query + 16 * static_cast<int>(warp_), step_.first_key};
  }

  const GradQueryArguments& arguments_;
  const Problem& problem_;
  ForwardShared<Config>& shared_;
  const uint32_t warp_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  uint32_t masks_ = 0;
  ForwardStep step_{};

  QueryTerms terms_[2];
  bool any_shift_;  // In the warp.

  tile::Operand<Config::kHeadDim> query_;  // These two if kQueryInRegisters.
  tile::Operand<Config::kValueDim> grad_out_;
  tile::Operand<Config::kKeys> grad_scores_;  // Of the step before.
  tile::Fragment<Config::kHeadDim> grad_query_;
};

template <class Config>
__global__ void __launch_bounds__(Config::Warps::kThreads, 1)
    flash_grad_query_kernel(const __grid_constant__ GradQueryArguments arguments) {
  stream_keys<GradQueryConsumer, Config>(arguments);
}

template <class Element, class Variant, class Tuning>
void launch_grad_query(const GradQueryArguments& arguments, int blocks,
                       const cuda::Context& context) {
  using Config = GradQueryConfig<Element, Variant, Tuning>;
  constexpr int kBytes = sizeof(ForwardShared<Config>);
  static_assert(fits_shared_memory(kBytes, 1));
  cuda::launch<flash_grad_query_kernel<Config>>({dim3(blocks), Config::Warps::kThreads, kBytes},
                                                context, arguments);
}

}  // namespace sdpa_ext::flash
