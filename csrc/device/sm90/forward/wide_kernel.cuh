// The flash forward for values over 256 wide. In latent attention they are read from the keys'
// tile.
//
// 64 rows of such an output fill the registers of two warpgroups, so each holds half of the
// columns. The first, the leader, also makes the weights, and leaves a copy for the other. Shared
// memory has room for only two tiles of keys, so a step ends before the next begins, and the next
// but one is loaded meanwhile.
#pragma once

#include "device/sm90/forward/block.cuh"

namespace sdpa_ext::flash {

template <class Element, class Variant, class Tuning>
using WideConfig = ForwardConfig<Element, Variant, Tuning>;

template <class Config>
class WideConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using User = typename Variant::User;
  using MaskReader = score::GlobalMaskReader<false>;
  using Site = score::Site<Element, PackedPlace, MaskReader, User>;
  using Weights = tile::Operand<Config::kKeys>;
  static constexpr int kColumns = Config::kValueDim / Config::kSlices;
  static_assert(Config::kQueries == kWarpgroupRows && !Config::kQueryInRegisters);

 public:
  SDPA_DEVICE WideConsumer(const PackedArguments& arguments, const User& user,
                           ForwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        user_(user),
        shared_(shared),
        slice_(warp / 4),
        first_row_(16 * (warp % 4)) {}

  SDPA_DEVICE void run() {
    for (;; ++works_) {
      shared_.query_ring.wait_until_full(works_);
      const PackedWork& work = shared_.work[works_];
      if (work.batch < 0) return;
      output_.fill(0.f);
      float gain[2];
      slice_ == 0 ? lead(work, gain) : follow(gain);
      work.store_output<Element>(arguments_, first_row_, slice_ * kColumns, output_, gain);
      if (slice_ > 0) shared_.weights_ring.release(copies_++);
    }
  }

 private:
  SDPA_DEVICE void lead(const PackedWork& work, float (&gain)[2]) {
    tile::OnlineSoftmax<Element> softmax;
    Weights weights;
    for (bool last = false; !last;) {
      const ForwardStep step = receive_step();
      last = step.flags.last();
      tile::Fragment<Config::kKeys> scores;
      auto query = shared_.query[works_].across();
      start_product<Element, Config::kHeadDim>(scores, query, shared_.key[steps_].across(), false);
      const MaskReader mask;
      const Site site{work.place(arguments_, first_row_, step.first_key),
                      arguments_.problem,
                      work.sequence,
                      work.batch,
                      step.flags.on_edge(0),
                      false,
                      arguments_.mask.blocks,
                      mask,
                      user_};
      typename Variant::ScoreMod mod;
      mod.prepare(site);
      finish_product<0>(scores);
      if (last) shared_.query_ring.release(works_);

      float scale = arguments_.problem.scale;
      mod.apply(scores, scale, site, score::NoChain());
      Variant::MaskMod::hide(scores, site, -tile::kInfinity);
      const auto tile = softmax.template advance<Variant::kExactMaximum>(scores, scale);
      const float correction[2] = {tile.moved ? tile.correction[0] : 1.f,
                                   tile.moved ? tile.correction[1] : 1.f};
      weights = tile::to_operand<Element>(scores);
      send(weights, correction);
      end_step(weights, correction);
    }
    work.finish_softmax(arguments_, first_row_, softmax, gain);
    send({}, gain);
  }

  SDPA_DEVICE void follow(float (&gain)[2]) {
    shared_.query_ring.release(works_);
    for (bool last = false; !last;) {
      last = receive_step().flags.last();
      float correction[2];
      Weights weights = receive(correction);
      end_step(weights, correction);
      shared_.weights_ring.release(copies_++);
    }
    receive(gain);
  }

  SDPA_DEVICE ForwardStep receive_step() {
    shared_.key_ring.wait_until_full(steps_);
    return shared_.step[steps_];
  }

  SDPA_DEVICE void end_step(Weights& weights, const float (&correction)[2]) {
    if (__any_sync(tile::kWholeWarp, (correction[0] != 1.f) | (correction[1] != 1.f))) {
      output_.scale_rows(correction);
    }
    if constexpr (Variant::kValueInKey) {
      add_values(weights, shared_.key[steps_]);
      shared_.key_ring.release(steps_++);
    } else {
      shared_.key_ring.release(steps_);
      shared_.value_ring.wait_until_full(steps_);
      add_values(weights, shared_.value[steps_]);
      shared_.value_ring.release(steps_++);
    }
  }

  template <class Tile>
  SDPA_DEVICE void add_values(Weights& weights, const Tile& tile) {
    static_assert(kColumns % Tile::kAtomColumns == 0);
    const auto values = tile.down(slice_ * kColumns / Tile::kAtomColumns);
    start_product<Element, Config::kKeys>(output_, weights, values, true);
    finish_product<0>(output_);
  }

  SDPA_DEVICE void send(const Weights& weights, const float (&factors)[2]) {
    auto& copy = shared_.weights[0];
    shared_.weights_ring.wait_until_empty(copies_);
#pragma unroll
    for (int i = 0; i < Config::kKeys / 16; ++i) {
      const uint32_t* pairs = weights.pairs + 4 * i;
      copy.pairs[i][threadIdx.x] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    copy.factors[threadIdx.x] = {factors[0], factors[1]};
    shared_.weights_ring.mark_full(copies_++);
  }

  // The caller releases the copy once it has used it.
  SDPA_DEVICE Weights receive(float (&factors)[2]) {
    const auto& copy = shared_.weights[0];
    shared_.weights_ring.wait_until_full(copies_);
    Weights weights;
#pragma unroll
    for (int i = 0; i < Config::kKeys / 16; ++i) {
      const uint4 pairs = copy.pairs[i][threadIdx.x % 128];
      weights.insert(16 * i, tile::Operand<16>{pairs.x, pairs.y, pairs.z, pairs.w});
    }
    const float2 pair = copy.factors[threadIdx.x % 128];
    factors[0] = pair.x, factors[1] = pair.y;
    return weights;
  }

  const PackedArguments& arguments_;
  const User& user_;
  ForwardShared<Config>& shared_;
  const int slice_;
  const int first_row_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  uint32_t copies_ = 0;
  tile::Fragment<kColumns> output_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocks)
    flash_wide_kernel(const __grid_constant__ PackedArguments arguments,
                      const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), Config::kBlocks));
  stream_keys<WideConsumer, Config>(arguments, user);
}

}  // namespace sdpa_ext::flash
