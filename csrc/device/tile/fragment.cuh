// A warp's 16 rows of a tile, in the register layout that mma.sync and wgmma share.
//
// Lane 4g + t holds rows g and g + 8, its two `halves`, and of every eight columns the two that
// start at 2t. A lane's `slots` number its columns from the left. The four lanes that share rows
// are a quad.
#pragma once

#include "device/ptx/math.cuh"

namespace sdpa_ext::tile {

constexpr uint32_t kWholeWarp = 0xFFFFFFFFu;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7F800000u);
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

SDPA_DEVICE int lane() { return threadIdx.x % 32; }
SDPA_DEVICE int first_row_of_lane() { return lane() / 4; }
SDPA_DEVICE int first_column_of_lane() { return lane() % 4 * 2; }

// How far a slot's column lies from the lane's first.
SDPA_DEVICE constexpr int column_of_slot(int slot) { return slot / 2 * 8 + slot % 2; }

template <int kColumns>
struct Fragment {
  static_assert(kColumns % 8 == 0);
  static constexpr int kRows = 2;  // Of a lane.
  static constexpr int kSlots = kColumns / 4;

  float values[2 * kSlots];  // values[4j..4j+3] is the accumulator of columns 8j..8j+7.

  SDPA_DEVICE float& operator()(int half, int slot) {
    return values[slot / 2 * 4 + half * 2 + slot % 2];
  }
  SDPA_DEVICE float operator()(int half, int slot) const {
    return values[slot / 2 * 4 + half * 2 + slot % 2];
  }

  // Calls visit(value, half, slot) on each of the lane's values, unrolled.
  template <class Visitor>
  SDPA_DEVICE void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < 2 * kSlots; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  template <int kCount>
  SDPA_DEVICE Fragment<kCount> part(int first_column) const {
    Fragment<kCount> part;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) part.values[i] = values[first_column / 2 + i];
    return part;
  }
  template <int kCount>
  SDPA_DEVICE void insert(int first_column, const Fragment<kCount>& part) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) values[first_column / 2 + i] = part.values[i];
  }

  SDPA_DEVICE void fill(float value) {
    for_each([&](float& x, int, int) { x = value; });
  }
  SDPA_DEVICE void scale(float factor) {
    for_each([&](float& x, int, int) { x *= factor; });
  }
  SDPA_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& x, int half, int) { x *= factors[half]; });
  }
};

// Fragments that lie one below the other, seen as one whose lanes have more rows.
template <int kColumns, int kStrips>
struct Stack {
  static constexpr int kRows = 2 * kStrips;
  static constexpr int kSlots = kColumns / 4;

  Fragment<kColumns> (&strips)[kStrips];

  SDPA_DEVICE float& operator()(int row, int slot) { return strips[row / 2](row % 2, slot); }

  template <class Visitor>
  SDPA_DEVICE void for_each(Visitor visit) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      strips[strip].for_each(
          [&](float& x, int half, int slot) { visit(x, 2 * strip + half, slot); });
    }
  }
};

// A fragment in 16 bits. pairs[4s..4s+3] is the A operand of a product's s-th step of 16.
template <int kColumns>
struct Operand {
  uint32_t pairs[kColumns / 4];

  template <int kCount>
  SDPA_DEVICE void insert(int first_column, const Operand<kCount>& part) {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) pairs[first_column / 4 + i] = part.pairs[i];
  }
};

template <class Element, int kColumns>
SDPA_DEVICE Operand<kColumns> to_operand(const Fragment<kColumns>& fragment) {
  Operand<kColumns> operand;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    operand.pairs[i] = ptx::pack<Element>(fragment.values[2 * i], fragment.values[2 * i + 1]);
  }
  return operand;
}

// Hopper compares three integers in one instruction, but only two floats. Read as signed
// integers, floats order rightly against zero and above.
template <int kColumns>
SDPA_DEVICE float largest_or_zero(const Fragment<kColumns>& values, int half) {
  int bits = 0;
#pragma unroll
  for (int slot = 0; slot < kColumns / 4; slot += 2) {
    bits = __vimax3_s32(bits, __float_as_int(values(half, slot)),
                        __float_as_int(values(half, slot + 1)));
  }
  return __int_as_float(bits);
}

SDPA_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

SDPA_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

// Where a warp's fragment of scores lies in its sequence. Its rows are queries, or keys when it
// is transposed.
template <bool kTransposed>
struct Placement {
  int first_row;  // Of the warp, not of the lane.
  int first_column;

  SDPA_DEVICE int row(int half) const { return first_row + first_row_of_lane() + 8 * half; }
  SDPA_DEVICE int column(int slot) const {
    return first_column + first_column_of_lane() + column_of_slot(slot);
  }
  SDPA_DEVICE int query(int half, int slot) const { return kTransposed ? column(slot) : row(half); }
  SDPA_DEVICE int key(int half, int slot) const { return kTransposed ? row(half) : column(slot); }
};

}  // namespace sdpa_ext::tile
