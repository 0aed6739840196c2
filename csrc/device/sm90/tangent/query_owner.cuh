// What the two consumers of the forward's producer that carry tangents have in common. Each
// warpgroup owns 64 queries of the block's tile.
#pragma once

#include "device/sm90/forward/block.cuh"
#include "device/sm90/tangent/layout.cuh"
#include "device/sm90/tangent/scores.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

template <class Config>
class QueryOwner {
 public:
  using Element = typename Config::Element;
  using Variant = typename Config::Variant;
  using MaskReader = PipelinedMaskReader<Variant, ForwardShared<Config>>;
  using Site = score::Site<Element, score::OneHead<false>, MaskReader, typename Config::User>;

  SDPA_DEVICE QueryOwner(const typename Config::Arguments& arguments,
                         const typename Config::User& user, ForwardShared<Config>& shared, int warp)
      : arguments_(arguments),
        problem_(arguments.problem),
        user_(user),
        shared_(shared),
        warp_(warp),
        ping_pong_{static_cast<uint32_t>(warp) / 4},
        mask_(arguments.mask, shared, warp) {}

 protected:
  SDPA_DEVICE bool receive_work() {
    shared_.query_ring.wait_until_full(works_);
    return work().batch >= 0;
  }

  SDPA_DEVICE void receive_keys() {
    shared_.key_ring.wait_until_full(steps_);
    step_ = shared_.step[steps_];
  }

  // Writes the lane's two rows of a tensor that has one for each query.
  template <int kColumns>
  SDPA_DEVICE void store_rows(const RowTensor& target, int columns,
                              const tile::Fragment<kColumns>& rows, const float (&gain)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Element* row = target.row<Element>(work().batch, work().head, stored_row(half));
      tile::store_row(exists(half) ? row : nullptr, columns, rows, half, gain[half]);
    }
  }

  SDPA_DEVICE const ForwardWork& work() const { return shared_.work[works_]; }
  SDPA_DEVICE int first_row_of_warpgroup() const { return ping_pong_.warpgroup * kWarpgroupRows; }
  SDPA_DEVICE tile::Placement<false> place() const {
    return {work().first_query + 16 * warp_, step_.first_key};
  }
  SDPA_DEVICE bool exists(int half) const {
    return place().row(half) < work().sequence.query_length;
  }
  // The last row stands in for those that do not exist.
  SDPA_DEVICE int stored_row(int half) const {
    const Sequence& sequence = work().sequence;
    return sequence.query_begin + lesser(place().row(half), sequence.query_length - 1);
  }
  SDPA_DEVICE int64_t row_index(int half) const {
    return problem_.row_index(work().batch, work().head, stored_row(half));
  }
  SDPA_DEVICE Site site() const {
    return {{place(), work().head},
            problem_,
            work().sequence,
            work().batch,
            step_.flags.on_edge(ping_pong_.warpgroup),
            step_.flags.partial(),
            arguments_.mask.blocks,
            mask_,
            user_};
  }

  const typename Config::Arguments& arguments_;
  const Problem& problem_;
  const typename Config::User& user_;
  ForwardShared<Config>& shared_;
  const int warp_;
  const PingPong<Config::kWarpgroups, true> ping_pong_;

  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t steps_ = 0;
  MaskReader mask_;
  typename Variant::ScoreMod score_mod_;
  ForwardStep step_{};
};

}  // namespace sdpa_ext::flash
