// How the backward kernel takes part in dQ. plan/dq_strategy.h chooses.
//
// dQ sums over all the block's keys, so dS goes through shared memory, and is multiplied one step
// late. By then the other warpgroup's part has long been there: the two never wait for each other,
// and one's exponentials overlap the other's products.
#pragma once

#include "device/sm90/backward/gradient_writer.cuh"

namespace sdpa_ext::flash {

// Computes each step's part of dQ, which the GradientWriter stores or accumulates.
template <class Config>
class FusedGradQuery {
  using Element = typename Config::Element;

 public:
  using Part = typename GradientWriter<Config>::GradQuery;
  static constexpr int kProducts = Config::kOwnAtoms;  // That `start` leaves running.
  static constexpr bool kReadsKeysLate = true;         // In `end_work`.

  SDPA_DEVICE FusedGradQuery(const BackwardArguments& arguments, BackwardShared<Config>& shared,
                             int warp)
      : arguments_(arguments), shared_(shared), warp_(warp) {}

  // Hands over this step's dS, and starts dQ^T = K^T dS^T of the step before.
  template <bool kFirst>
  SDPA_DEVICE void start(Part& part, const tile::Operand<Config::kQueries>& grad_scores,
                         uint32_t work, uint32_t step) {
    if constexpr (!kFirst) shared_.grad_score_ring.wait_until_full(step - 1);
    const uint32_t corner = shared_.grad_scores[step].transposed_block(0, 16 * warp_);
#pragma unroll
    for (int query = 0; query < Config::kQueries; query += 16) {
      ptx::store_matrices_transposed(corner + query * kAtomRowBytes, grad_scores.pairs + query / 4);
    }
    if constexpr (!kFirst) start_product_of(part, work, step - 1);
  }

  // One product was started since.
  template <bool kFirst>
  SDPA_DEVICE void finish(Part& part, GradientWriter<Config>& writer, uint32_t work,
                          uint32_t step) {
    // Straight after the stores, this would wait for them behind the tensor cores' reads.
    ptx::fence_for_async_units();
    if constexpr (!kFirst) finish_product_of<1>(part);
    shared_.grad_score_ring.mark_full(step);
    if constexpr (!kFirst) writer.write_query(part, work, step - 1);
  }

  // Computes the last step's part, and releases the keys.
  SDPA_DEVICE void end_work(GradientWriter<Config>& writer, uint32_t work, uint32_t steps) {
    if (!shared_.work[work].has_steps) return shared_.key_ring.release(work);
    Part part;
    shared_.grad_score_ring.wait_until_full(steps - 1);
    start_product_of(part, work, steps - 1);
    finish_product_of<0>(part);
    shared_.key_ring.release(work);
    writer.write_query(part, work, steps - 1);
  }

 private:
  SDPA_DEVICE void start_product_of(Part& part, uint32_t work, uint32_t step) {
    const auto grad_scores = shared_.grad_scores[step].across(Config::first_own_query(warpgroup()));
#pragma unroll
    for (int atom = 0; atom < Config::kOwnAtoms; ++atom) {
      auto key = shared_.key[work].down(Config::first_own_atom(warpgroup()) + atom);
      start_product<Element, Config::kKeys>(part[atom], key, grad_scores, false);
    }
    if (stores_grad_scores() && warp_ % 4 == 0 && ptx::elect_one()) {
      const BackwardStep queries = shared_.step[step];
      const RowRange rows{shared_.work[work].batch, queries.head, queries.first_query,
                          arguments_.problem.query_length - queries.first_query};
      shared_.grad_scores[step].store_keys(arguments_.grad_mask, rows, shared_.work[work].first_key,
                                           warpgroup());
      ptx::commit_stores();
    }
  }

  template <int kLater>
  SDPA_DEVICE void finish_product_of(Part& part) {
    if (stores_grad_scores() && ptx::elect_one()) ptx::wait_for_sources_read<0>();
#pragma unroll
    for (int atom = 0; atom < Config::kOwnAtoms; ++atom) finish_product<kLater>(part[atom]);
  }

  // The dS in shared memory is also the gradient of a mask that is not broadcast.
  SDPA_DEVICE bool stores_grad_scores() const {
    return Config::Variant::kMask && arguments_.mask_gradient.route == MaskGradientRoute::Rows;
  }
  SDPA_DEVICE int warpgroup() const { return warp_ / 4; }

  const BackwardArguments& arguments_;
  BackwardShared<Config>& shared_;

  const uint32_t warp_;
};

// For a pass that leaves dQ to another.
template <class Config>
struct NoGradQuery {
  struct Part {};
  static constexpr int kProducts = 0;
  static constexpr bool kReadsKeysLate = false;

  SDPA_DEVICE NoGradQuery(const BackwardArguments&, BackwardShared<Config>&, int) {}

  template <bool kFirst>
  SDPA_DEVICE void start(Part&, const auto& /*grad_scores*/, uint32_t, uint32_t) {}
  template <bool kFirst>
  SDPA_DEVICE void finish(Part&, GradientWriter<Config>&, uint32_t, uint32_t) {}
  SDPA_DEVICE void end_work(GradientWriter<Config>&, uint32_t, uint32_t) {}
};

template <class Config>
using GradQueryStrategy =
    Conditional<Config::kGradQuery, FusedGradQuery<Config>, NoGradQuery<Config>>;

}  // namespace sdpa_ext::flash
