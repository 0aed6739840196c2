// Attention for few queries, which is bound by reading keys and values. All of a block's threads
// copy tiles into a ring of stages. Its warps divide the rows, 16 each, and those left over divide
// each tile's keys or dims; their results meet once, at the end.
#pragma once

#include "device/kv/variants.cuh"
#include "device/ptx/ordering.cuh"
#include "device/sm80/decode/masking.cuh"
#include "device/sm80/decode/products.cuh"
#include "device/tile/softmax.cuh"

namespace sdpa_ext::decode {

template <class ElementType, class VariantType, DecodeTiling kTiling>
struct Config : efficient::Shape<ElementType, VariantType, kTiling.layout()> {
  using Arguments = DecodeArguments;

  static constexpr int kKeys = kTiling.keys;
  static constexpr int kBlocksPerSm = kTiling.blocks_per_sm();
  static constexpr int kFirstStage = kTiling.layout().stage_offset(0);
  static constexpr int kTileBytes = kTiling.layout().tile_bytes(kKeys);
};

// Where a lane's scores lie, in place of score::OneHead: its two rows may differ in head.
struct SeveralHeads {
  static constexpr bool kTransposed = false;
  static constexpr int kMostRows = 2;

  Row rows[2];
  int first_key;

  SDPA_DEVICE int head(int row) const { return rows[row].head; }
  SDPA_DEVICE int query(int row, int) const { return rows[row].query; }
  SDPA_DEVICE int key(int, int slot) const {
    return first_key + tile::first_column_of_lane() + tile::column_of_slot(slot);
  }
};

// Turns products into scores. Returns the scale still pending.
template <class Config, int kStepKeys>
SDPA_DEVICE float complete_scores(tile::Fragment<kStepKeys>& scores, const Problem& problem,
                                  const typename Config::User& user, const Work& work,
                                  const SeveralHeads& place, bool partial) {
  using MaskReader = score::GlobalMaskReader<false>;
  const Sequence& sequence = work.sequence;
  const bool on_edge = !sequence.sees_all({0, sequence.query_length},
                                          {place.first_key, place.first_key + kStepKeys});
  const BlockMap no_map;
  const MaskReader reader;
  const score::Site<typename Config::Element, SeveralHeads, MaskReader, typename Config::User> site{
      place, problem, sequence, work.batch, on_edge, partial, no_map, reader, user};
  float scale = problem.scale;
  typename Config::Variant::ScoreMod mod;
  mod.prepare(site);
  mod.apply(scores, scale, site, score::NoChain());
  Config::Variant::MaskMod::hide(scores, site, -tile::kInfinity);
  return scale;
}

// Each team's 16 rows, which take the place of the stages once the keys are done.
template <class Config>
struct WarpResults {
  alignas(16) float means[Config::kRows][Config::kDim + 8];  // Padded against bank conflicts.
  RowStatistics statistics[Config::kRows];
};

SDPA_DEVICE void write_split(const Arguments& arguments, const Work& work, Row row, int column,
                             const Partial& partial) {
  const Problem& problem = arguments.problem;
  const SplitResults& splits = arguments.splits;
  const int64_t index = splits.index(problem, work.batch, row.head, row.query, work.split);
  *reinterpret_cast<float4*>(splits.means + index * problem.value_dim + column) = partial.mean();
  if (column == 0) splits.statistics[index] = partial.statistics();
}

template <class Config, class Element>
SDPA_DEVICE void merge_warps(const Arguments& arguments, const Work& work,
                             const tile::Fragment<Config::kSliceDim>& out,
                             const tile::OnlineSoftmax<Element>& softmax,
                             WarpResults<Config>& results) {
  const efficient::Warp<Config> warp;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp.first_row() + tile::first_row_of_lane() + 8 * half;
    const tile::RowResult result = softmax.finish(half);
    const int first_column = warp.first_dim() + tile::first_column_of_lane();
    if (first_column == 0) results.statistics[row] = result.statistics;
#pragma unroll
    for (int slot = 0; slot < Config::kSliceDim / 4; slot += 2) {
      const int column = first_column + tile::column_of_slot(slot);
      *reinterpret_cast<float2*>(&results.means[row][column]) = {out(half, slot) * result.gain,
                                                                 out(half, slot + 1) * result.gain};
    }
  }
  __syncthreads();

  constexpr int kThreadsPerRow = Config::kDim / Partial::kColumns;
  for (uint32_t part = threadIdx.x; part < work.rows * kThreadsPerRow; part += Config::kThreads) {
    const int index = part / kThreadsPerRow;
    const int column = part % kThreadsPerRow * Partial::kColumns;
    if (column >= arguments.problem.value_dim) continue;
    Partial partial;
    for (int source = index; source < Config::kRows;
         source += arguments.plan.row_warps * DecodeTiling::kRowsPerWarp) {
      const auto mean = reinterpret_cast<const float4&>(results.means[source][column]);
      partial.absorb(Partial::from(results.statistics[source], mean));
    }
    const Row row = work.row(arguments.problem, index);
    if (arguments.plan.splits == 1) {
      write_result<Element>(arguments.problem, arguments.outputs, work.sequence, work.batch, row,
                            column, partial);
    } else {
      write_split(arguments, work, row, column, partial);
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    decode_kernel(const __grid_constant__ Arguments arguments,
                  const __grid_constant__ typename Config::User user) {
  using Element = typename Config::Element;
  using Keys = typename Config::Variant::Keys;
  constexpr int kKeys = Config::kKeys;
  constexpr int kStages = Config::kStages;
  static_assert(sizeof(WarpResults<Config>) <= Config::shared_bytes());
  const auto tile_at = [](int index) {
    return Tile<Config>(Config::kFirstStage + index * Config::kTileBytes);
  };
  const auto keys_in = [&](int stage) { return tile_at(2 * stage); };
  const auto values_in = [&](int stage) { return tile_at(2 * stage + 1); };

  const Problem& problem = arguments.problem;
  const DecodePlan& plan = arguments.plan;
  const Work work(problem, plan, Config::kRows, kKeys);
  Products<Config>::start_queries(problem, work);
  const TileSurvey survey = survey_tiles<Config>(problem, work);

  // Every call commits one group, so that waiting counts tiles even after the last.
  const ptx::CachePolicy policy = ptx::cache_policy(plan.streams);
  int tile_to_load = survey.skip_empty(0);
  const auto load_next_tile = [&](int stage) {
    if (tile_to_load < work.tiles) {
      const int first_key = work.first_key_of(tile_to_load);
      RowRange rows = Keys::rows(work.sequence, work.batch, work.kv_head, first_key);
      rows.count = work.keys.end - first_key;
      const auto load = [&](Tile<Config> tile, const RowTensor& tensor, int dim) {
        tile.fetch(sm80::stored_rows<Keys, Element>(problem, tensor, rows, dim), 0, policy);
      };
      load(keys_in(stage), problem.key, problem.head_dim);
      load(values_in(stage), problem.value, problem.value_dim);
      tile_to_load = survey.skip_empty(tile_to_load + 1);
    }
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) load_next_tile(stage);

  const Products<Config> products(problem, plan, work);
  const int first_row = products.first_row() + tile::first_row_of_lane();
  SeveralHeads place{{work.row(problem, first_row), work.row(problem, first_row + 8)}};
  tile::OnlineSoftmax<Element> softmax;
  efficient::Sums<Config> out{};

  int stage = 0;
  for (int tile = survey.skip_empty(0); tile < work.tiles; tile = survey.skip_empty(tile + 1)) {
    // Past the barrier, this tile has arrived and no warp still reads the previous one.
    ptx::wait_for_copies<kStages - 2>();
    keys_in(stage).prepare();
    values_in(stage).prepare();
    __syncthreads();
    load_next_tile(stage == 0 ? kStages - 1 : stage - 1);

    const int first_key = work.first_key_of(tile);
    const int key_count = lesser(work.keys.end - first_key, kKeys);
#pragma unroll 1
    for (int step = products.first_step(); step < key_count; step += products.step_stride()) {
      auto scores = products.scores(keys_in(stage), step);
      place.first_key = first_key + step;
      const float scale =
          complete_scores<Config>(scores, problem, user, work, place, !survey.is_full(tile));
      const tile::TileSoftmax weighed =
          softmax.template advance<Config::Variant::kExactMaximum>(scores, scale);
      if (weighed.moved) out[0].scale_rows(weighed.correction);
      products.add_weighted_rows(out, scores, values_in(stage), step);
    }
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }

  ptx::allow_next_kernel();
  __syncthreads();
  merge_warps(arguments, work, out[0], softmax,
              *reinterpret_cast<WarpResults<Config>*>(sm80::shared_memory()));
}

}  // namespace sdpa_ext::decode
