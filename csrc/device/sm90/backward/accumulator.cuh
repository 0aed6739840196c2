// Ways out of the backward for a transposed fragment, whose columns are queries and whose 16 rows
// are a chunk of the head dim (for dQ) or of the keys (for the mask's gradient).
//
// Blocks add such fragments into a float32 accumulator that keeps the registers' own order, so
// every access is whole and contiguous. For each tile of queries it is
//     float4 [chunk][group of 8 queries][lane]
// and a last pass turns it into rows.
#pragma once

#include "device/ptx/hints.cuh"
#include "device/ptx/tma.cuh"
#include "device/tile/store.cuh"

namespace sdpa_ext::flash {

// Where lane 0's part of a chunk starts, from `first_query` of its tile on.
SDPA_HOST_DEVICE int64_t accumulator_index(int block, int chunks, int chunk, int tile_queries,
                                           int first_query) {
  return ((int64_t{block} * chunks + chunk) * tile_queries + first_query) * 4;
}

template <int kQueries>
SDPA_DEVICE void add_from_registers(float4* accumulator, const tile::Fragment<kQueries>& fragment) {
  float4* own = ptx::kept(accumulator + tile::lane());
#pragma unroll
  for (int group = 0; group < kQueries / 8; ++group) {
    ptx::add_vector(own + 32 * group, fragment.values + 4 * group);
  }
}

// Adds the first `columns` of one of the lane's two rows, times `gain`, to a row of floats, if any.
// The whole warp calls it. Neighbouring lanes trade pairs, so that each adds 16 bytes at once.
template <int kColumns>
SDPA_DEVICE void add_row(float* row, int columns, const tile::Fragment<kColumns>& fragment,
                         int half, float gain) {
  static_assert(kColumns % 16 == 0);
  // Or what follows from it would take registers through all the steps.
  const int lane = ptx::pinned(threadIdx.x) % 32;
  const bool odd = lane & 1;
#pragma unroll
  for (int j = 0; j < kColumns / 8; j += 2) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float left = fragment(half, 2 * j + i) * gain;
      const float right = fragment(half, 2 * j + 2 + i) * gain;
      const float received = __shfl_xor_sync(tile::kWholeWarp, odd ? left : right, 1);
      values[i] = odd ? received : left;
      values[2 + i] = odd ? right : received;
    }
    const int column = 8 * (j + odd) + (lane & 2) * 2;
    if (row != nullptr && column < columns) {
      ptx::add_vector(reinterpret_cast<float4*>(row + column), values);
    }
  }
}

// Stores a fragment, times `gain`, as 16 columns of 16-bit rows that start at `corner`. Only the
// first `rows` and `columns` exist.
template <class Element, int kQueries>
SDPA_DEVICE void store_transposed(Element* corner, int64_t row_stride, int rows, int columns,
                                  const tile::Fragment<kQueries>& fragment, float gain) {
  const int own_row = tile::lane() / 4 + tile::lane() % 4 / 2 * 8;
  const int own_column = tile::lane() % 2 * 8;
  const int limit = own_column < columns ? lesser(rows, kQueries) - own_row : 0;
  Element* target = corner + own_row * row_stride + own_column;
#pragma unroll
  for (int first = 0; first < kQueries; first += 16) {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < (first + 8 < kQueries ? 4 : 2); ++i) {
      const float* pair = fragment.values + first / 2 + 2 * i;
      words[i] = ptx::transpose_matrix(ptx::pack<Element>(pair[0] * gain, pair[1] * gain));
    }
    tile::transpose_in_quad(words);
    if (first < limit) {
      *reinterpret_cast<uint4*>(target + first * row_stride) = {words[0], words[1], words[2],
                                                                words[3]};
    }
  }
}

}  // namespace sdpa_ext::flash
