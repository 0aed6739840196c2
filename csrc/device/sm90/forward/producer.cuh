// The forward's producer warp. It takes tiles of work, decides which key tiles each one visits,
// and loads everything. The consumers follow its steps and never see a schedule or a block map.
// It serves dQ's own pass too, and then loads dO with each tile of queries.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/forward/layout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class ForwardProducer {
  using Arguments = typename Config::Arguments;
  using Variant = typename Config::Variant;
  using Work = typename Config::Work;
  using Keys = typename Variant::Keys;
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  // Otherwise the query's buffer is busy until the work before has started its last step.
  static constexpr bool kQueryIsFreeEarly = Config::kQueryStages > 1 || Config::kQueryInRegisters;
  // Dropout's stream is published with the query, and the first keys should not wait for it.
  static constexpr bool kQueryGoesFirst =
      kQueryIsFreeEarly && (!Variant::kDropout || Variant::kAnyMask);
  static constexpr bool kDelaysValues = Config::kLags && !Config::kForGradient;

 public:
  SDPA_DEVICE ForwardProducer(const Arguments& arguments, ForwardShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  SDPA_DEVICE void run() {
    if constexpr (!Config::kSplit) ptx::wait_for_previous_kernel();
    Work::template for_each<Config>(arguments_, [&](const Work& work) { produce(work); });
    if constexpr (Config::kSplit)
      ptx::wait_for_previous_kernel();  // The next waits only for this one.
    if constexpr (Config::kLoaders > 0) {
      request({.rows = {.batch = -1}});
    } else {
      if (kDelaysValues && steps_ > 0) load_value(steps_ - 1, delayed_value_);
    }
    if constexpr (Variant::kDropout) {
      const bool saves = problem_.dropout.draws() && (blockIdx.x | blockIdx.y) == 0;
      if (saves && ptx::elect_one()) forward_state(problem_.dropout, saves);
    }
    shared_.query_ring.fill(works_, 0,
                            [&](int, ptx::Barrier&) { shared_.work[works_].batch = -1; });
    if constexpr (Variant::kAnyMask) ptx::finish_copies();  // Of the mask.
  }

 private:
  SDPA_DEVICE void produce(const Work& work) {
    const Sequence& sequence = work.sequence;
    const Interval queries = work.queries_in(arguments_, 0, kQueries);
    if constexpr (kQueryGoesFirst) load_query(work);
    if (!Variant::kPacksHeads && ptx::elect_one()) prefetch(work);

    const int lead = work.key_lead(kKeys);
    const Interval seen = sequence.keys_seen_by(queries);
    const Interval tiles =
        work.share_of(arguments_, tiles_covering({seen.begin + lead, seen.end + lead}, kKeys));
    const auto tile_at = [&](int index) {
      return Variant::kLastKeysFirst ? tiles.begin + tiles.end - 1 - index : index;
    };
    TileWalk<Variant::Blocks::kSparse> walk(tiles);
    const auto next_visit = [&] {
      const Visit visit = walk.next([&](int index) {
        return Variant::Blocks::template coverage<kQueries, kKeys>(
            arguments_.mask.blocks, sequence, work.batch, work.head, queries.begin,
            tile_at(index) * kKeys);
      });
      return visit ? Visit{tile_at(visit.index), visit.partial} : visit;
    };
    Visit visit = next_visit();
    // Queries that see nothing visit a tile past the last key, which loads as zeros and is hidden.
    if (!visit) visit = {ceil_div(sequence.key_length + lead, kKeys), false};
    if constexpr (Config::kSplit) wait_until_keys_are_split(work);
    for (bool first = true; visit; first = false) {
      const Visit following = next_visit();
      load_step(work, visit, !following);
      if (!kQueryGoesFirst && first) load_query(work);
      visit = following;
    }
  }

  // The kernel starts while split_keys_kernel still runs, but after those before that one.
  SDPA_DEVICE void wait_until_keys_are_split(const Work& work) const {
    const SplitKeys& split = arguments_.split_keys;
    if (split.finished == nullptr) return ptx::wait_for_previous_kernel();
    ptx::wait_for_count(split.finished_of(problem_, work.batch, work.head / arguments_.group_size),
                        SplitKeys::runs(work.sequence.key_length, kKeys, Config::kHeadDim));
  }

  SDPA_DEVICE static RowRange query_rows(const Work& work) {
    return {work.batch, work.head, work.sequence.query_begin + work.first_query,
            work.sequence.query_length - work.first_query};
  }

  // What is needed later, into the L2 cache.
  SDPA_DEVICE void prefetch(const Work& work) const {
    const RowRange rows = query_rows(work);
    if constexpr (!kQueryGoesFirst) Config::QueryTile::prefetch(arguments_.query, rows);
    if constexpr (Config::kForGradient) {
      if constexpr (!kQueryGoesFirst) Config::GradOutTile::prefetch(arguments_.grad_out, rows);
      Config::GradOutTile::prefetch(arguments_.out, rows);
      ptx::prefetch_range_to_l2(
          arguments_.outputs.statistics + problem_.row_index(rows.batch, rows.head, rows.first),
          lesser(rows.count, kQueries));
    }
  }

  SDPA_DEVICE void load_query(const Work& work) {
    int bytes = Config::QueryTile::bytes_of(arguments_.query);
    if constexpr (Config::kForGradient) bytes += Config::GradOutTile::bytes_of(arguments_.grad_out);
    if constexpr (Variant::kPacksHeads) bytes = bytes / kQueries * arguments_.list.packing.rows();
    shared_.query_ring.fill(works_, bytes, [&](int stage, ptx::Barrier& full) {
      if constexpr (Variant::kPacksHeads) {
        shared_.query[stage].load_packed(arguments_.query, query_rows(work),
                                         arguments_.list.packing.queries.value(), full);
      } else {
        shared_.query[stage].load(arguments_.query, query_rows(work), full);
      }
      if constexpr (Config::kForGradient) {
        shared_.grad_out[stage].load(arguments_.grad_out, query_rows(work), full);
      }
      Work& published = shared_.work[works_];
      published = work;
      if constexpr (Variant::kDropout) {
        if (Variant::drops(problem_)) published.dropout = stream_of(work);
      }
    });
    ++works_;
  }

  SDPA_DEVICE DropoutStream stream_of(const Work& work) const {
    RandomState& state = shared_.random_state[0];
    if (works_ == 0) state = forward_state(problem_.dropout, /*saves=*/false);
    return state.stream(problem_.dropout, work.batch, work.head);
  }

  SDPA_DEVICE void load_step(const Work& work, Visit visit, bool last) {
    const Sequence& sequence = work.sequence;
    int first_key = visit.index * kKeys;
    if constexpr (Variant::kPacksHeads) first_key = greater(first_key - work.key_lead(kKeys), 0);
    const Interval keys{first_key, first_key + kKeys};
    const auto flags =
        StepFlags::of<Config::kWarpgroups>(visit, last, arguments_.mask, [&](int warpgroup) {
          const int first_row = warpgroup / Config::kSlices * kWarpgroupRows;
          return sequence.sees_all(work.queries_in(arguments_, first_row, kWarpgroupRows), keys);
        });
    const RowRange rows =
        Keys::rows(sequence, work.batch, work.head / arguments_.group_size, keys.begin);
    if constexpr (Config::kLoaders > 0) {
      Keys::prefetch(problem_, rows);
      request({rows, {keys.begin, flags}});
    } else {
      load_tiles(work, rows, {keys.begin, flags});
    }
    ++steps_;
  }

  SDPA_DEVICE void request(const TileRequest& tile) {
    shared_.request_ring.fill(steps_, 0, [&](int stage, auto&) { shared_.request[stage] = tile; });
  }

  // A forward's step multiplies by its own keys and by the values of the step before, so the loads
  // go in that order too: none waits for a buffer that frees later than its own.
  SDPA_DEVICE void load_tiles(const Work& work, const RowRange& rows, ForwardStep step) {
    constexpr int kFactorBytes = Config::kSplit ? sizeof(KeyTileFactors<kKeys>) : 0;
    const int bytes = Config::KeyTile::bytes_of(arguments_.key) + kFactorBytes;
    shared_.key_ring.fill(steps_, bytes, [&](int stage, ptx::Barrier& full) {
      shared_.key[stage].load(arguments_.key, rows, full);
      shared_.step[stage] = step;
      if constexpr (Config::kSplit) {
        const float* factors = arguments_.split_keys.factors_of(problem_, work.sequence, rows.batch,
                                                                rows.head, step.first_key, kKeys);
        ptx::load_bytes(&shared_.factors[steps_], factors, kFactorBytes, full);
      }
    });
    if constexpr (Variant::kMask) {
      if (step.flags.partial() && arguments_.mask.pipelined()) {
        shared_.mask[masks_].load(shared_.mask_ring, masks_, arguments_.mask, problem_.mask,
                                  {query_rows(work), {step.first_key, work.sequence.key_length}});
        ++masks_;
      }
    }
    if constexpr (!kDelaysValues) {
      load_value(steps_, rows);
    } else {
      if (steps_ > 0) load_value(steps_ - 1, delayed_value_);
      delayed_value_ = rows;
    }
  }

  SDPA_DEVICE void load_value(uint32_t step, const RowRange& rows) {
    shared_.value_ring.fill(step, Config::ValueTile::bytes_of(arguments_.value),
                            [&](int stage, ptx::Barrier& full) {
                              shared_.value[stage].load(arguments_.value, rows, full);
                            });
  }

  const Arguments& arguments_;
  const Problem& problem_;
  ForwardShared<Config>& shared_;
  uint32_t works_ = 0;
  uint32_t steps_ = 0;
  uint32_t masks_ = 0;
  RowRange delayed_value_{};
};

}  // namespace sdpa_ext::flash
