// The backward's preprocess and postprocess, for one tile of queries. The first computes its LSE
// and delta and zeroes its dQ accumulator. The second rounds that accumulator into dQ. Any number
// of warps can share a tile.
#pragma once

#include "device/ptx/cache_policy.cuh"
#include "device/sm90/backward/accumulator.cuh"
#include "device/sm90/backward/arguments.h"
#include "device/sm90/backward/lse_and_delta.cuh"
#include "device/sm90/backward/read_ahead.cuh"

namespace sdpa_ext::flash {

// Warps take eight queries each, in turns.
struct WarpTeam {
  int warp;
  int warps;

  SDPA_DEVICE int first_query(int turn) const { return 8 * (turn * warps + warp); }
};

// A warp's share of a tile, in units of eight queries and 64 columns.
struct Units {
  WarpTeam team;
  int atom_bits;
  int count;

  SDPA_DEVICE Units(WarpTeam team, int queries, int columns)
      : team(team),
        atom_bits(columns > 128 ? 2 : columns > 64),
        count(ceil_div(greater(queries - 8 * team.warp, 0), 8 * team.warps) << atom_bits) {}

  SDPA_DEVICE int turn(uint32_t unit) const { return unit >> atom_bits; }
  SDPA_DEVICE int first_query(int unit) const { return team.first_query(turn(unit)); }
  SDPA_DEVICE int first_column(int unit) const { return (unit & ((1 << atom_bits) - 1)) * 64; }
};

template <class Element>
class QueryTilePass {
 public:
  // Tiles are numbered one (batch, head) after another, in the schedule's order.
  SDPA_DEVICE QueryTilePass(const ProcessArguments& arguments, uint32_t number)
      : arguments_(arguments), problem_(arguments.problem), blocks_(arguments.blocks) {
    const Divisor& per_batch_head = arguments.processing.tiles_per_batch_head;
    const WorkPosition position =
        arguments.queue.schedule.in_batch_head(number / per_batch_head, 0);
    const int tile = number % blocks_.tiles;
    batch_ = position.batch;
    head_ = (position.head * per_batch_head.value() + number % per_batch_head) / blocks_.tiles;
    const Sequence sequence = sequence_of(problem_, batch_);
    block_ = blocks_.index(problem_, sequence, batch_, head_, tile);
    first_row_ = sequence.query_begin + tile * blocks_.queries;
    rows_ = lesser(sequence.query_length - tile * blocks_.queries, blocks_.queries);
  }

  SDPA_DEVICE bool exists() const { return rows_ > 0; }

  // Asks for all that `preprocess` reads, which waits for one unit at a time.
  SDPA_DEVICE void prefetch(int thread, int threads) const {
    for (int query = thread / 4; query < rows_; query += threads / 4) {
      const int column = thread % 4 * 64;
      if (column >= problem_.value_dim) return;
      ptx::prefetch_to_l2(row_of(arguments_.outputs.out, query) + column);
      ptx::prefetch_to_l2(row_of(arguments_.gradients.out, query) + column);
      if (thread % 32 == 0) {
        ptx::prefetch_to_l2(arguments_.outputs.statistics +
                            problem_.row_index(batch_, head_, first_row_ + query));
      }
    }
  }

  // Returns whether any of the lane's rows has a shift; the team must pass the union to
  // `record_shift`.
  template <class Reader>
  SDPA_DEVICE bool preprocess(WarpTeam team, Reader&& reader) const {
    if (blocks_.accumulator != nullptr) {
      const int count = blocks_.chunks * blocks_.queries * 4;
#pragma unroll 4
      for (int i = 32 * team.warp + tile::lane(); i < count; i += 32 * team.warps)
        accumulator()[i] = {};
    }
    const Units units(team, blocks_.queries, problem_.value_dim);
    const int member = tile::lane() % 4;
    const auto locate = [&](int unit, int part) {
      const RowTensor& tensor = part % 2 == 0 ? arguments_.outputs.out : arguments_.gradients.out;
      const int query = units.first_query(unit) + tile::first_row_of_lane();
      const int column = units.first_column(unit) + part / 2 * 32 + 8 * member;
      return Part{reinterpret_cast<const uint4*>(row_of(tensor, query) + column),
                  query < rows_ && column < problem_.value_dim};
    };
    // A quad sums four rows together, and then each of its lanes writes the LSE and delta of one.
    float delta = 0.f;
    bool any_shift = false;
    reader.stream(units.count, locate, [&](int unit, auto part) {
      const float sum =
          tile::quad_sum(dot<Element>(part(0), part(1)) + dot<Element>(part(2), part(3)));
      const int turn = units.turn(unit);
      if (turn % 4 == member) delta += sum;
      if (unit + 1 < units.count && units.turn(unit + 1) / 4 == turn / 4) return;
      any_shift |= write_lse_and_delta(
          team.first_query(turn / 4 * 4 + member) + tile::first_row_of_lane(), delta);
      delta = 0.f;
    });
    return any_shift;
  }

  // One thread calls this.
  SDPA_DEVICE void record_shift(bool any) const {
    *reinterpret_cast<int4*>(lse_delta()) = {any, 0, 0, 0};
  }

  template <class Reader>
  SDPA_DEVICE void postprocess(WarpTeam team, Reader&& reader) const {
    const Units units(team, rows_, problem_.head_dim);
    const auto locate = [&](int unit, int part) {
      const int chunk = units.first_column(unit) / 16 + part;
      const int index = (chunk * blocks_.queries + units.first_query(unit)) * 4 + tile::lane();
      return Part{reinterpret_cast<const uint4*>(accumulator() + index), chunk < blocks_.chunks};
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
  SDPA_DEVICE bool write_lse_and_delta(int query, float overlap) const {
    if (query >= blocks_.queries) return false;
    LseAndDelta own;
    if (query < rows_) {
      const int64_t index = problem_.row_index(batch_, head_, first_row_ + query);
      const float* grad_lse = arguments_.gradients.lse;
      own = LseAndDelta::of<Element>(arguments_.outputs.statistics[index], overlap,
                                     grad_lse != nullptr ? __ldg(grad_lse + index) : 0.f);
    }
    own.store(lse_delta(), blocks_.queries, query);
    return own.lse.shift != 0.f;
  }

  SDPA_DEVICE float* lse_delta() const {
    return blocks_.lse_delta + int64_t{block_} * floats_in_lse_and_delta(blocks_.queries);
  }

  SDPA_DEVICE float4* accumulator() const {
    return blocks_.accumulator + accumulator_index(block_, blocks_.chunks, 0, blocks_.queries, 0);
  }
  SDPA_DEVICE Element* row_of(const RowTensor& tensor, int query) const {
    return tensor.row<Element>(batch_, head_, first_row_ + query);
  }

  const ProcessArguments& arguments_;
  const Problem& problem_;
  const QueryBlocks& blocks_;
  int batch_, head_, block_, first_row_, rows_;
};

}  // namespace sdpa_ext::flash
