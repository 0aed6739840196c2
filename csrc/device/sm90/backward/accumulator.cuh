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
template <int kColumns>
SDPA_DEVICE void add_row(float* row, int columns, const tile::Fragment<kColumns>& fragment,
                         int half, float gain) {
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
    if (row == nullptr || 8 * j + tile::first_column_of_lane() >= columns) break;
    atomicAdd(reinterpret_cast<float2*>(row + 8 * j + tile::first_column_of_lane()),
              float2{fragment(half, 2 * j) * gain, fragment(half, 2 * j + 1) * gain});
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
