// A tile in shared memory: how TMA fills it, and how wgmma and ldmatrix read it.
//
// A tile is a run of swizzle atoms, each 128 bytes wide. Within one, the 16-byte chunk c
// of row r lies at chunk c ^ (r % 8), which is TMA's and wgmma's 128-byte swizzle.
#pragma once

#include "device/problem/sequence.h"
#include "device/ptx/hints.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/sm90/pipeline/tensor_map.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::flash {

constexpr int kAtomRowBytes = 128;
constexpr int kWarpgroupRows = 64;

// A multiprocessor has 228 KB, of which each block's first is reserved.
constexpr bool fits_shared_memory(int bytes, int blocks) {
  return (bytes + 1024) * blocks <= 228 * 1024;
}

// A wgmma operand whose summed dim runs along a tile's rows (across its columns), or down them.
template <int kAtomBytes, bool kDown>
struct SharedOperand {
  static constexpr bool kTransposed = kDown;
  uint32_t address;

  // For the step-th 16 of the summed dim.
  SDPA_DEVICE uint32_t descriptor(int step) const {
    const int offset = kDown ? step * 16 * kAtomRowBytes : step / 4 * kAtomBytes + step % 4 * 32;
    return ptx::matrix_descriptor(address, kAtomBytes) + (offset >> 4);
  }
};

template <class Element, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(kRows % 8 == 0);
  static constexpr int kAtomColumns = kAtomRowBytes / sizeof(Element);
  static constexpr int kAtoms = ceil_div(kColumns, kAtomColumns);
  static constexpr int kAtomBytes = kRows * kAtomRowBytes;
  static constexpr int kBytes = kAtoms * kAtomBytes;

  uint8_t bytes[kBytes];

  SDPA_DEVICE static uint32_t offset(uint32_t row, uint32_t column) {
    const uint32_t within_row = column % kAtomColumns * sizeof(Element);
    return column / kAtomColumns * kAtomBytes + row * kAtomRowBytes + (within_row ^ (row % 8 * 16));
  }
  SDPA_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }
  // The 16 bytes that start at a column.
  SDPA_DEVICE uint4 chunk(int row, int column) const {
    return *reinterpret_cast<const uint4*>(bytes + offset(row, column));
  }

  // The rows from `first_row` on, summed across.
  SDPA_DEVICE SharedOperand<kAtomBytes, false> across(int first_row = 0) const {
    return {address() + first_row * kAtomRowBytes};
  }
  // The swizzle atoms from `first_atom` on, summed down.
  SDPA_DEVICE SharedOperand<kAtomBytes, true> down(int first_atom = 0) const {
    return {address() + first_atom * kAtomBytes};
  }

  // These move all of a head dim. A load brings bytes_of(map) to `barrier`.
  SDPA_DEVICE static int bytes_of(const TensorMap& map) { return kRows * map.row_bytes; }
  SDPA_DEVICE void load(const TensorMap& map, const RowRange& rows, ptx::Barrier& barrier) {
    for_each_box(map, rows, 0,
                 [&](int atom, const ptx::TensorDescriptor& box, const ptx::Coordinates& at) {
                   ptx::load_box(address() + atom * kAtomBytes, box, at, barrier);
                 });
  }
  // To the rows from `first_row` on, through a map whose boxes have `height` rows; with a
  // ptx::CachePolicy or none.
  template <class... Policy>
  SDPA_DEVICE void load_part(const TensorMap& map, const RowRange& rows, int first_row, int height,
                             ptx::Barrier& barrier, Policy... policy) {
    const auto load = [&](int atom, const ptx::TensorDescriptor& box, const ptx::Coordinates& at) {
      ptx::load_box(address() + atom * kAtomBytes + first_row * kAtomRowBytes, box, at, barrier,
                    policy...);
    };
    for_each_box(map, rows, 0, load, height);
  }
  // Several heads of each of `queries` rows, through a map that packs them.
  SDPA_DEVICE void load_packed(const TensorMap& map, const RowRange& rows, int queries,
                               ptx::Barrier& barrier) {
    const auto load = [&](int atom, const ptx::TensorDescriptor& box, const ptx::Coordinates& at) {
      ptx::load_deep_box(address() + atom * kAtomBytes, box, at, barrier);
    };
    for_each_box(map, rows, 0, load, queries);
  }
  SDPA_DEVICE static void prefetch(const TensorMap& map, const RowRange& rows) {
    for_each_box(map, rows, 0,
                 [](int, const ptx::TensorDescriptor& box, const ptx::Coordinates& at) {
                   ptx::prefetch_box_to_l2(box, at);
                 });
  }

  // To the swizzle atoms of a head dim from `first_atom` on.
  SDPA_DEVICE void store(const TensorMap& map, const RowRange& rows, int first_atom) const {
    for_each_box(map, rows, first_atom,
                 [&](int atom, const ptx::TensorDescriptor& box, const ptx::Coordinates& at) {
                   ptx::store_box(address() + atom * kAtomBytes, box, at);
                 });
  }

  // These two move a part of a mask. A load brings kBytes to `barrier`.
  SDPA_DEVICE void load_keys(const TensorMap& map, const RowRange& rows, int first_key,
                             ptx::Barrier& barrier) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      ptx::load_box(address() + atom * kAtomBytes, map.whole,
                    corner(map, rows, first_key + atom * kAtomColumns), barrier);
    }
  }
  SDPA_DEVICE void store_keys(const TensorMap& map, const RowRange& rows, int first_key,
                              int atom) const {
    ptx::store_box(address() + atom * kAtomBytes, map.whole,
                   corner(map, rows, first_key + atom * kAtomColumns));
  }

  // The 16 rows from `first_row` on, as a warp's share of an A operand.
  SDPA_DEVICE tile::Operand<kColumns> to_registers(int first_row) const {
    tile::Operand<kColumns> operand;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint32_t at = offset(first_row + tile::lane() % 16, 16 * step + tile::lane() / 16 * 8);
      ptx::load_matrices(operand.pairs + 4 * step, address() + at);
    }
    return operand;
  }

  // Where a lane points to move, transposed, the 16 x 16 block that starts at (row, column).
  // With `row_bits` of 0, the first row stands for all.
  SDPA_DEVICE uint32_t transposed_block(int row, int column, uint32_t row_bits = ~0u) const {
    const uint32_t lane = tile::lane();
    // Left to itself, the compiler keeps each term of the offset in a register of its own.
    return address() + row * (kAtomRowBytes & row_bits) +
           ptx::opaque(offset((lane / 16 * 8 + lane % 8) & row_bits, column + (lane & 8)));
  }

 private:
  template <class Visitor>
  SDPA_DEVICE static void for_each_box(const TensorMap& map, const RowRange& rows, int first_atom,
                                       Visitor visit, int height = kRows) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const int index = first_atom + atom;
      if (index * kAtomRowBytes >= map.row_bytes) break;
      visit(atom, index < map.whole_atoms ? map.whole : map.narrow,
            corner(map, rows, index * kAtomColumns, height));
    }
  }

  SDPA_DEVICE static ptx::Coordinates corner(const TensorMap& map, const RowRange& rows, int column,
                                             int height = kRows) {
    const int absent = height - clamp(rows.count, 0, height);
    const int64_t window = rows.batch * map.batch_stride + rows.head * map.head_stride +
                           (rows.first - absent) * map.row_stride;
    return {{column, absent, static_cast<int>(window & ((1 << TensorMap::kLowBits) - 1)),
             TensorMap::kHighOrigin + static_cast<int>(window >> TensorMap::kLowBits)}};
  }
};

// The whole block calls these two.
template <class Config>
SDPA_DEVICE void clear_tiles(void* tiles, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += Config::Warps::kThreads)
    static_cast<uint4*>(tiles)[i] = {};
}

// Loads leave alone the columns past a head dim, which the products read.
template <class Config>
SDPA_DEVICE void clear_tiles_if_padded(const Problem& problem, void* tiles, int bytes) {
  if (Config::kSplit) return;  // Splitting a row pads it.
  if (problem.head_dim == Config::kHeadDim && problem.value_dim == Config::kValueDim) return;
  clear_tiles<Config>(tiles, bytes);
}

}  // namespace sdpa_ext::flash
