// The HVP's pass over queries, in seven products. It keeps the tangent of dQ = dS K in registers,
// and leaves each query's terms for the pass over keys.
#pragma once

#include "device/sm90/tangent/query_owner.cuh"

namespace sdpa_ext::flash {

template <class Config>
class HvpQueryConsumer : QueryOwner<Config> {
  using Base = QueryOwner<Config>;
  using Base::arguments_, Base::problem_, Base::shared_, Base::ping_pong_, Base::score_mod_,
      Base::mask_, Base::step_, Base::steps_, Base::works_, Base::site, Base::work;
  using typename Base::Element, typename Base::Variant, typename Base::Site;
  using Tile = DualBackward<Variant, Site, Config::kKeys>;

 public:
  using Base::Base;

  SDPA_DEVICE void run() {
    ping_pong_.open();
    for (; this->receive_work(); ++works_) {
      begin();
      do step();
      while (!step_.flags.last());
      this->store_rows(arguments_.gradients.query, problem_.head_dim, grad_query_,
                       {problem_.scale, problem_.scale});
    }
    ping_pong_.close();
  }

 private:
  // The warpgroups start each of the two batches of products in rotation.
  SDPA_DEVICE void step() {
    Tile tile;
    this->receive_keys();
    shared_.value_ring.wait_until_full(steps_);
    ping_pong_.take();
    start_scores_and_grad_weights(tile);
    ping_pong_.pass();
    score_mod_.prepare(site());

    finish_product<4>(tile.weights.primal);
    tile.recover_weights(score_mod_, site(), terms_);
    finish_product<0>(tile.weights.tangent);
    finish_product<0>(tile.grad);
    shared_.value_ring.release(steps_);
    if (step_.flags.last()) shared_.query_ring.release(works_);
    tile.differentiate(site(), arguments_.tangents, terms_);
    auto grad_scores = to_operands<Element>(tile.grad);
    mask_.release(step_.flags.partial());

    ping_pong_.take();
    start_tangent_product<Element, Config::kKeys>(grad_query_, grad_scores,
                                                  shared_.key[steps_].down(), true);
    ping_pong_.pass();
    finish_product<0>(grad_query_);
    shared_.key_ring.release(steps_++);
  }

  // Five commits.
  SDPA_DEVICE void start_scores_and_grad_weights(Tile& tile) {
    auto query = shared_.query[works_].across(this->first_row_of_warpgroup());
    auto grad_out = shared_.grad_out[works_].across(this->first_row_of_warpgroup());
    const auto value = shared_.value[steps_].across();
    start_dual_product<Element, Config::kHeadDim>(tile.weights, query, shared_.key[steps_].across(),
                                                  false);
    start_product<Element, Config::kValueDim>(tile.grad.primal, grad_out, value.primal, false);
    start_product<Element, Config::kValueDim>(tile.grad.tangent, grad_out, value.tangent, false);
  }

  SDPA_DEVICE void begin() {
    compute_terms(0);
    compute_terms(1);
    publish_terms(0);
    publish_terms(1);
    grad_query_.fill(0.f);
  }

  SDPA_DEVICE void compute_terms(int half) {
    const int64_t index = this->row_index(half);
    const float* grad_lse = arguments_.gradients.lse;
    auto own = LseAndDelta::of<Element>(arguments_.outputs.statistics[index],
                                        dot_grad_out(arguments_.outputs.out, half),
                                        grad_lse != nullptr ? grad_lse[index] : 0.f);
    if (!this->exists(half)) own = LseAndDelta();
    terms_.shift[half] = own.lse.shift;
    terms_.offset[half] = own.lse.offset;
    terms_.tangent_lse[half] = arguments_.tangent_outputs.lse[index];
    terms_.delta[half] = own.delta;
    terms_.tangent_delta[half] = dot_grad_out(arguments_.tangent_outputs.out, half);
  }

  // A quad shares a row, 16 bytes to a lane. A lane with nothing to read repeats another.
  SDPA_DEVICE float dot_grad_out(const RowTensor& rows, int half) const {
    const Element* row = rows.row<Element>(work().batch, work().head, this->stored_row(half));
    const int row_of_tile = this->place().row(half) - work().first_query;
    float sum = 0.f;
#pragma unroll
    for (int first = 0; first < Config::kValueDim; first += 32) {
      const int column = first + 4 * tile::first_column_of_lane();
      const auto* chunk = row + lesser(column, problem_.value_dim - 8);
      const float part = dot<Element>(__ldcs(reinterpret_cast<const uint4*>(chunk)),
                                      shared_.grad_out[works_].chunk(row_of_tile, column));
      sum += column < problem_.value_dim ? part : 0.f;
    }
    return tile::quad_sum(sum);
  }

  // As a QueryTerms of ColumnValues. A tile holds whole blocks.
  SDPA_DEVICE void publish_terms(int half) const {
    const QueryBlocks& blocks = arguments_.blocks;
    const int query = this->place().row(half);
    const int tile = query / blocks.queries;
    if (tile * blocks.queries >= work().sequence.query_length || tile::lane() % 4 != 0) return;
    const int64_t block = blocks.index(problem_, work().sequence, work().batch, work().head, tile);
    const float terms[] = {terms_.shift[half], terms_.offset[half], terms_.tangent_lse[half],
                           terms_.delta[half], terms_.tangent_delta[half]};
    static_assert(sizeof(terms) == sizeof(QueryTerms<float>));
    constexpr int kCount = sizeof(terms) / sizeof(float);
    float* target = blocks.lse_delta + block * kCount * blocks.queries +
                    column_position(query - tile * blocks.queries);
#pragma unroll
    for (int i = 0; i < kCount; ++i) target[i * blocks.queries] = terms[i];
  }

  QueryTerms<float[2]> terms_;
  tile::Fragment<Config::kHeadDim> grad_query_;  // Its tangent.
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    flash_hvp_query_kernel(const __grid_constant__ HvpQueryArguments arguments,
                           const __grid_constant__ typename Config::User user) {
  static_assert(fits_shared_memory(Config::shared_bytes(), 1));
  stream_keys<HvpQueryConsumer, Config>(arguments, user);
}

}  // namespace sdpa_ext::flash
