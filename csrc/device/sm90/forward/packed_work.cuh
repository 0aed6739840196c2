// A work tile that packs heads, and comes from a WorkList. It has the interface of ForwardWork.
#pragma once

#include "device/sm90/forward/work.cuh"
#include "device/splits/take_work.cuh"
#include "device/tile/softmax.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

// Where a warp's scores lie, in place of score::OneHead.
struct PackedPlace {
  static constexpr bool kTransposed = false;
  static constexpr int kMostRows = 2;

  const Divisor& heads;
  int first_head;
  int first_query;
  int first_row;     // Of the warp, in its tile.
  int first_column;  // Its first key.
  int key_origin;

  SDPA_DEVICE int row(int half) const { return first_row + tile::first_row_of_lane() + 8 * half; }
  SDPA_DEVICE int head(int half) const { return first_head + row(half) % heads; }
  SDPA_DEVICE int query(int half, int = 0) const { return first_query + row(half) / heads; }
  SDPA_DEVICE int key(int, int slot) const {
    return first_column + tile::first_column_of_lane() + tile::column_of_slot(slot);
  }
};

struct PackedWork : ListedTile {
  using Place = PackedPlace;

  Sequence sequence;
  int key_origin;  // Where a tile of keys starts, within the first.
  DropoutStream dropout;

  template <class Config, class Visitor>
  SDPA_DEVICE static void for_each(const PackedArguments& arguments, Visitor visit) {
    const WorkList& list = arguments.list;
    for (WorkTaker taker(arguments.problem, list); taker.take();) {
      const Sequence sequence = sequence_of(arguments.problem, taker.listed.batch);
      const auto tile =
          ListedTile::of(taker.listed, sequence.query_length, list.packing, taker.index);
      if (tile.splits > 1 && tile::lane() == 0)
        list.slot_tiles[tile.first_slot + tile.split] = tile;
      const uint32_t* origins = arguments.key_origins;
      const uint32_t origin = origins != nullptr ? origins[tile.batch] % Config::kKeys : 0;
      visit(PackedWork{tile, sequence, static_cast<int>(origin)});
    }
  }

  SDPA_DEVICE Interval queries_in(const PackedArguments& arguments, int first_row, int rows) const {
    const Packing& packing = arguments.list.packing;
    const int last = lesser((first_row + rows - 1) / packing.heads, packing.queries.value() - 1);
    return {first_query + first_row / packing.heads, first_query + last + 1};
  }

  SDPA_DEVICE int key_lead(int tile_keys) const { return (tile_keys - key_origin) % tile_keys; }

  SDPA_DEVICE Interval share_of(const PackedArguments&, Interval key_tiles) const {
    return split_of(key_tiles, split, splits);
  }

  SDPA_DEVICE Place place(const PackedArguments& arguments, int first_row, int first_key) const {
    return {arguments.list.packing.heads, head, first_query, first_row, first_key, key_origin};
  }

  // These two write a warp's finished rows: to the outputs, or to a slot if the keys are split.
  template <class Softmax>
  SDPA_DEVICE void finish_softmax(const PackedArguments& arguments, int first_row,
                                  const Softmax& softmax, float (&gain)[2]) const {
    const Problem& problem = arguments.problem;
    // The first two lanes of a quad write a row each.
    const int half = tile::lane() % 4;
    const Row own = row_at(arguments, first_row, half % 2);
    const bool has_sink = (problem.sinks != nullptr) & !own.is_split;
    const float sink = has_sink ? problem.sinks[own.head] : -tile::kInfinity;
    const auto sink_of = [&](int half) { return __shfl_sync(tile::kWholeWarp, sink, half, 4); };
    const tile::RowResult results[2] = {softmax.finish(0, sink_of(0)),
                                        softmax.finish(1, sink_of(1))};
    gain[0] = results[0].gain, gain[1] = results[1].gain;
    if ((half >= 2) | !own.exists) return;
    const tile::RowResult result = half == 0 ? results[0] : results[1];
    if (own.is_split) {
      arguments.list.results.statistics[own.result] = result.statistics;
    } else {
      const int64_t index = problem.row_index(own.batch, own.head, own.stored);
      arguments.outputs.lse[index] = result.lse();
      arguments.outputs.statistics[index] = result.statistics;
    }
  }

  template <class Element, int kColumns>
  SDPA_DEVICE void store_output(const PackedArguments& arguments, int first_row, int first_column,
                                const tile::Fragment<kColumns>& output,
                                const float (&gain)[2]) const {
    const int value_dim = arguments.problem.value_dim;
    const Row rows[2] = {row_at(arguments, first_row, 0), row_at(arguments, first_row, 1)};
    const auto store = [&](auto start_of) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto* const start = start_of(rows[half]) + first_column;
        tile::store_row(rows[half].exists ? start : nullptr, value_dim - first_column, output, half,
                        gain[half]);
      }
    };
    if (rows[0].is_split) [[unlikely]] {
      store([&](const Row& row) { return arguments.list.results.means + row.result * value_dim; });
    } else {
      store([&](const Row& row) {
        return arguments.outputs.out.row<Element>(row.batch, row.head, row.stored);
      });
    }
  }

 private:
  // One of a lane's two. It is read from shared memory at once, since each read there waits behind
  // the tensor cores'.
  struct Row {
    int batch, head, stored;
    int64_t result;  // Among the splits'.
    bool is_split, exists;
  };

  SDPA_DEVICE Row row_at(const PackedArguments& arguments, int first_row, int half) const {
    const Packing& packing = arguments.list.packing;
    const Place rows = place(arguments, first_row, 0);
    const bool exists =
        (rows.row(half) < packing.rows()) & (rows.query(half) < sequence.query_length);
    return {batch,
            rows.head(half),
            sequence.query_begin + rows.query(half),
            result_index(packing, rows.row(half)),
            splits > 1,
            exists};
  }
};

}  // namespace sdpa_ext::flash
