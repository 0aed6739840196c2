// The HVP's pass over keys, in eight products. It runs on the backward's producer: each warpgroup
// owns 64 keys, computes its scores transposed, and keeps the tangents of dK = dSᵀ Q and dV = Pᵀ dO
// in registers. That of the mask's gradient is dṠ itself.
#pragma once

#include "device/ptx/reduction.cuh"
#include "device/sm90/backward/mask_gradient.cuh"
#include "device/sm90/backward/producer.cuh"
#include "device/sm90/tangent/layout.cuh"
#include "device/sm90/tangent/scores.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

template <class Config>
class HvpKeyConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using User = typename Variant::User;
  using MaskReader = PipelinedMaskReader<Variant, BackwardShared<Config>>;
  using Site = score::Site<Element, score::OneHead<true>, MaskReader, User>;
  using Tile = DualBackward<Variant, Site, Config::kQueries>;

 public:
  SDPA_DEVICE HvpKeyConsumer(const HvpKeyArguments& arguments, const User& user,
                             BackwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        user_(user),
        shared_(shared),
        warp_(warp),
        ping_pong_{static_cast<uint32_t>(warp) / 4},
        mask_(arguments.mask, shared, warp) {}

  SDPA_DEVICE void run() {
    ping_pong_.open();
    for (;; ++works_) {
      shared_.key_ring.wait_until_full(works_);
      if (work().batch < 0) break;
      shared_.value_ring.wait_until_full(works_);
      grad_key_.fill(0.f);
      grad_value_.fill(0.f);
      if (work().has_steps) {
        do step();
        while (!step_.flags.last());
      } else {
        release_keys();
      }
      store_results();
    }
    ping_pong_.close();
  }

 private:
  SDPA_DEVICE void step() {
    Tile tile;
    shared_.query_ring.wait_until_full(steps_);
    shared_.grad_out_ring.wait_until_full(steps_);
    step_ = shared_.step[steps_];
    ping_pong_.take();
    start_scores_and_grad_weights(tile);
    ping_pong_.pass();
    score_mod_.prepare(site());

    finish_product<4>(tile.weights.primal);
    tile.recover_weights(score_mod_, site(), shared_.lse_delta[steps_]);
    finish_product<0>(tile.weights.tangent);
    finish_product<0>(tile.grad);
    if (step_.flags.last()) release_keys();
    tile.differentiate(site(), arguments_.tangents, shared_.lse_delta[steps_]);
    auto tangent_weights = tile::to_operand<Element>(tile.weights.tangent);
    auto grad_scores = to_operands<Element>(tile.grad);
    mask_.release(step_.flags.partial());

    ping_pong_.take();
    start_product<Element, Config::kQueries>(grad_value_, tangent_weights,
                                             shared_.grad_out[steps_].down(), true);
    start_tangent_product<Element, Config::kQueries>(grad_key_, grad_scores,
                                                     shared_.query[steps_].down(), true);
    ping_pong_.pass();
    if constexpr (Variant::kMask) emit_to_mask(tile.grad.tangent);
    finish_product<0>(grad_value_);
    finish_product<0>(grad_key_);
    shared_.grad_out_ring.release(steps_);
    shared_.query_ring.release(steps_++);
  }

  // Five commits.
  SDPA_DEVICE void start_scores_and_grad_weights(Tile& tile) {
    const int first_row = ping_pong_.warpgroup * kWarpgroupRows;
    auto key = shared_.key[works_].across(first_row);
    auto value = shared_.value[works_].across(first_row);
    const auto grad_out = shared_.grad_out[steps_].across();
    start_dual_product<Element, Config::kHeadDim>(tile.weights, key, shared_.query[steps_].across(),
                                                  false);
    start_product<Element, Config::kValueDim>(tile.grad.primal, value.primal, grad_out, false);
    start_product<Element, Config::kValueDim>(tile.grad.tangent, value.tangent, grad_out, false);
  }

  SDPA_DEVICE void release_keys() {
    shared_.key_ring.release(works_);
    shared_.value_ring.release(works_);
  }

  // The target starts as zeros, and is float32 wherever several scores share an element.
  SDPA_DEVICE void emit_to_mask(tile::Fragment<Config::kQueries>& grad_scores) const {
    const ScoreTensor& target = arguments_.gradients.mask;
    if (target.data == nullptr) return;
    float* sums = static_cast<float*>(target.data);
    const auto for_each = [&](auto visit) {
      tile::for_each_in(target, grad_scores, place(), work().sequence, work().batch, step_.head,
                        visit);
    };
    if (target.dtype != DType::Float32) {
      for_each([&](float x, int64_t at) { static_cast<Element*>(target.data)[at] = Element(x); });
    } else if (target.query_stride == 0) {
      scatter_key_totals(sums, target, grad_scores, place(), work(), step_.head);
    } else {
      for_each([&](float x, int64_t at) { ptx::add_unless_zero(sums + at, x); });
    }
  }

  SDPA_DEVICE void store_results() const {
    const Splits& splits = arguments_.splits;
    if (splits.count.value() == 1) {
      return store<Element>(arguments_.gradients.key, arguments_.gradients.value, work().kv_head);
    }
    store<float>(splits.key_accumulator, splits.value_accumulator,
                 work().kv_head * splits.count.value() + work().part % splits.count);
  }

  template <class Stored>
  SDPA_DEVICE void store(const RowTensor& key, const RowTensor& value, int head) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowRange rows = work().gradient_rows(place().row(half) - work().first_key);
      const auto row_of = [&](const RowTensor& target) {
        return rows.count > 0 ? target.row<Stored>(rows.batch, head, rows.first) : nullptr;
      };
      tile::store_row(row_of(key), problem_.head_dim, grad_key_, half, problem_.scale);
      tile::store_row(row_of(value), problem_.value_dim, grad_value_, half, 1.f);
    }
  }

  SDPA_DEVICE const BackwardWork& work() const { return shared_.work[works_]; }
  SDPA_DEVICE tile::Placement<true> place() const {
    return {work().first_key + 16 * warp_, step_.first_query};
  }
  SDPA_DEVICE Site site() const {
    return {{place(), step_.head},
            problem_,
            work().sequence,
            work().batch,
            step_.flags.on_edge(ping_pong_.warpgroup),
            step_.flags.partial(),
            arguments_.mask.blocks,
            mask_,
            user_};
  }

  const HvpKeyArguments& arguments_;
  const Problem& problem_;
  const User& user_;
  BackwardShared<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups, true> ping_pong_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  MaskReader mask_;
  typename Variant::ScoreMod score_mod_;
  BackwardStep step_{};

  tile::Fragment<Config::kHeadDim> grad_key_;  // Their tangents.
  tile::Fragment<Config::kValueDim> grad_value_;
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    flash_hvp_key_kernel(const __grid_constant__ HvpKeyArguments arguments,
                         const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), 1));
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<BackwardShared<Config>*>(shared_bytes);
  if (threadIdx.x == 0) shared.initialize(arguments.mask);
  clear_tiles_if_padded<Config>(
      arguments.problem, shared_bytes,
      sizeof(shared.key) + sizeof(shared.query) + sizeof(shared.grad_out) + sizeof(shared.value));
  ptx::fence_for_async_units();
  __syncthreads();
  const auto assist = [&](int index) {
    if (index == 0) BackwardProducer<Config>(arguments, shared).run();
  };
  Config::Warps::dispatch(
      assist, [&](int warp) { HvpKeyConsumer<Config>(arguments, user, shared, warp).run(); });
}

}  // namespace sdpa_ext::flash
