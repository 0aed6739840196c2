// The backward's producer warp. It takes tiles of keys, decides which query tiles of which heads
// each one visits, and loads everything.
#pragma once

#include "cuda/flash/backward_layout.cuh"
#include "cuda/ptx/ordering.cuh"

namespace sdpa_ext::flash {

template <class Config>
class BackwardProducer {
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static constexpr bool kHasMask = Config::Variant::kMaskAndDropout;
  // Otherwise the key's buffer is busy until the work before has all but ended.
  static constexpr bool kKeyIsFreeEarly = Config::kKeyStages > 1;

 public:
  SDPA_DEVICE BackwardProducer(const BackwardArguments& arguments, BackwardShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  SDPA_DEVICE void run() {
    const WorkQueue& queue = arguments_.queue;
    for (uint32_t ticket = blockIdx.x; ticket < queue.schedule.size();
         ticket = next_ticket(queue, ticket)) {
      const auto [batch, kv_head, part, plane] = queue.schedule.position(ticket);
      const uint32_t splits = arguments_.splits.count();
      const int first_key = part / splits * kKeys;
      const Sequence sequence = sequence_of(problem_, batch);
      const int rows = key_capacity(problem_, batch, sequence) - first_key;
      if (rows > 0) {
        if constexpr (Config::kPrepares) wait_until_prepared(plane);
        produce({batch, kv_head, plane, first_key, rows, true, sequence}, part % splits);
      } else if (Config::kFinishes && tile::lane() == 0) {
        atomicAdd(arguments_.chores.retired + plane, 1);
      }
    }
    shared_.key_ring.fill(works_, 0, [&](int, ptx::Barrier&) { shared_.work[works_].batch = -1; });
  }

 private:
  SDPA_DEVICE void wait_until_prepared(uint32_t plane) {
    const Chores& chores = arguments_.chores;
    if (plane * chores.tiles_per_plane < chores.prepared_before) return;
    while (!__all_sync(tile::kWholeWarp,
                       ptx::load_acquiring(chores.prepared + plane) == chores.tiles_per_plane)) {
    }
    ptx::fence_for_async_global();
  }

  SDPA_DEVICE void produce(BackwardWork work, uint32_t split) {
    const Interval keys{work.first_key, work.first_key + kKeys};
    const Splits& splits = arguments_.splits;
    const Interval tiles = share_of(tiles_covering(work.sequence.queries_seeing(keys), kQueries),
                                    split / splits.of_heads, splits.of_queries);
    const int group = problem_.group_size();
    Interval heads = share_of({work.kv_head * group, (work.kv_head + 1) * group},
                              split % splits.of_heads, splits.of_heads);

    TileWalk<kHasMask> walk(tiles);
    const auto next_visit = [&] {
      for (; !heads.empty(); ++heads.begin, walk = TileWalk<kHasMask>(tiles)) {
        const Visit visit = walk.next([&](int tile) {
          return coverage_of(arguments_.mask, problem_, work.sequence, work.batch, heads.begin,
                             {tile * kQueries, (tile + 1) * kQueries}, keys);
        });
        if (visit) return visit;
      }
      return Visit{-1, false};
    };

    Visit visit = next_visit();
    work.has_steps = static_cast<bool>(visit);
    if (kKeyIsFreeEarly || !visit) load_key(work);
    if (!visit) load_value(work);
    if (visit && ptx::elect_one()) {
      if (!kKeyIsFreeEarly) Config::KeyTile::prefetch(arguments_.key, key_rows(work));
      if (Config::kGradScores) Config::ValueTile::prefetch(arguments_.value, key_rows(work));
    }
    for (bool first = true; visit; first = false) {
      const int head = heads.begin;
      const Visit following = next_visit();
      load_step(work, head, visit, !following);
      if (first) {
        load_value(work);
        if constexpr (!kKeyIsFreeEarly) load_key(work);
      }
      if (Config::kPrefetch && following && ptx::elect_one()) {
        const RowRange rows = query_rows(work, heads.begin, following.tile);
        Config::QueryTile::prefetch(arguments_.query, rows);
        Config::GradOutTile::prefetch(arguments_.grad_out, rows);
      }
      visit = following;
    }
    ++works_;
  }

  SDPA_DEVICE static Interval share_of(Interval whole, int share, int shares) {
    const int size = ceil_div<uint32_t>(whole.size(), shares);
    return {whole.begin + share * size, lesser(whole.begin + (share + 1) * size, whole.end)};
  }

  SDPA_DEVICE static RowRange key_rows(const BackwardWork& work) {
    return {work.batch, work.kv_head, work.sequence.key_begin + work.first_key,
            work.sequence.key_length - work.first_key};
  }

  SDPA_DEVICE static RowRange query_rows(const BackwardWork& work, int head, int tile) {
    return {work.batch, head, work.sequence.query_begin + tile * kQueries,
            work.sequence.query_length - tile * kQueries};
  }

  SDPA_DEVICE void load_key(const BackwardWork& work) {
    const int bytes = work.has_steps ? Config::KeyTile::kBytes : 0;
    shared_.key_ring.fill(works_, bytes, [&](int stage, ptx::Barrier& full) {
      if (work.has_steps) shared_.key[stage].load(arguments_.key, key_rows(work), full);
      shared_.work[works_] = work;
    });
  }

  SDPA_DEVICE void load_value(const BackwardWork& work) {
    if constexpr (Config::kGradScores) {
    const int bytes = work.has_steps ? Config::ValueTile::kBytes : 0;
    shared_.value_ring.fill(works_, bytes, [&](int, ptx::Barrier& full) {
      if (work.has_steps) shared_.value[0].load(arguments_.value, key_rows(work), full);
    });
    }
  }

  SDPA_DEVICE void load_step(const BackwardWork& work, int head, Visit visit, bool last) {
    using Terms = RowTerms<kQueries>;
    const Interval queries{visit.tile * kQueries, (visit.tile + 1) * kQueries};
    const auto flags = StepFlags::of<Config::kWarpgroups>(visit, last, [&](int warpgroup) {
      const int first_key = work.first_key + warpgroup * kWarpgroupRows;
      return work.sequence.sees_all(queries, {first_key, first_key + kWarpgroupRows});
    });
    const RowRange rows = query_rows(work, head, visit.tile);
    const int block = arguments_.blocks.index(problem_, work.sequence, work.batch, head, visit.tile);

    constexpr int kQueryBytes = Config::QueryTile::kBytes + sizeof(Terms);
    shared_.query_ring.fill(steps_, kQueryBytes, [&](int stage, ptx::Barrier& full) {
      shared_.query[stage].load(arguments_.query, rows, full);
      const Terms* terms = reinterpret_cast<const Terms*>(arguments_.blocks.terms) + block;
      ptx::load_bytes(&shared_.terms[stage], terms, sizeof(Terms), full);
      shared_.step[steps_] = {flags, block, head, queries.begin};
      if constexpr (kHasMask) {
        if (problem_.has_dropout()) {
          shared_.dropout[stage] = dropout_stream(problem_.dropout, work.batch, head);
        }
      }
    });
    if constexpr (kHasMask) {
      if (visit.reads_mask && arguments_.mask.pipelined) {
        shared_.mask_ring.fill(
            masks_++, Config::MaskTile::kBytes, [&](int stage, ptx::Barrier& full) {
              shared_.mask[stage].load(arguments_.mask.map, rows, full, work.first_key);
            });
      }
    }
    shared_.grad_out_ring.fill(steps_++, Config::GradOutTile::kBytes,
                               [&](int stage, ptx::Barrier& full) {
                                 shared_.grad_out[stage].load(arguments_.grad_out, rows, full);
                               });
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  BackwardShared<Config>& shared_;
  uint32_t works_ = 0;
  
  uint32_t steps_ = 0;
  uint32_t masks_ = 0;
};

}  // namespace sdpa_ext::flash
