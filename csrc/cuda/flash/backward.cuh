// The flash backward kernel. Each consumer warpgroup owns 64 keys of the block's tile, keeps their
// dK and dV in registers, and streams tiles of queries past them.
//
// Scores are computed transposed, keys down and queries across, so that P and dS feed dV and dK
// from registers. dQ sums over all the block's keys, so dS goes through shared memory as well, and
// is multiplied one step late. By then the other warpgroup's part has long been there: the two
// never wait for each other, and one's exponentials overlap the other's products.
//
// A pass may compute only some of the three gradients (backward_layout.cuh).
#pragma once

#include "cuda/flash/backward_producer.cuh"
#include "cuda/flash/chores.cuh"
#include "cuda/flash/courier.cuh"
#include "cuda/flash/gradient_writer.cuh"
#include "cuda/flash/mask_gradient.cuh"
#include "cuda/runtime.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_ext::flash {

template <class Config>
class BackwardConsumer {
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  static constexpr int kQueries = Config::kQueries;
  static constexpr bool kGradValue = Config::kGradValue;
  static constexpr bool kGradScores = Config::kGradScores;
  static constexpr bool kGradQuery = Config::kGradQuery;
  using Scores = tile::Fragment<kQueries>;
  using GradQuery = typename GradientWriter<Config>::GradQuery;
  using Terms = FetchedTerms<kQueries>;

 public:
  SDPA_DEVICE BackwardConsumer(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                               int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        shared_(shared),
        warp_(warp),
        writer_(arguments, shared, warp) {}

  SDPA_DEVICE void run() {
    for (;; ++works_) {
      shared_.key_ring.wait_until_full(works_);
      if (work().batch < 0) break;
      if (work().has_steps) {
        step<true>();
        while (!flags_.last()) step<false>();
      } else {
        skip_work();
      }
      end_work();
    }
    writer_.close();
  }

 private:
  template <bool kFirst>
  SDPA_DEVICE void step() {
    shared_.query_ring.wait_until_full(steps_);
    flags_ = shared_.step[steps_].flags;

    const bool any_shift = shared_.terms[steps_].any_shift();
    const Terms offset(shared_.terms[steps_].offset);

    Scores weights, grad_scores, cap_derivative;
    start_scores(weights);
    if constexpr (kGradScores) start_grad_weights<kFirst>(grad_scores);
    finish_product<kGradScores>(weights);
    recover_weights(weights, any_shift, offset, cap_derivative);
    const Terms delta(shared_.terms[steps_].delta);
    hide_weights(weights);

    if constexpr (kGradScores) {
      finish_grad_weights(grad_scores);
      differentiate_softmax(grad_scores, weights, delta, cap_derivative);
    } else {
      if (has_dropout()) tile::drop_weights(weights, place(), dropout(), threshold());
      shared_.grad_out_ring.wait_until_full(steps_);
    }
    if constexpr (kGradValue) {
      auto operand = tile::to_operand<Element>(weights);
      start_product<Element, kQueries>(grad_value_, operand, shared_.grad_out[steps_].down(),
                                       !kFirst);
    }
    constexpr bool kLateGradQuery = kGradQuery && !kFirst;
    GradQuery grad_query;
    if constexpr (kGradScores) {
      auto operand = tile::to_operand<Element>(grad_scores);
      if constexpr (kLateGradQuery) shared_.grad_score_ring.wait_until_full(steps_ - 1);
      if constexpr (kGradQuery) write_grad_scores(operand);
      if constexpr (kLateGradQuery) start_grad_query(grad_query);
      start_product<Element, kQueries>(grad_key_, operand, shared_.query[steps_].down(), !kFirst);
    }
    if constexpr (kGradValue) {
      finish_product<kGradScores + kLateGradQuery * Config::kOwnPanels>(grad_value_);
      shared_.grad_out_ring.release(steps_);
    }
    if constexpr (kGradQuery) {
      // Straight after the stores, this would wait for them behind the tensor cores' reads.
      ptx::fence_for_async_units();
      if constexpr (!kFirst) finish_grad_query<1>(grad_query);
      shared_.grad_score_ring.mark_full(steps_);
      if constexpr (!kFirst) writer_.write_query(grad_query, works_, steps_ - 1);
    }
    if constexpr (kGradScores) finish_product<0>(grad_key_);
    shared_.query_ring.release(steps_++);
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
    if constexpr (!kGradQuery) shared_.key_ring.release(works_);
    if constexpr (kGradValue) {
      const float gain = has_dropout() ? dropout_gain(problem_.dropout.probability) : 1.f;
      writer_.template write_rows<Parcel::ValueRows>(grad_value_, gain, works_);
    }
    if constexpr (kGradQuery) {
      if (work().has_steps) {
        GradQuery grad_query;
        shared_.grad_score_ring.wait_until_full(steps_ - 1);
        start_grad_query(grad_query);
        finish_grad_query<0>(grad_query);
        shared_.key_ring.release(works_);
        writer_.write_query(grad_query, works_, steps_ - 1);
      } else {
        shared_.key_ring.release(works_);
      }
    }
    if constexpr (kGradScores) {
      writer_.template write_rows<Parcel::KeyRows>(grad_key_, problem_.scale, works_);
    }
  }

  SDPA_DEVICE void start_scores(Scores& scores) {
    const auto query = shared_.query[steps_].across();
    auto key = shared_.key[works_].across(warpgroup() * kWarpgroupRows);
    start_product<Element, Config::kHeadDim>(scores, key, query, false);
  }

  template <bool kFirst>
  SDPA_DEVICE void start_grad_weights(Scores& grad_weights) {
    if constexpr (kFirst) shared_.value_ring.wait_until_full(works_);
    shared_.grad_out_ring.wait_until_full(steps_);
    auto value = shared_.value[works_].across(warpgroup() * kWarpgroupRows);
    start_product<Element, Config::kValueDim>(grad_weights, value,
                                              shared_.grad_out[steps_].across(), false);
  }

  SDPA_DEVICE void finish_grad_weights(Scores& grad_weights) {
    finish_product<0>(grad_weights);
    if constexpr (!kGradValue) shared_.grad_out_ring.release(steps_);
    if (flags_.last()) shared_.value_ring.release(works_);
  }

  // Turns scores into the forward's weights, before dropout.
  SDPA_DEVICE void recover_weights(Scores& scores, bool any_shift, const Terms& offset,
                                   Scores& cap_derivative) {
    float scale = problem_.scale;  // What the scores still lack.
    if constexpr (Variant::kEverything) {
      tile::scale_and_cap<Element>(scores, scale, problem_.softcap);
      scale = 1.f;
      if (kGradScores && problem_.softcap != 0.f) {
        cap_derivative.for_each([&](float& x, int half, int slot) {
          x = tile::cap_derivative(scores(half, slot), problem_.softcap);
        });
      }
      add_unpipelined_terms<Element>(scores, place(), problem_, work().sequence, work().batch,
                                     shared_.step[steps_].head,
                                     flags_.reads_mask() && !arguments_.mask.pipelined());
    }

    if constexpr (Variant::kMask) {
      if (reads_mask_tile()) {
        shared_.mask_ring.wait_until_full(masks_);
        shared_.mask[masks_].template add_to<true>(scores, scale, 16 * warp_, arguments_.mask,
                                                   problem_.mask, work().batch,
                                                   shared_.step[steps_].head);
        scale = 1.f;
      }
    }

    if (any_shift) [[unlikely]] {
      const auto* stored = reinterpret_cast<const StoredTerms<kQueries>*>(arguments_.blocks.terms);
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
    scores.for_each([&](float& x, int, int slot) { x = ptx::exp2(x * factor - offset[slot]); });
  }

  SDPA_DEVICE void hide_weights(Scores& weights) {
    // Coming last, the branch also keeps ptxas from moving the wait for dP above the exponentials.
    if (flags_.on_edge(warpgroup())) tile::hide_invisible(weights, place(), work().sequence, 0.f);
    if constexpr (Variant::kMask) {
      if (reads_mask_tile()) shared_.mask_ring.release(masks_++);
    }
  }

  // Turns dP into dS = P * (dP - delta), and applies dropout to P.
  SDPA_DEVICE void differentiate_softmax(Scores& grad, Scores& weights, const Terms& delta,
                                         const Scores& cap_derivative) {
    if (has_dropout()) {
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
    if constexpr (Variant::kMask) {
      emit_mask_gradient<Element, Variant>(arguments_, grad, place(), work(),
                                           shared_.step[steps_].head);
    }
    if (Variant::kEverything && problem_.softcap != 0.f) {
      grad.for_each([&](float& x, int half, int slot) { x *= cap_derivative(half, slot); });
    }
  }

  SDPA_DEVICE void write_grad_scores(const tile::Operand<kQueries>& grad_scores) {
    const uint32_t corner = shared_.grad_scores[steps_].transposed_block(0, 16 * warp_);
#pragma unroll
    for (int query = 0; query < kQueries; query += 16) {
      const uint32_t target = corner + query * kPanelRowBytes;
      ptx::store_matrices_transposed(target, grad_scores.pairs + query / 4);
    }
  }

  // Starts this warpgroup's part of the dQ of the step before.
  SDPA_DEVICE void start_grad_query(GradQuery& grad_query) {
    const auto grad_scores =
        shared_.grad_scores[steps_ - 1].across(Config::first_own_query(warpgroup()));
#pragma unroll
    for (int panel = 0; panel < Config::kOwnPanels; ++panel) {
      auto key = shared_.key[works_].down(Config::first_own_panel(warpgroup()) + panel);
      start_product<Element, Config::kKeys>(grad_query[panel], key, grad_scores, false);
    }
    if (stores_grad_scores() && warp_ % 4 == 0 && ptx::elect_one()) {
      const BackwardStep step = shared_.step[steps_ - 1];
      const RowRange rows{work().batch, step.head, step.first_query,
                          problem_.query_length - step.first_query};
      shared_.grad_scores[steps_ - 1].store_keys(arguments_.mask_gradient.map, rows,
                                                 work().first_key, warpgroup());
      ptx::commit_stores();
    }
  }

  template <int kLater>
  SDPA_DEVICE void finish_grad_query(GradQuery& grad_query) {
    if (stores_grad_scores() && ptx::elect_one()) ptx::wait_for_sources_read<0>();
#pragma unroll
    for (int panel = 0; panel < Config::kOwnPanels; ++panel) {
      finish_product<kLater>(grad_query[panel]);
    }
  }

  SDPA_DEVICE const BackwardWork& work() const { return shared_.work[works_]; }
  SDPA_DEVICE int warpgroup() const { return warp_ / 4; }
  SDPA_DEVICE tile::Placement<true> place() const {
    return {work().first_key + 16 * static_cast<int>(warp_), shared_.step[steps_].first_query};
  }
  SDPA_DEVICE bool reads_mask_tile() const {
    return flags_.reads_mask() && arguments_.mask.pipelined();
  }
  SDPA_DEVICE bool stores_grad_scores() const {
    return Variant::kMask && arguments_.mask_gradient.route == MaskGradientRoute::Rows;
  }
  SDPA_DEVICE bool has_dropout() const { return Variant::drops(problem_); }
  SDPA_DEVICE uint32_t threshold() const { return dropout_threshold(problem_.dropout.probability); }
  SDPA_DEVICE DropoutStream dropout() const {
    if constexpr (Variant::kDropout) return shared_.dropout[steps_];
    return {};
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  BackwardShared<Config>& shared_;
  const uint32_t warp_;
  GradientWriter<Config> writer_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  uint32_t masks_ = 0;
  StepFlags flags_;

  tile::Fragment<Config::kHeadDim> grad_key_;
  tile::Fragment<Config::kValueDim> grad_value_;
};

template <class Config>
__global__ void __launch_bounds__(Config::Warps::kThreads, Config::kBlocks)
    flash_backward_kernel(const __grid_constant__ BackwardArguments arguments) {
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
    if constexpr (!kFollows) ptx::wait_for_previous_kernel();
    if (index == 0) {
      if constexpr (kLeads) ptx::allow_next_kernel();
      BackwardProducer<Config>(arguments, shared).run();
      if constexpr (kFollows) ptx::wait_for_previous_kernel();
      if constexpr (!kLeads) ptx::allow_next_kernel();
    } else if (index == 1) {
      if constexpr (Config::kHasCourier) Courier<Config>(arguments, shared).run();
    } else if constexpr (Config::kChores) {
      ChoreWarp<Config>(arguments, shared).run(index - 2);
    }
  };
  Config::Warps::dispatch(
      assist, [&](int warp) { BackwardConsumer<Config>(arguments, shared, warp).run(); });
}

template <class Config>
void launch_pass(const BackwardArguments& arguments, int blocks, const cuda::Context& context) {
  constexpr int kBytes = sizeof(BackwardShared<Config>);
  static_assert(fits_shared_memory(kBytes, Config::kBlocks));
  cuda::launch<flash_backward_kernel<Config>>(
      {dim3(blocks), Config::Warps::kThreads, kBytes, cuda::Start::Early}, context, arguments);
}

// The queue has a counter for each pass.
template <class Element, class Variant, class Tuning>
void launch_backward(const BackwardArguments& arguments, int blocks, const cuda::Context& context) {
  constexpr int kFromScores = Tuning::kDqKeys ? kOfKey : kOfKey | kOfQuery;
  if constexpr (Tuning::kPasses == 1) {
    launch_pass<BackwardConfig<Element, Variant, Tuning, kOfValue | kFromScores>>(arguments, blocks,
                                                                                  context);
  } else {
    BackwardArguments second = arguments;
    if (second.queue.taken != nullptr) ++second.queue.taken;
    launch_pass<BackwardConfig<Element, Variant, Tuning, kOfValue>>(arguments, blocks, context);
    launch_pass<BackwardConfig<Element, Variant, Tuning, kFromScores>>(second, blocks, context);
  }
}

}  // namespace sdpa_ext::flash
