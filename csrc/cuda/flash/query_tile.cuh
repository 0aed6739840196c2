// What happens to a tile of queries before the backward's products and after them. It is
// prepared: its RowTerms are computed and its sums of dQ zeroed. And it is finished: the sums are
// rounded into dQ. Any number of warps can share a tile.
#pragma once

#include "cuda/flash/arguments.h"
#include "cuda/flash/read_ahead.cuh"
#include "cuda/flash/row_terms.cuh"
#include "cuda/flash/transposed_sums.cuh"

namespace sdpa_ext::flash {

// Warps take eight queries each, in turns.
struct Crew {
  int warp;
  int warps;

  SDPA_DEVICE int first_query(int turn) const { return 8 * (turn * warps + warp); }
};

// A warp's share of a tile, in units of eight queries and 64 columns.
struct Units {
  Crew crew;
  int panel_bits;
  int count;

  SDPA_DEVICE Units(Crew crew, int queries, int columns)
      : crew(crew),
        panel_bits(columns > 128 ? 2 : columns > 64),
        count(ceil_div(greater(queries - 8 * crew.warp, 0), 8 * crew.warps) << panel_bits) {}

  SDPA_DEVICE int turn(uint32_t unit) const { return unit >> panel_bits; }
  SDPA_DEVICE int first_query(int unit) const { return crew.first_query(turn(unit)); }
  SDPA_DEVICE int first_column(int unit) const { return (unit & ((1 << panel_bits) - 1)) * 64; }
};

template <class Element>
class QueryTilePass {
 public:
  // Tiles are numbered plane by plane, in the schedule's order.
  SDPA_DEVICE QueryTilePass(const BackwardArguments& arguments, uint32_t number)
      : arguments_(arguments), problem_(arguments.problem), blocks_(arguments.blocks) {
    const Divisor& per_plane = arguments.chores.tiles_per_plane;
    const WorkPosition position = arguments.queue.schedule.in_plane(number / per_plane, 0);
    const int tile = number % blocks_.tiles;
    batch_ = position.batch;
    head_ = (position.head * per_plane.value() + number % per_plane) / blocks_.tiles;
    const Sequence sequence = sequence_of(problem_, batch_);
    block_ = blocks_.index(problem_, sequence, batch_, head_, tile);
    first_row_ = sequence.query_begin + tile * blocks_.queries;
    rows_ = lesser(sequence.query_length - tile * blocks_.queries, blocks_.queries);
  }

  SDPA_DEVICE bool exists() const { return rows_ > 0; }

  // Returns whether any of the lane's rows has a shift; the crew must pass the union to
  // `record_shift`.
  template <class Reader>
  SDPA_DEVICE bool prepare(Crew crew, Reader&& reader) const {
    if (blocks_.sums != nullptr) {
      const int count = blocks_.sum_chunks * blocks_.queries * 4;
#pragma unroll 4
      for (int i = 32 * crew.warp + tile::lane(); i < count; i += 32 * crew.warps) sums()[i] = {};
    }
    const Units units(crew, blocks_.queries, problem_.value_dim);
    const int member = tile::lane() % 4;
    const auto locate = [&](int unit, int part) {
      const RowTensor& tensor = part % 2 == 0 ? arguments_.outputs.out : arguments_.gradients.out;
      const int query = units.first_query(unit) + tile::first_row_of_lane();
      const int column = units.first_column(unit) + part / 2 * 32 + 8 * member;
      return Part{reinterpret_cast<const uint4*>(row_of(tensor, query) + column),
                  query < rows_ && column < problem_.value_dim};
    };
    // A quad sums four rows together, and then each of its lanes writes the terms of one.
    float delta = 0.f;
    bool any_shift = false;
    reader.stream(units.count, locate, [&](int unit, auto part) {
      const float sum =
          tile::quad_sum(dot<Element>(part(0), part(1)) + dot<Element>(part(2), part(3)));
      const int turn = units.turn(unit);
      if (turn % 4 == member) delta += sum;
      if (unit + 1 < units.count && units.turn(unit + 1) / 4 == turn / 4) return;
      any_shift |=
          write_terms(crew.first_query(turn / 4 * 4 + member) + tile::first_row_of_lane(), delta);
      delta = 0.f;
    });
    return any_shift;
  }

  // One thread calls this.
  SDPA_DEVICE void record_shift(bool any) const {
    *reinterpret_cast<int4*>(terms()) = {any, 0, 0, 0};
  }

  template <class Reader>
  SDPA_DEVICE void finish(Crew crew, Reader&& reader) const {
    const Units units(crew, rows_, problem_.head_dim);
    const auto locate = [&](int unit, int part) {
      const int chunk = units.first_column(unit) / 16 + part;
      const int index = (chunk * blocks_.queries + units.first_query(unit)) * 4 + tile::lane();
      return Part{reinterpret_cast<const uint4*>(sums() + index), chunk < blocks_.sum_chunks};
    };
    reader.stream(units.count, locate, [&](int unit, auto part) {
      const int query = units.first_query(unit) + tile::first_row_of_lane();
      const int column = units.first_column(unit);
      Element* row = query < rows_ ? row_of(arguments_.gradients.query, query) + column : nullptr;
      tile::store_pairs<64>(row, problem_.head_dim - column, [&](int j) {
        const uint4 sums = part(j / 2);
        const float low = __uint_as_float(j % 2 == 0 ? sums.x : sums.z) * problem_.scale;
        const float high = __uint_as_float(j % 2 == 0 ? sums.y : sums.w) * problem_.scale;
        return ptx::transpose_matrix(ptx::pack<Element>(low, high));
      });
    });
  }

 private:
  // Returns whether the query has a shift.
  SDPA_DEVICE bool write_terms(int query, float overlap) const {
    if (query >= blocks_.queries) return false;
    QueryTerms own;
    if (query < rows_) {
      const int64_t index = problem_.row_index(batch_, head_, first_row_ + query);
      const float* grad_lse = arguments_.gradients.lse;
      own = QueryTerms::of<Element>(arguments_.outputs.statistics[index], overlap,
                                    grad_lse != nullptr ? __ldg(grad_lse + index) : 0.f);
    }
    own.store(terms(), blocks_.queries, query);
    return own.recipe.shift != 0.f;
  }

  SDPA_DEVICE float* terms() const {
    return blocks_.terms + int64_t{block_} * floats_in_row_terms(blocks_.queries);
  }

  SDPA_DEVICE float4* sums() const {
    return blocks_.sums + sum_index(block_, blocks_.sum_chunks, 0, blocks_.queries, 0);
  }
  SDPA_DEVICE Element* row_of(const RowTensor& tensor, int query) const {
    return tensor.row<Element>(batch_, head_, first_row_ + query);
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  const QueryBlocks& blocks_;
  int batch_, head_, block_, first_row_, rows_;
};

}  // namespace sdpa_ext::flash
