// Float32 rows as operands of wgmma (tile/split.cuh). A split row takes the room of the row itself:
// the high parts of all its elements, and then the low parts.
//
// A block splits the tiles that it owns, in place. Those that it streams are read by many blocks,
// and come from a copy that an earlier kernel has split.
#pragma once

#include "device/sm90/pipeline/column_values.cuh"
#include "device/sm90/pipeline/shared_tile.cuh"
#include "device/tile/split.cuh"

namespace sdpa_ext::flash {

template <class Element>
constexpr bool kIsSplit = sizeof(Element) == 4;

// A lane's share of a row that its quad splits. The whole warp calls these.
template <int kColumns>
class RowShare {
 public:
  // The first `columns` exist, and four_at(column) reads four of them.
  template <class Read>
  SDPA_DEVICE void load(int columns, Read four_at) {
    const auto padded = [&](int column) { return column < columns ? four_at(column) : float4{}; };
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) {
      eights_[i] = {padded(32 * i + 8 * member()), padded(32 * i + 8 * member() + 4)};
    }
  }

  // store(column, bits) takes 16 bytes of the split row. Returns the row's factor.
  template <class Store>
  SDPA_DEVICE float split(Store store) const {
    float largest = 0.f;
#pragma unroll
    for (const tile::EightFloats& eight : eights_) largest = fmaxf(largest, eight.largest());
    const tile::RowScale scale = tile::row_scale(tile::quad_max(largest));
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) {
      const auto [high, low] = eights_[i].split(scale);
      store(16 * i + 4 * member(), high);
      store(16 * i + 4 * member() + kColumns / 2, low);
    }
    return scale.outward;
  }

 private:
  SDPA_DEVICE static int member() { return tile::lane() % 4; }

  tile::EightFloats eights_[kColumns / 32];
};

// Those of a lane's two rows of a tile that its block owns.
struct RowFactors {
  float of[2];

  // Takes the products of these rows with streamed ones back to their true size.
  template <int kColumns, class Factors>
  SDPA_DEVICE void restore(tile::Fragment<kColumns>& products, const Factors& streamed) const {
    products.for_each(
        [&](float& x, int half, int slot) { x = __fmul_rn(x, of[half] * streamed[slot]); });
  }
};

template <int kRows, int kColumns>
struct SplitTile : SharedTile<float, kRows, kColumns> {
  using Whole = SharedTile<float, kRows, kColumns>;
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128,
                "Each part must fill whole swizzle atoms, or half of one.");

  SDPA_DEVICE auto across(int first_row = 0) const { return parts_of(Whole::across(first_row)); }
  // `first_atom` counts those of one part.
  SDPA_DEVICE auto down(int first_atom = 0) const { return parts_of(Whole::down(first_atom)); }

  // Splits a consumer warp's 16 rows, and copies the lane's two to those of `copies` that are not
  // null. The whole warpgroup calls it.
  SDPA_DEVICE RowFactors split(int warp, int columns, float* const (&copies)[2] = {}) {
    // Otherwise every address here is worked out before the main loop, and spilled.
    const int first_row = 16 * warp + ptx::pinned(threadIdx.x) % 32 / 4;
    const auto at = [&](int half, int column) {
      return this->bytes + Whole::offset(first_row + 8 * half, column);
    };
    RowShare<kColumns> shares[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shares[half].load(
          columns, [&](int column) { return *reinterpret_cast<const float4*>(at(half, column)); });
    }
    __syncwarp();
    RowFactors factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      factors.of[half] = shares[half].split([&](int column, uint4 bits) {
        *reinterpret_cast<uint4*>(at(half, column)) = bits;
        if (copies[half] != nullptr) *reinterpret_cast<uint4*>(copies[half] + column) = bits;
      });
    }
    ptx::fence_for_async_units();
    ptx::sync_named(kFirstBarrier + warp / 4, 128);
    return factors;
  }

 private:
  static constexpr int kFirstBarrier = 8;  // After PingPong's.

  template <class Operand>
  SDPA_DEVICE static tile::Split<Operand> parts_of(Operand high) {
    // Otherwise all the descriptors of a tile that stays are kept in registers.
    const uint32_t address = ptx::pinned(high.address);
    return {{address}, {address + Whole::offset(0, kColumns / 2)}};
  }
};

template <class Element, int kRows, int kColumns>
using OperandTile = Conditional<kIsSplit<Element>, SplitTile<kRows, kColumns>,
                                SharedTile<Element, kRows, kColumns>>;

// The factors of a split tile of keys and of its values.
template <int kKeys>
struct KeyTileFactors {
  ColumnValues<kKeys> key, value;
};

}  // namespace sdpa_ext::flash
