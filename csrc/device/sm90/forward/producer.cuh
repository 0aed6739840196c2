// The forward's producer warp. It takes tiles of work, decides which key tiles each one visits,
// and loads everything. The consumers follow its steps and never see a schedule or a block map.
// It serves dQ's own pass too, and then loads dO with each tile of queries.
#pragma once

#include "device/sm90/forward/layout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class ForwardProducer {
  using Arguments = typename Config::Arguments;
  using Variant = typename Config::Variant;
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  // Otherwise the query's buffer is busy until the work before has started its last step.
  static constexpr bool kQueryIsFreeEarly = Config::kQueryStages > 1 || Config::kQueryInRegisters;

 public:
  SDPA_DEVICE ForwardProducer(const Arguments& arguments, ForwardShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  SDPA_DEVICE void run() {
    const WorkQueue& queue = arguments_.queue;
    for (uint32_t work_index = blockIdx.x; work_index < queue.schedule.size();
         work_index = next_work_index(queue, work_index)) {
      const auto [batch, head, tile, batch_head] = queue.schedule.position(work_index);
      const ForwardWork work{batch, head, tile * kQueries, sequence_of(problem_, batch)};
      if (work.first_query < work.sequence.query_length) produce(work);
    }
    if (!Config::kForGradient && steps_ > 0) load_value(steps_ - 1, delayed_value_);
    shared_.query_ring.fill(works_, 0,
                            [&](int, ptx::Barrier&) { shared_.work[works_].batch = -1; });
    if constexpr (Variant::kAnyMask) ptx::finish_copies();  // Of the mask.
  }

 private:
  SDPA_DEVICE void produce(const ForwardWork& work) {
    const Sequence& sequence = work.sequence;
    const Interval queries{work.first_query, work.first_query + kQueries};
    if constexpr (kQueryIsFreeEarly) load_query(work);
    if (ptx::elect_one()) prefetch(work);

    const Interval seen = tiles_covering(sequence.keys_seen_by(queries), kKeys);
    const Interval tiles = split_of(seen, blockIdx.y, arguments_.splits);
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
    if (!visit) visit = {ceil_div(sequence.key_length, kKeys), false};
    for (bool first = true; visit; first = false) {
      const Visit following = next_visit();
      load_step(work, visit, !following);
      if (!kQueryIsFreeEarly && first) load_query(work);
      visit = following;
    }
  }

  SDPA_DEVICE static RowRange query_rows(const ForwardWork& work) {
    return {work.batch, work.head, work.sequence.query_begin + work.first_query,
            work.sequence.query_length - work.first_query};
  }

  // What is needed later, into the L2 cache.
  SDPA_DEVICE void prefetch(const ForwardWork& work) const {
    const RowRange rows = query_rows(work);
    if constexpr (!kQueryIsFreeEarly) Config::QueryTile::prefetch(arguments_.query, rows);
    if constexpr (Config::kForGradient) {
      if constexpr (!kQueryIsFreeEarly) Config::GradOutTile::prefetch(arguments_.grad_out, rows);
      Config::GradOutTile::prefetch(arguments_.out, rows);
      ptx::prefetch_range_to_l2(
          arguments_.outputs.statistics + problem_.row_index(rows.batch, rows.head, rows.first),
          lesser(rows.count, kQueries));
    }
  }

  SDPA_DEVICE void load_query(const ForwardWork& work) {
    int bytes = Config::QueryTile::bytes_of(arguments_.query);
    if constexpr (Config::kForGradient) bytes += Config::GradOutTile::bytes_of(arguments_.grad_out);
    shared_.query_ring.fill(works_, bytes, [&](int stage, ptx::Barrier& full) {
      shared_.query[stage].load(arguments_.query, query_rows(work), full);
      if constexpr (Config::kForGradient) {
        shared_.grad_out[stage].load(arguments_.grad_out, query_rows(work), full);
      }
      ForwardWork& published = shared_.work[works_];
      published = work;
      if (Variant::drops(problem_)) {
        published.dropout = dropout_stream(problem_.dropout, work.batch, work.head);
      }
    });
    ++works_;
  }

  // A forward's step multiplies by its own keys and by the values of the step before, so the loads
  // go in that order too: none waits for a buffer that frees later than its own.
  SDPA_DEVICE void load_step(const ForwardWork& work, Visit visit, bool last) {
    const Sequence& sequence = work.sequence;
    const Interval keys{visit.index * kKeys, (visit.index + 1) * kKeys};
    const auto flags =
        StepFlags::of<Config::kWarpgroups>(visit, last, arguments_.mask, [&](int warpgroup) {
          const int first_query = work.first_query + warpgroup * kWarpgroupRows;
          return sequence.sees_all({first_query, first_query + kWarpgroupRows}, keys);
        });
    const RowRange rows =
        Variant::Keys::rows(sequence, work.batch, work.head / arguments_.group_size, keys.begin);
    shared_.key_ring.fill(steps_, Config::KeyTile::bytes_of(arguments_.key),
                          [&](int stage, ptx::Barrier& full) {
                            shared_.key[stage].load(arguments_.key, rows, full);
                            shared_.step[stage] = {keys.begin, flags};
                          });
    if constexpr (Variant::kMask) {
      if (visit.partial && arguments_.mask.pipelined()) {
        shared_.mask[masks_].load(shared_.mask_ring, masks_, arguments_.mask, problem_.mask,
                                  {query_rows(work), {keys.begin, sequence.key_length}});
        ++masks_;
      }
    }
    if constexpr (Config::kForGradient) {
      load_value(steps_, rows);
    } else {
      if (steps_ > 0) load_value(steps_ - 1, delayed_value_);
      delayed_value_ = rows;
    }
    ++steps_;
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
