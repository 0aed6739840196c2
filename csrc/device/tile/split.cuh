// Full float32 accuracy from float16 tensor cores.
//
// A float is split into a high and a low float16, which hold 22 bits between them, and a product
// becomes three: high * high + high * low + low * high. That is twice as fast as the same in TF32.
// To keep float32's range, each row is first scaled by a power of two that puts its largest
// element at the top of float16's. Rows are scaled alone, so that a huge value under a mask costs
// no other row any precision.
#pragma once

#include "device/tile/fragment.cuh"

namespace sdpa_ext::tile {

template <class Part>
struct Split {
  Part high, low;
};

struct RowScale {
  float inward;   // Brings the row's largest magnitude into [2^14, 2^15).
  float outward;  // Its inverse.
};

SDPA_DEVICE RowScale row_scale(float largest_magnitude) {
  constexpr uint32_t kOctave = 1u << 23;
  const uint32_t exponent = max(__float_as_uint(largest_magnitude) & 255 * kOctave, 15 * kOctave);
  const uint32_t outward = exponent - 14 * kOctave;
  return {__uint_as_float(254 * kOctave - outward), __uint_as_float(outward)};
}

// Splits two neighbouring elements of a row.
SDPA_DEVICE void split_pair(float first, float second, RowScale scale, uint32_t& high,
                            uint32_t& low) {
  first *= scale.inward;
  second *= scale.inward;
  high = ptx::pack<Half>(first, second);
  const float2 rounded = ptx::unpack<Half>(high);
  low = ptx::pack<Half>(first - rounded.x, second - rounded.y);
}

// Neighbours in a row, whose high and low parts fill 16 bytes each.
struct EightFloats {
  float4 left, right;

  SDPA_DEVICE float largest() const {
    const auto of = [](float4 x) {
      return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
    };
    return fmaxf(of(left), of(right));
  }

  SDPA_DEVICE Split<uint4> split(RowScale scale) const {
    uint4 high, low;
    split_pair(left.x, left.y, scale, high.x, low.x);
    split_pair(left.z, left.w, scale, high.y, low.y);
    split_pair(right.x, right.y, scale, high.z, low.z);
    split_pair(right.z, right.w, scale, high.w, low.w);
    return {high, low};
  }
};

template <int kColumns>
struct SplitOperand : Split<Operand<kColumns>> {
  float factors[2];  // Of the lane's rows.
};

// Weights take in the factors of the split rows that they will multiply, which are given by slot.
template <bool kSigned = true, int kColumns, class Factors>
SDPA_DEVICE SplitOperand<kColumns> split_weights(Fragment<kColumns> weights,
                                                 const Factors& column_factors) {
  weights.for_each([&](float& x, int, int slot) { x *= column_factors[slot]; });
  float largest[2] = {0.f, 0.f};
  if constexpr (kSigned) {
    weights.for_each(
        [&](float x, int half, int) { largest[half] = fmaxf(largest[half], fabsf(x)); });
  } else {
    largest[0] = largest_or_zero(weights, 0);
    largest[1] = largest_or_zero(weights, 1);
  }
  const RowScale scales[2] = {row_scale(quad_max(largest[0])), row_scale(quad_max(largest[1]))};
  SplitOperand<kColumns> operand;
  operand.factors[0] = scales[0].outward;
  operand.factors[1] = scales[1].outward;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    split_pair(weights.values[2 * i], weights.values[2 * i + 1], scales[i % 2],
               operand.high.pairs[i], operand.low.pairs[i]);
  }
  return operand;
}

}  // namespace sdpa_ext::tile
