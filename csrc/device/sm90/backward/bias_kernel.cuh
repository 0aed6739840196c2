// The own pass of a broadcast bias's gradient. A float32 accumulator for dS is slow once it
// outgrows the L2 cache, and its sums have no order. For narrow heads it is cheap to compute S and
// dP again.
//
// A block owns a tile of the bias, and keeps its gradient in registers. It streams the queries,
// keys, values and output's gradient of the tile's *sharers*: the (batch, head) pairs that add that
// tile to their scores. Each consumer warpgroup has 64 of the queries. The pass runs after the
// backward kernel, which leaves it the LSE and delta.
#pragma once

#include "device/ptx/ordering.cuh"
#include "device/score/variants.cuh"
#include "device/sm90/backward/lse_and_delta.cuh"
#include "device/sm90/pipeline/mask_tile.cuh"
#include "device/sm90/pipeline/product.cuh"
#include "device/sm90/pipeline/roles.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

// A tile of the bias, and the sharers that one block sums.
struct GradBiasWork {
  int batch;  // These two are the first sharer's.
  int head;
  int first_query;
  int first_key;
  int split;
  Interval sharers;

  SDPA_DEVICE static GradBiasWork at(const GradBiasArguments& arguments, uint32_t index,
                                     int tile_keys) {
    const auto take = [&](const Divisor& count) {
      const int digit = index % count;
      index = index / count;
      return digit;
    };
    const int first_key = take(arguments.key_tiles) * tile_keys;
    const int first_query = take(arguments.query_tiles) * GradBiasArguments::kQueries;
    const int head = take(arguments.bias_heads);
    const int batch = take(arguments.bias_batch);
    const int split = index;
    return {batch,     head,  first_query,
            first_key, split, split_of({0, arguments.sharers}, split, arguments.splits)};
  }

  SDPA_DEVICE RowRange queries_of(const GradBiasArguments& arguments, int sharer) const {
    return {batch + static_cast<int>(sharer / arguments.sharing_heads),
            head + static_cast<int>(sharer % arguments.sharing_heads), first_query,
            arguments.problem.query_length - first_query};
  }
};

template <class Config>
struct GradBiasShared;

template <class ElementType, class VariantType, class Row>
struct GradBiasConfig {
  using Element = ElementType;
  using Variant = VariantType;
  using Arguments = GradBiasArguments;
  using User = typename Variant::User;

  static constexpr bool kSplit = false;
  static constexpr int kHeadDim = Row::kHeadDim;
  static constexpr int kValueDim = Row::kValueDim;
  static constexpr int kQueries = Arguments::kQueries;
  static constexpr int kKeys = Row::kBiasKeys;
  static constexpr int kStepKeys = Arguments::kStepKeys;
  static constexpr int kSteps = kKeys / kStepKeys;           // For each sharer.
  static constexpr int kKeyStages = 10 - kKeys / kStepKeys;  // What the bias leaves room for.
  static_assert(kKeys % kStepKeys == 0 && kSteps <= kKeyStages);

  using Warps = Roles<kQueries / kWarpgroupRows, /*kLeanProducer=*/false>;
  using QueryTile = SharedTile<Element, kQueries, kHeadDim>;
  using GradOutTile = SharedTile<Element, kQueries, kValueDim>;
  using KeyTile = SharedTile<Element, kStepKeys, kHeadDim>;
  using ValueTile = SharedTile<Element, kStepKeys, kValueDim>;
  using BiasTile = AlignedMaskTile<Element, kQueries, kKeys>;

  static constexpr int kThreads = Warps::kThreads;
  static constexpr int shared_bytes() { return sizeof(GradBiasShared<GradBiasConfig>); }
};

template <class Config>
struct GradBiasShared {
  Stages<typename Config::QueryTile, 2> query;
  Stages<typename Config::GradOutTile, 2> grad_out;
  Stages<typename Config::KeyTile, Config::kKeyStages> key;
  Stages<typename Config::ValueTile, Config::kKeyStages> value;
  typename Config::BiasTile bias;
  Stages<uint32_t, 2> visited;  // A bit for each step of a work. Published with its bias.

  Ring<2> query_ring;                 // And of the output's gradient.
  Ring<Config::kKeyStages> key_ring;  // And of the values.
  Ring<1> bias_ring;

  SDPA_DEVICE void initialize() {
    const Arrivals consumers = Arrivals::warps(Config::Warps::kConsumerWarps);
    query_ring.initialize(Arrivals::thread(), consumers);
    key_ring.initialize(Arrivals::thread(), consumers);
    bias_ring.initialize(Arrivals::thread(), consumers);
  }
};

template <class Config>
class GradBiasProducer {
  static constexpr int kStepKeys = Config::kStepKeys;

 public:
  SDPA_DEVICE GradBiasProducer(const GradBiasArguments& arguments, GradBiasShared<Config>& shared)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared) {}

  SDPA_DEVICE void run() {
    for (uint32_t index = blockIdx.x; index < arguments_.works; index += gridDim.x, ++works_) {
      const auto work = GradBiasWork::at(arguments_, index, Config::kKeys);
      const uint32_t visited = steps_to_visit(work);
      // The bias's only buffer is busy until the work before ends.
      for (int sharer = work.sharers.begin; sharer < work.sharers.end; ++sharer) {
        if (visited != 0) load_sharer(work, work.queries_of(arguments_, sharer), visited);
        if (sharer == work.sharers.begin) load_bias(work, visited);
      }
    }
  }

 private:
  // Those in which any sharer sees a score.
  SDPA_DEVICE uint32_t steps_to_visit(const GradBiasWork& work) const {
    const Sequence sequence = sequence_of(problem_, 0);
    const Interval keys =
        sequence.keys_seen_by({work.first_query, work.first_query + Config::kQueries});
    uint32_t visited = 0;
    for (int i = tile::lane(); i < work.sharers.size() * Config::kSteps; i += 32) {
      const int step = i % Config::kSteps;
      const int first_key = work.first_key + step * kStepKeys;
      if (keys.empty() || first_key >= keys.end || first_key + kStepKeys <= keys.begin) continue;
      const RowRange rows = work.queries_of(arguments_, work.sharers.begin + i / Config::kSteps);
      const Coverage coverage =
          Config::Variant::Blocks::template coverage<Config::kQueries, kStepKeys>(
              arguments_.mask.blocks, sequence, rows.batch, rows.head, rows.first, first_key);
      if (coverage != kEmpty) visited |= 1 << step;
    }
    return __reduce_or_sync(tile::kWholeWarp, visited);
  }

  SDPA_DEVICE void load_bias(const GradBiasWork& work, uint32_t visited) {
    if (ptx::elect_one()) shared_.visited[works_] = visited;
    shared_.bias.load(shared_.bias_ring, works_, arguments_.mask, problem_.mask,
                      {work.queries_of(arguments_, 0), {work.first_key, problem_.key_length}});
  }

  SDPA_DEVICE void load_sharer(const GradBiasWork& work, const RowRange& queries,
                               uint32_t visited) {
    const int query_bytes = Config::QueryTile::bytes_of(arguments_.query) +
                            Config::GradOutTile::bytes_of(arguments_.grad_out);
    shared_.query_ring.fill(sharers_++, query_bytes, [&](int stage, ptx::Barrier& full) {
      shared_.query[stage].load(arguments_.query, queries, full);
      shared_.grad_out[stage].load(arguments_.grad_out, queries, full);
    });
    const int key_bytes =
        Config::KeyTile::bytes_of(arguments_.key) + Config::ValueTile::bytes_of(arguments_.value);
    const int kv_head = queries.head / arguments_.group_size;
    for (; visited != 0; visited &= visited - 1) {
      const int first_key = work.first_key + (__ffs(visited) - 1) * kStepKeys;
      const RowRange keys{queries.batch, kv_head, first_key, problem_.key_length - first_key};
      shared_.key_ring.fill(steps_++, key_bytes, [&](int stage, ptx::Barrier& full) {
        shared_.key[stage].load(arguments_.key, keys, full);
        shared_.value[stage].load(arguments_.value, keys, full);
      });
    }
  }

  const GradBiasArguments& arguments_;
  const Problem& problem_;
  GradBiasShared<Config>& shared_;
  uint32_t works_ = 0;
  uint32_t sharers_ = 0;
  uint32_t steps_ = 0;
};

template <class Config>
class GradBiasConsumer {
  using Element = typename Config::Element;
  static constexpr int kStepKeys = Config::kStepKeys;
  using Scores = tile::Fragment<kStepKeys>;

  struct RowTerms {
    LseAndDelta of[2];
  };

 public:
  SDPA_DEVICE GradBiasConsumer(const GradBiasArguments& arguments, GradBiasShared<Config>& shared,
                               int warp)
      : arguments_(arguments), problem_(arguments.problem), shared_(shared), warp_(warp) {}

  SDPA_DEVICE void run() {
    for (uint32_t index = blockIdx.x; index < arguments_.works; index += gridDim.x, ++works_) {
      const auto work = GradBiasWork::at(arguments_, index, Config::kKeys);
      RowTerms next = fetch_terms(work, work.sharers.begin);
      for (Scores& sum : sums_) sum.fill(0.f);
      shared_.bias_ring.wait_until_full(works_);
      const uint32_t visited = shared_.visited[works_];
      for (int sharer = work.sharers.begin; sharer < work.sharers.end && visited != 0; ++sharer) {
        const RowTerms terms = next;
        next = fetch_terms(work, lesser(sharer + 1, work.sharers.end - 1));
        add_sharer(terms, visited);
      }
      shared_.bias_ring.release(works_);
      store(work);
    }
  }

 private:
  SDPA_DEVICE void add_sharer(const RowTerms& terms, uint32_t visited) {
    const bool any_shift =
        __any_sync(tile::kWholeWarp, terms.of[0].lse.shift != 0.f || terms.of[1].lse.shift != 0.f);
    shared_.query_ring.wait_until_full(sharers_);
#pragma unroll
    for (int i = 0; i < Config::kSteps; ++i) {
      if (visited >> i & 1) step(sums_[i], i * kStepKeys, terms, any_shift);
    }
    shared_.query_ring.release(sharers_++);
  }

  // sum += P (dP - delta). Scores that are not seen may add anything, since `store` drops them.
  SDPA_DEVICE void step(Scores& sum, int first_column, const RowTerms& terms, bool any_shift) {
    Scores weights, grad_weights;
    tile::Operand<16> bias[kStepKeys / 16];
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
      bias[i] =
          shared_.bias.template pairs_at<false>(16 * warp_, first_column + 16 * i, arguments_.mask);
    }
    auto query = shared_.query[sharers_].across(warp_ / 4 * kWarpgroupRows);
    auto grad_out = shared_.grad_out[sharers_].across(warp_ / 4 * kWarpgroupRows);
    shared_.key_ring.wait_until_full(steps_);
    start_product<Element, Config::kHeadDim>(weights, query, shared_.key[steps_].across(), false);
    start_product<Element, Config::kValueDim>(grad_weights, grad_out,
                                              shared_.value[steps_].across(), false);
    finish_product<1>(weights);
#pragma unroll
    for (int i = 0; i < kStepKeys / 16; ++i) {
      shared_.bias.add_pairs(weights, problem_.scale, 16 * i, bias[i]);
    }
    if (any_shift) [[unlikely]]
      weights.for_each([&](float& x, int half, int) { x -= terms.of[half].lse.shift; });
    weights.for_each([&](float& x, int half, int) {
      x = ptx::exp2(x * tile::kLog2E - terms.of[half].lse.offset);
    });
    finish_product<0>(grad_weights);
    shared_.key_ring.release(steps_++);
    sum.for_each([&](float& x, int half, int slot) {
      x = fmaf(weights(half, slot), grad_weights(half, slot) - terms.of[half].delta, x);
    });
  }

  SDPA_DEVICE RowTerms fetch_terms(const GradBiasWork& work, int sharer) const {
    const QueryBlocks& blocks = arguments_.blocks;
    const RowRange rows = work.queries_of(arguments_, sharer);
    const int first_block = (rows.batch * problem_.heads + rows.head) * blocks.per_head;
    RowTerms terms;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = lesser(place(work).row(half), problem_.query_length - 1);
      const int64_t block = first_block + query / arguments_.block_queries;
      terms.of[half] =
          LseAndDelta::load(blocks.lse_delta + block * floats_in_lse_and_delta(blocks.queries),
                            blocks.queries, query % arguments_.block_queries);
    }
    return terms;
  }

  SDPA_DEVICE void store(const GradBiasWork& work) {
    const Sequence sequence = sequence_of(problem_, 0);
    const ScoreTensor& gradient = arguments_.gradient;
#pragma unroll
    for (int i = 0; i < Config::kSteps; ++i) {
      const tile::Placement<false> at = place(work, i * kStepKeys);
      if (problem_.window.bounded()) {
        sums_[i].for_each([&](float& x, int half, int slot) {
          const int distance = at.key(half, slot) - at.query(half, slot);
          if (distance < sequence.lowest || distance > sequence.highest) x = 0.f;
        });
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t offset =
            gradient.offset(work.batch, work.head, at.row(half), at.first_column);
        const auto store_to = [&](auto* target) {
          tile::store_row(at.row(half) < problem_.query_length ? target + offset : nullptr,
                          problem_.key_length - at.first_column, sums_[i], half, 1.f);
        };
        if (arguments_.parts.data != nullptr) {
          store_to(arguments_.parts.template row<float>(0, work.split, 0));
        } else {
          store_to(static_cast<Element*>(gradient.data));
        }
      }
    }
  }

  SDPA_DEVICE tile::Placement<false> place(const GradBiasWork& work, int first_column = 0) const {
    return {work.first_query + 16 * static_cast<int>(warp_), work.first_key + first_column};
  }

  const GradBiasArguments& arguments_;
  const Problem& problem_;
  GradBiasShared<Config>& shared_;
  const uint32_t warp_;
  uint32_t works_ = 0;  // These count what has been finished, and so index what is current.
  uint32_t sharers_ = 0;
  uint32_t steps_ = 0;
  Scores sums_[Config::kSteps];
};

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    flash_grad_bias_kernel(const __grid_constant__ GradBiasArguments arguments,
                           const __grid_constant__ typename Config::User) {
  static_assert(fits_shared_memory(Config::shared_bytes(), 1));
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<GradBiasShared<Config>*>(shared_bytes);
  if (threadIdx.x == 0) shared.initialize();
  clear_tiles_if_padded<Config>(arguments.problem, shared_bytes,
                                reinterpret_cast<uint8_t*>(&shared.bias) - shared_bytes);
  ptx::fence_for_async_units();
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  Config::Warps::dispatch(
      [&](int index) {
        if (index == 0) GradBiasProducer<Config>(arguments, shared).run();
      },
      [&](int warp) { GradBiasConsumer<Config>(arguments, shared, warp).run(); });
}

}  // namespace sdpa_ext::flash
