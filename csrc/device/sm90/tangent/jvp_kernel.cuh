// The forward with tangents, in six products. With P the weights and Ṡ the scores' tangents,
//
//   LṠE = rowsum(P Ṡ)        Ȯ = P (Ṡ - LṠE) V + P V̇
//
// LṠE is known only at a row's end. Until then a *centre* stands in for it, as the shift does for
// the maximum, and moves to the mean of Ṡ whenever the shift moves. So a weight that dominates its
// row has next to no tangent, and leaves no rounding error to cancel later.
#pragma once

#include "device/sm90/tangent/query_owner.cuh"

namespace sdpa_ext::flash {

template <class Config>
class JvpConsumer : QueryOwner<Config> {
  using Base = QueryOwner<Config>;
  using Base::arguments_, Base::problem_, Base::shared_, Base::ping_pong_, Base::score_mod_,
      Base::mask_, Base::step_, Base::steps_, Base::works_, Base::site;
  using typename Base::Element, typename Base::Variant;
  using Scores = tile::Fragment<Config::kKeys>;

 public:
  using Base::Base;

  SDPA_DEVICE void run() {
    ping_pong_.open();
    for (; this->receive_work(); ++works_) {
      begin();
      step<true>();
      while (!step_.flags.last()) step<false>();
      closing_step();
      store_results();
    }
    ping_pong_.close();
  }

 private:
  // A warpgroup starts all its products in one turn, and its arithmetic runs beside the other's.
  // Ṡ takes the registers of the last weights, so S goes between them and hides the wait.
  template <bool kFirst>
  SDPA_DEVICE void step() {
    Dual<Scores> scores;
    auto query = shared_.query[works_].across(this->first_row_of_warpgroup());
    const auto key = shared_.key[steps_].across();
    this->receive_keys();
    if constexpr (!kFirst) shared_.value_ring.wait_until_full(steps_ - 1);

    ping_pong_.take();
    if constexpr (!kFirst) start_output();
    start_product<Element, Config::kHeadDim>(scores.primal, query.primal, key.primal, false);
    if constexpr (!kFirst) finish_product<1>(output_);
    start_tangent_product<Element, Config::kHeadDim>(scores.tangent, query, key, false);
    ping_pong_.pass();
    if constexpr (!kFirst) shared_.value_ring.release(steps_ - 1);
    score_mod_.prepare(site());

    finish_product<2>(scores.primal);
    const bool moved = weigh(scores.primal);
    finish_product<0>(scores.tangent);
    shared_.key_ring.release(steps_);
    if (step_.flags.last()) shared_.query_ring.release(works_);
    weigh_tangents(scores);
    if (moved) [[unlikely]]
      centre_on_mean(scores);
    weights_ = to_operands<Element>(scores);
    mask_.release(step_.flags.partial());
    ++steps_;
  }

  SDPA_DEVICE void closing_step() {
    shared_.value_ring.wait_until_full(steps_ - 1);
    ping_pong_.take();
    start_output();
    ping_pong_.pass();
    finish_product<0>(output_);
    shared_.value_ring.release(steps_ - 1);
  }

  SDPA_DEVICE void start_output() {
    start_dual_product<Element, Config::kKeys>(output_, weights_, shared_.value[steps_ - 1].down(),
                                               true);
  }

  SDPA_DEVICE void begin() {
    softmax_ = {};
    centre_[0] = centre_[1] = drift_[0] = drift_[1] = 0.f;
    output_.primal.fill(0.f);
    output_.tangent.fill(0.f);
  }

  // Turns S into P. Returns whether the shifts have moved.
  SDPA_DEVICE bool weigh(Scores& scores) {
    float scale = problem_.scale;
    score_mod_.apply(scores, scale, site(), score::NoChain());
    Variant::MaskMod::hide(scores, site(), -tile::kInfinity);
    const tile::TileSoftmax tile = softmax_.template advance</*kExact=*/false>(scores, scale);
    ptx::pin(scores.values);
    // The branch also keeps ptxas from moving the wait for Ṡ above the exponentials.
    if (tile.moved) [[unlikely]] {
      output_.primal.scale_rows(tile.correction);
      output_.tangent.scale_rows(tile.correction);
      drift_[0] *= tile.correction[0];
      drift_[1] *= tile.correction[1];
    }
    return tile.moved;
  }

  // Turns Ṡ into P (Ṡ - centre).
  SDPA_DEVICE void weigh_tangents(Dual<Scores>& scores) {
    const float scale = complete_tangents<Variant>(scores.tangent, site(), arguments_.tangents);
    float sum[2] = {-0.f, -0.f};
    scores.tangent.for_each([&](float& x, int half, int slot) {
      x = scores.primal(half, slot) * (x * scale - centre_[half]);
      sum[half] += x;
    });
    drift_[0] += sum[0];
    drift_[1] += sum[1];
  }

  SDPA_DEVICE void centre_on_mean(Dual<Scores>& scores) {
    float distance[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      distance[half] = tile::quad_sum(drift_[half]) * softmax_.finish(half).gain;
      centre_[half] += distance[half];
      drift_[half] = 0.f;
    }
    move_centre(output_, distance);
    move_centre(scores, distance);
  }

  template <class Fragment>
  SDPA_DEVICE static void move_centre(Dual<Fragment>& dual, const float (&distance)[2]) {
    dual.tangent.for_each(
        [&](float& x, int half, int slot) { x -= distance[half] * dual.primal(half, slot); });
  }

  SDPA_DEVICE void store_results() {
    const auto of_head = [&](const float* sinks, float otherwise) {
      return sinks != nullptr ? sinks[this->work().head] : otherwise;
    };
    const float sink = of_head(problem_.sinks, -tile::kInfinity);
    const float tangent_sink = of_head(arguments_.tangents.sinks, 0.f);
    float gain[2], distance[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const tile::RowResult row = softmax_.finish(half, sink);
      gain[half] = row.gain;
      distance[half] = tile::quad_sum(drift_[half]) * row.gain;
      if (sink != -tile::kInfinity) {
        const float exponent = sink - row.statistics.shift - row.statistics.log_sum;
        distance[half] += ptx::exp2(exponent * tile::kLog2E) * (tangent_sink - centre_[half]);
      }
      if (tile::first_column_of_lane() == 0 && this->exists(half)) {
        const int64_t index = this->row_index(half);
        arguments_.outputs.statistics[index] = row.statistics;
        arguments_.outputs.lse[index] = row.lse();
        arguments_.tangent_outputs.lse[index] = centre_[half] + distance[half];
      }
    }
    move_centre(output_, distance);
    this->store_rows(arguments_.outputs.out, problem_.value_dim, output_.primal, gain);
    this->store_rows(arguments_.tangent_outputs.out, problem_.value_dim, output_.tangent, gain);
  }

  tile::OnlineSoftmax<Element> softmax_;
  float centre_[2];
  float drift_[2];                              // The lane's share of rowsum(P (Ṡ - centre)).
  Dual<tile::Operand<Config::kKeys>> weights_;  // Of the step before.
  Dual<tile::Fragment<Config::kValueDim>> output_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    flash_jvp_kernel(const __grid_constant__ JvpArguments arguments,
                     const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), 1));
  stream_keys<JvpConsumer, Config>(arguments, user);
}

}  // namespace sdpa_ext::flash
