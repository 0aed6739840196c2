// The backward's producer warp. It takes tiles of keys, decides which query tiles of which heads
// each one visits, and loads everything.
//
// The kernels before write the LSE, delta and the counters, but no input. So the first step's tiles
// are loaded while they still run, unless they also make a map or a copy of the mask.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/sm90/backward/layout.cuh"

namespace sdpa_ext::flash {

template <class Config>
class BackwardProducer {
  using Arguments = typename Config::Arguments;
  using Variant = typename Config::Variant;
  using LoadedTerms = typename Config::LoadedTerms;
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  // Otherwise the key's buffer is busy until the work before has all but ended.
  static constexpr bool kKeyIsFreeEarly = Config::kKeyStages > 1;

 public:
  SDPA_DEVICE BackwardProducer(const Arguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  SDPA_DEVICE void run() {
    const WorkQueue& queue = arguments_.queue;
    // Blocks that wait for each other take even their first work tile from the counter.
    const bool ordered = arguments_.turns.any();
    const MaskSource& mask = arguments_.mask;
    if (ordered || (Variant::Blocks::kSparse && (mask.skips_tiles() || mask.is_copy)))
      wait_for_previous_kernel();
    for (uint32_t work_index = ordered ? take_one(queue.taken) : blockIdx.x;
         work_index < queue.schedule.size();
         work_index = next_work_index(queue, work_index) - (ordered ? gridDim.x : 0)) {
      if (work_index + gridDim.x >= queue.schedule.size()) stop_postprocessing();
      const auto [batch, kv_head, part, batch_head] = queue.schedule.position(work_index);
      const int first_key = part / arguments_.splits.count * kKeys;
      const Sequence sequence = sequence_of(problem_, batch);
      const int rows = key_capacity(problem_, batch, sequence) - first_key;
      if (rows > 0) {
        if constexpr (Config::kPreprocesses) wait_until_preprocessed(batch_head);
        const BackwardWork work{batch, kv_head, batch_head, part, first_key, rows, true, sequence};
        produce(work, route_of(work));
      }
      wait_for_previous_kernel();
      if (Config::kPostprocesses && rows <= 0 && tile::lane() == 0) {
        atomicAdd(arguments_.processing.retired + batch_head, 1);
      }
    }
    stop_postprocessing();
    shared_.key_ring.fill(works_, 0, [&](int, ptx::Barrier&) { shared_.work[works_].batch = -1; });
    if constexpr (Variant::kAnyMask) ptx::finish_copies();  // Of the mask.
  }

 private:
  // A work's steps in order. A place counts through the query tiles, and at each of them through
  // the KV head's query heads.
  struct Route {
    int steps;
    int first_place;
    int stride;
    int first_head;
    const Divisor& heads;

    SDPA_DEVICE int head(int step) const { return first_head + place(step) % heads; }
    SDPA_DEVICE int tile(int step) const { return place(step) / heads; }
    SDPA_DEVICE int place(int step) const { return first_place + step * stride; }
  };

  SDPA_DEVICE Route route_of(const BackwardWork& work) const {
    const Divisor& splits = arguments_.splits.count;
    const int heads = arguments_.group_size.value();
    const Interval queries = work.sequence.queries_seeing({work.first_key, work.first_key + kKeys});
    const Interval tiles = tiles_covering(queries, kQueries);
    const int split = work.part % splits;
    const auto own_places_before = [&](int tile) {
      return (tile * heads + splits.value() - 1 - split) / splits;
    };
    const Interval own{own_places_before(tiles.begin), own_places_before(tiles.end)};
    // Blocks that take turns must all go the same way.
    const bool backwards =
        arguments_.turns.of_queries != nullptr ||
        arguments_.queue.schedule.starts_with_its_batch_head(work.batch_head, work.part);
    return {own.size(), split + (backwards ? own.end - 1 : own.begin) * splits.value(),
            backwards ? -splits.value() : splits.value(), work.kv_head * heads,
            arguments_.group_size};
  }

  // A tile of keys follows the nearest one before it that visits the same queries.
  SDPA_DEVICE Turn turn_at(const BackwardWork& work, int head, Interval queries) const {
    const int own = work.first_key / kKeys;
    TileWalk<Variant::Blocks::kSparse> walk(
        {0, own - work.sequence.keys_seen_by(queries).begin / kKeys});
    const Visit before = walk.next([&](int back) {
      return Variant::Blocks::template coverage<kQueries, kKeys>(
          arguments_.mask.blocks, work.sequence, work.batch, head, queries.begin,
          (own - 1 - back) * kKeys);
    });
    return {static_cast<uint32_t>(before ? own - before.index : 0), own + 1u};
  }

  SDPA_DEVICE static void wait_for_previous_kernel() {
    if constexpr (Config::kStartsEarly) ptx::wait_for_previous_kernel();
  }

  // A tile that they began now could outlast the consumers.
  SDPA_DEVICE void stop_postprocessing() {
    if (Config::kPostprocesses && tile::lane() == 0) atomicExch(&shared_.ending, 1);
  }

  SDPA_DEVICE void wait_until_preprocessed(uint32_t batch_head) {
    const ProcessQueue& processing = arguments_.processing;
    const uint32_t tiles = processing.tiles_per_batch_head.value();
    if (batch_head * tiles < processing.preprocessed_before) return;
    ptx::wait_for_count(processing.preprocessed + batch_head, tiles);
  }

  SDPA_DEVICE void produce(BackwardWork work, const Route& route) {
    TileWalk<Variant::Blocks::kSparse> walk({0, route.steps});
    const auto coverage = [&](int step) {
      if (Variant::kTakesBits && arguments_.mask.visits_all) return kPartial;
      return Variant::Blocks::template coverage<kQueries, kKeys>(
          arguments_.mask.blocks, work.sequence, work.batch, route.head(step),
          route.tile(step) * kQueries, work.first_key);
    };
    Visit visit = walk.next(coverage);
    work.has_steps = static_cast<bool>(visit);
    if (kKeyIsFreeEarly || !visit) load_key(work);
    if (!visit) load_value(work);
    if (visit && ptx::elect_one()) {
      if (!kKeyIsFreeEarly) Config::KeyTile::prefetch(arguments_.key, key_rows(work));
      if (Config::kGradScores) Config::ValueTile::prefetch(arguments_.value, key_rows(work));
    }
    for (bool first = true; visit; first = false) {
      const Visit following = walk.next(coverage);
      load_step(work, route.head(visit.index), route.tile(visit.index), visit, !following);
      if (first) {
        load_value(work);
        if constexpr (!kKeyIsFreeEarly) load_key(work);
        if (Config::kStartsEarly && steps_ == 1) load_first_terms();
      }
      visit = following;
    }
    ++works_;
  }

  SDPA_DEVICE static RowRange key_rows(const BackwardWork& work) {
    return Variant::Keys::rows(work.sequence, work.batch, work.kv_head, work.first_key);
  }

  SDPA_DEVICE static RowRange query_rows(const BackwardWork& work, int head, int tile) {
    return {work.batch, head, work.sequence.query_begin + tile * kQueries,
            work.sequence.query_length - tile * kQueries};
  }

  SDPA_DEVICE void load_key(const BackwardWork& work) {
    const int bytes = work.has_steps ? Config::KeyTile::bytes_of(arguments_.key) : 0;
    shared_.key_ring.fill(works_, bytes, [&](int stage, ptx::Barrier& full) {
      if (work.has_steps) shared_.key[stage].load(arguments_.key, key_rows(work), full);
      shared_.work[works_] = work;
    });
  }

  SDPA_DEVICE void load_value(const BackwardWork& work) {
    if constexpr (Config::kGradScores) {
      const int bytes = work.has_steps ? Config::ValueTile::bytes_of(arguments_.value) : 0;
      shared_.value_ring.fill(works_, bytes, [&](int stage, ptx::Barrier& full) {
        if (work.has_steps) shared_.value[stage].load(arguments_.value, key_rows(work), full);
      });
    }
  }

  // An addition that misses the cache holds up those behind it. One block of a (batch, head)
  // prefetches for all, which pays only if the queue can make up for its delay.
  SDPA_DEVICE void prefetch_accumulator(int block) const {
    const QueryBlocks& blocks = arguments_.blocks;
    if (blocks.accumulator == nullptr || arguments_.queue.taken == nullptr) return;
    ptx::prefetch_bytes_to_l2(
        blocks.accumulator + accumulator_index(block, blocks.chunks, 0, kQueries, 0),
        blocks.chunks * 16 * kQueries * sizeof(float));
  }

  SDPA_DEVICE void load_terms(int stage, int block, ptx::Barrier& full) {
    const auto* stored =
        reinterpret_cast<const typename Config::StoredTerms*>(arguments_.blocks.lse_delta);
    ptx::load_bytes(&shared_.lse_delta[stage], stored + block, sizeof(LoadedTerms), full);
  }

  SDPA_DEVICE void load_first_terms() {
    wait_for_previous_kernel();
    if (ptx::elect_one()) load_terms(0, shared_.step[0].block, shared_.query_ring.full(0));
  }

  SDPA_DEVICE void load_step(const BackwardWork& work, int head, int tile, Visit visit, bool last) {
    const Interval queries{tile * kQueries, (tile + 1) * kQueries};
    const auto flags =
        StepFlags::of<Config::kWarpgroups>(visit, last, arguments_.mask, [&](int warpgroup) {
          const int first_key = work.first_key + warpgroup * kWarpgroupRows;
          if (Variant::kHidesPadding && queries.end > work.sequence.query_length) return false;
          return work.sequence.sees_all(queries, {first_key, first_key + kWarpgroupRows});
        });
    const RowRange rows = query_rows(work, head, tile);
    const int block = arguments_.blocks.index(problem_, work.sequence, work.batch, head, tile);
    const bool ordered = Config::kGradQuery && arguments_.turns.of_queries != nullptr;
    Turn turn{};
    if (ordered) [[unlikely]]
      turn = turn_at(work, head, queries);

    const int bytes = Config::QueryTile::bytes_of(arguments_.query) + sizeof(LoadedTerms);
    shared_.query_ring.fill(steps_, bytes, [&](int stage, ptx::Barrier& full) {
      shared_.query[stage].load(arguments_.query, rows, full);
      if (!Config::kStartsEarly || steps_ > 0) load_terms(stage, block, full);
      shared_.step[steps_] = {flags, block, head, queries.begin};
      if constexpr (Config::kGradQuery) {
        if (ordered) shared_.turn[steps_] = turn;
        if (work.first_key == 0) prefetch_accumulator(block);
      }
      if constexpr (Variant::kDropout) {
        if (Variant::drops(problem_)) {
          shared_.dropout[stage] = dropout_stream(problem_.dropout, work.batch, head);
        }
      }
    });
    if constexpr (Variant::kMask) {
      if (visit.partial && arguments_.mask.pipelined()) {
        shared_.mask[masks_].load(shared_.mask_ring, masks_, arguments_.mask, problem_.mask,
                                  {rows, {work.first_key, work.sequence.key_length}});
        ++masks_;
      }
    }
    shared_.grad_out_ring.fill(steps_++, Config::GradOutTile::bytes_of(arguments_.grad_out),
                               [&](int stage, ptx::Barrier& full) {
                                 shared_.grad_out[stage].load(arguments_.grad_out, rows, full);
                               });
  }

  const Arguments& arguments_;
  const Problem& problem_;
  BackwardShared<Config>& shared_;
  uint32_t works_ = 0;
  uint32_t steps_ = 0;
  uint32_t masks_ = 0;
};

}  // namespace sdpa_ext::flash
