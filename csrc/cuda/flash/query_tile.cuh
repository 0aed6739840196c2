// What happens to a tile of queries before the backward's products and after them. It is
// prepared: its RowTerms are computed and its sums of dQ zeroed. And it is finished: the sums are
// rounded into dQ. Any number of warps can share a tile.
#pragma once

#include "cuda/flash/arguments.h"
#include "cuda/flash/row_terms.cuh"
#include "cuda/flash/shared_tile.cuh"
#include "cuda/flash/transposed_sums.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_ext::flash {

struct Crew {
  int warp;
  int warps;
};

template <class Element>
class QueryTilePass {
 public:
  // Tiles are numbered plane by plane, in the schedule's order.
  SDPA_DEVICE QueryTilePass(const BackwardArguments& arguments, uint32_t number)
      : arguments_(arguments), problem_(arguments.problem), blocks_(arguments.blocks) {
    const uint32_t tiles = blocks_.tiles, per_plane = arguments.chores.tiles_per_plane;
    const WorkPosition position = arguments.queue.schedule.in_plane(number / per_plane, 0);
    const int tile = number % per_plane % tiles;
    batch_ = position.batch;
    head_ = position.head * problem_.group_size() + number % per_plane / tiles;
    const Sequence sequence = sequence_of(problem_, batch_);
    block_ = blocks_.index(problem_, sequence, batch_, head_, tile);
    first_row_ = sequence.query_begin + tile * blocks_.queries;
    rows_ = lesser(sequence.query_length - tile * blocks_.queries, blocks_.queries);
  }

  SDPA_DEVICE bool exists() const { return rows_ > 0; }
  SDPA_DEVICE RowRange rows() const { return {batch_, head_, first_row_, rows_}; }
  SDPA_DEVICE float4* sums() const {
    return blocks_.sums + sum_index(block_, blocks_.sum_chunks, 0, blocks_.queries, 0);
  }
  SDPA_DEVICE int sum_count() const { return blocks_.sum_chunks * blocks_.queries * 4; }

  // Returns whether any of the lane's rows has a shift; the crew
  // must pass the union to `record_shift`.
  SDPA_DEVICE bool prepare(Crew crew) const {
    if (blocks_.sums != nullptr) {
      float4* target = sums();
#pragma unroll 2
      for (int i = 32 * crew.warp + tile::lane(); i < sum_count(); i += 32 * crew.warps) {
        target[i] = {};
      }
    }
    bool any_shift = false;
    const int stride = 8 * crew.warps;
#pragma unroll 1
    for (int first = 8 * crew.warp; first < blocks_.queries; first += 4 * stride) {
      // The quad sums four rows together, and then each of its lanes takes one.
      const int quad_query = first + tile::lane() / 4;
      float delta = 0.f;
#pragma unroll 1
      for (int turn = 0; turn < 4 && first + turn * stride < rows_; ++turn) {
        const float sum = tile::quad_sum(partial_delta(quad_query + turn * stride));
        if (turn == tile::lane() % 4) delta = sum;
      }
      any_shift |= write_terms(quad_query + tile::lane() % 4 * stride, delta);
    }
    return any_shift;
  }

  // One thread calls this.
  SDPA_DEVICE void record_shift(bool any) const {
    *reinterpret_cast<int4*>(terms() + 3 * blocks_.queries) = {any, 0, 0, 0};
  }

  // A warp takes eight queries at a time, and 64 of their columns.
  SDPA_DEVICE void finish(Crew crew) const {
#pragma unroll 1
    for (int first_query = 8 * crew.warp; first_query < rows_; first_query += 8 * crew.warps) {
      const int query = first_query + tile::first_row_of_lane();
      Element* row = arguments_.gradients.query.row<Element>(batch_, head_, first_row_ + query);
#pragma unroll 1
      for (int chunk = 0; chunk < blocks_.sum_chunks; chunk += 4) {
        const float4* source = sums() + (chunk * blocks_.queries + first_query) * 4 + tile::lane();
        float4 parts[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (chunk + i < blocks_.sum_chunks) parts[i] = __ldcg(source + i * blocks_.queries * 4);
        }
        const auto pair_at = [&](int j) {
          const float4 part = parts[j / 2];
          const float2 pair = j % 2 == 0 ? float2{part.x, part.y} : float2{part.z, part.w};
          return ptx::transpose_matrix(
              ptx::pack<Element>(pair.x * problem_.scale, pair.y * problem_.scale));
        };
        tile::store_pairs<64>(query < rows_ ? row + 16 * chunk : nullptr,
                              problem_.head_dim - 16 * chunk, pair_at);
      }
    }
  }

 private:
  // Returns whether the query has a shift.
  SDPA_DEVICE bool write_terms(int query, float delta) const {
    if (query >= blocks_.queries) return false;
    tile::WeightRecipe recipe{0.f, tile::kInfinity};
    if (query < rows_) {
      const int64_t index = problem_.row_index(batch_, head_, first_row_ + query);
      if (arguments_.gradients.lse != nullptr) delta -= __ldg(arguments_.gradients.lse + index);
      recipe = tile::weight_recipe<Element>(arguments_.outputs.statistics[index]);
    }
    float* target = terms() + term_position(query);
    target[0] = recipe.offset;
    // A row that sees nothing adds nothing, whatever gradient its LSE of -inf was given.
    target[blocks_.queries] = recipe.offset == tile::kInfinity ? 0.f : delta;
    target[2 * blocks_.queries] = recipe.shift;
    return recipe.shift != 0.f;
  }

  SDPA_DEVICE float* terms() const {
    return blocks_.terms + int64_t{block_} * floats_in_row_terms(blocks_.queries);
  }

  // The lane's quarter of dO . O
  SDPA_DEVICE float partial_delta(int query) const {
    const auto chunks_of = [&](const RowTensor& tensor) {
      return reinterpret_cast<const uint4*>(tensor.row<Element>(batch_, head_, first_row_ + query));
    };
    const uint4* out = chunks_of(arguments_.outputs.out);
    const uint4* grad = chunks_of(arguments_.gradients.out);
    const int chunks = query < rows_ ? problem_.value_dim / 8 : 0;
    float sum = 0.f;
#pragma unroll 1
    for (int i = tile::lane() % 4; i < chunks; i += 8) {
      const bool second = i + 4 < chunks;
      const uint4 outs[] = {__ldg(out + i), second ? __ldg(out + i + 4) : uint4{}};
      const uint4 grads[] = {__ldg(grad + i), second ? __ldg(grad + i + 4) : uint4{}};
      sum += dot(outs[0], grads[0]) + dot(outs[1], grads[1]);
    }
    return sum;
  }

  SDPA_DEVICE static float dot(uint4 a, uint4 b) {
    const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = ptx::unpack<Element>(left[i]), y = ptx::unpack<Element>(right[i]);
      sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    }
    return sum;
  }

  const BackwardArguments& arguments_;
  const Problem& problem_;
  const QueryBlocks& blocks_;
  int batch_, head_, block_, first_row_, rows_;
};

}  // namespace sdpa_ext::flash
