// A tile of keys or of values in shared memory, and a warp's two products with 16 of its rows.
#pragma once

#include "cuda/decode/work.cuh"
#include "cuda/ptx/cache_policy.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::cuda::decode {

constexpr int kStepKeys = 16;  // What a warp takes at a time.

// Rows are dense. Each one's 16-byte chunks are permuted by its low three bits, so that the eight
// rows of a matrix lie in different banks.
template <class Element, int kKeys, int kDim>
struct SharedTile {
  static constexpr int kChunks = kDim / 8;
  static constexpr int kBytes = kKeys * kChunks * 16;

  uint32_t start;

  SDPA_DEVICE uint32_t address(int row, int chunk) const {
    return start + (row * kChunks + (chunk ^ (row & 7))) * 16;
  }

  // Starts the block's copy. What lies past `rows` or `dim` becomes zero and is not read.
  SDPA_DEVICE void load(const Element* source, int64_t row_stride, int rows, int dim,
                        ptx::CachePolicy policy) const {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    const int chunk = threadIdx.x % kChunks;
    const int first_row = threadIdx.x / kChunks;
    const int end = chunk * 8 < dim ? rows - first_row : 0;
    source += first_row * row_stride + chunk * 8;
#pragma unroll
    for (int row = 0; row < kKeys; row += kRowsAtOnce) {
      ptx::copy_async_or_zero(address(first_row + row, chunk), source, row < end, policy);
      source += kRowsAtOnce * row_stride;
    }
  }

  // queries * transpose(the rows from `first_row`)
  SDPA_DEVICE tile::Fragment<kStepKeys> scores(const uint32_t (&queries)[kDim / 16][4],
                                               int first_row) const {
    const int row = first_row + tile::lane() / 16 * 8 + tile::lane() % 8;
    tile::Fragment<kStepKeys> scores{};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t keys[4];
      ptx::load_matrices(keys, address(row, 2 * step + tile::lane() / 8 % 2));
      ptx::mma<Element>(scores.values, queries[step], keys[0], keys[1]);
      ptx::mma<Element>(scores.values + 4, queries[step], keys[2], keys[3]);
    }
    return scores;
  }

  // out += weights * (the rows from `first_row`)
  SDPA_DEVICE void accumulate(tile::Fragment<kDim>& out, const tile::Operand<kStepKeys>& weights,
                              int first_row) const {
    const int row = first_row + tile::lane() % 16;
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t values[4];
      ptx::load_matrices<true>(values, address(row, 2 * step + tile::lane() / 16));
      ptx::mma<Element>(out.values + 8 * step, weights.pairs, values[0], values[1]);
      ptx::mma<Element>(out.values + 8 * step + 4, weights.pairs, values[2], values[3]);
    }
  }
};

}  // namespace sdpa_ext::cuda::decode
