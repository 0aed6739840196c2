// Softmax over a row of tiles, and the recovery of its weights in a backward.
#pragma once

#include "device/problem/problem.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::tile {

// A weight is exp2(score * factor - offset) in one fused multiply-add, where offset is the rounded
// shift * log2(e). From this magnitude on, that rounding would show in a result of type Element,
// and the shift is subtracted from the scores first.
template <class Element>
constexpr float kLargestOffset = sizeof(Element) == 4 ? 16.f : 1024.f;

struct RowResult {
  float gain;  // Turns the accumulated row into the output.
  RowStatistics statistics;

  SDPA_DEVICE float lse() const { return statistics.shift + statistics.log_sum; }
};

// How one tile's scores become weights, and what that means for the tiles before it.
struct TileSoftmax {
  float factor;
  float offset[2];
  bool moved;           // Whether the shifts have. The same in the whole warp.
  float correction[2];  // If so, what the earlier tiles' output must be multiplied by.
  // Of the lane's weights. Added one by one to a long row's sum, small weights would be lost.
  float sum[2] = {-0.f, -0.f};

  // The weights of all the tile's scores, or of the next part of them.
  template <int kColumns>
  SDPA_DEVICE Fragment<kColumns> weigh(const Fragment<kColumns>& scores) {
    return exponentiate(exponents(scores));
  }

  template <int kColumns>
  SDPA_DEVICE Fragment<kColumns> exponents(Fragment<kColumns> scores) const {
    scores.for_each([&](float& x, int half, int) { x = x * factor - offset[half]; });
    return scores;
  }
  template <int kColumns>
  SDPA_DEVICE Fragment<kColumns> exponentiate(Fragment<kColumns> exponents) {
    exponents.for_each([&](float& x, int half, int) {
      x = ptx::exp2(x);
      sum[half] += x;
    });
    return exponents;
  }
};

// The running state of a lane's two rows. A row's shift is its maximum as of the tile that last
// moved it, so most tiles need no shuffle and no rescaling.
//
// The weight at the shift is a power of two, and every other is rounded to 16 bits before it
// multiplies its value. If one of those dominates its row, its rounding shows in the output. So a
// kernel either keeps the shift close to the maximum (`advance`), or divides by the sum of the
// rounded weights (`count_rounding`).
//
// Scores arrive without their last factor `scale`, which must be positive.
template <class Element, bool kCountsRounding = false>
class OnlineSoftmax {
  static constexpr bool kBFloat16 = kSameType<Element, BFloat16>;
  static constexpr bool kFloat32 = sizeof(Element) == 4;

  // The weight at the shift, and the most that a lane's weights of one tile may sum to. Values in
  // bfloat16 have the accumulator's range, so their weights must not pass 1.
  static constexpr float kLog2Unit = kBFloat16 ? -24.f : 0.f;
  static constexpr float kUnit = kBFloat16 ? 0x1p-24f : 1.f;
  static constexpr float kLargestSum = kBFloat16 ? 1.f : 0x1p14f;
  static constexpr float kLargestFlatSum = 34.f * kUnit;

 public:
  // Turns a tile's scores into weights, in place. The shifts move first if a weight would stand out
  // from its row, or always if kExact. Float32 weights are not rounded, and need only stay in
  // range.
  template <bool kExact, int kColumns>
  SDPA_DEVICE TileSoftmax advance(Fragment<kColumns>& scores, float scale) {
    TileSoftmax tile = keep_shifts(scale);
    bool fits = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float room =
          kFloat32 ? 8.f : fminf(fmaxf(ptx::log2(sum_[half]), kLog2Unit + 2.f), kLog2Unit + 4.f);
      fits &= largest_or_zero(scores, half) * tile.factor - tile.offset[half] <= room;
      fits &= tile.offset[half] < kLargestOffset<Element>;
    }
    if (kExact || !__all_sync(kWholeWarp, fits)) tile = move_shifts(scores, scale);
    scores = tile.weigh(scores);
    add(tile);
    return tile;
  }

  // Starts a tile without looking at its scores. It needs `can_keep_shifts`.
  SDPA_DEVICE TileSoftmax keep_shifts(float scale) const {
    return {scale * kLog2E, {offset_of(shift_[0]), offset_of(shift_[1])}, false};
  }

  // Starts a tile by moving each shift to its row's maximum. It may change the scores.
  template <int kColumns>
  SDPA_DEVICE TileSoftmax move_shifts(Fragment<kColumns>& scores, float scale) {
    float largest[2] = {largest_or_zero(scores, 0), largest_or_zero(scores, 1)};
    const auto needs_negatives = [&](int half) {
      return (largest[half] == 0.f) & (shift_[half] < 0.f);
    };
    if (__any_sync(kWholeWarp, needs_negatives(0) | needs_negatives(1))) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float negative = largest_of_negatives(scores, half);
        if (largest[half] == 0.f) largest[half] = negative;
      }
    }
    TileSoftmax tile{scale * kLog2E, {}, true};
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float maximum = fmaxf(shift_[half], __fmul_rn(quad_max(largest[half]), scale));
      shift[half] = maximum == -kInfinity ? 0.f : maximum;
      tile.correction[half] = ptx::exp2((shift_[half] - shift[half]) * kLog2E);
      tile.offset[half] = offset_of(shift[half]);
      sum_[half] *= tile.correction[half];
      if constexpr (kCountsRounding || kFloat32) rounding_[half] *= tile.correction[half];
      shift_[half] = maximum;
    }
    if (__any_sync(kWholeWarp, is_large(shift[0]) | is_large(shift[1]))) [[unlikely]] {
      // With no scale pending, the warp's other rows come through this unchanged.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (is_large(shift[half])) tile.offset[half] = -kLog2Unit;
        if (!is_large(shift[half])) shift[half] = 0.f;
      }
      scores.for_each([&](float& x, int half, int) { x = __fmul_rn(x, scale) - shift[half]; });
      tile.factor = kLog2E;
    }
    return tile;
  }

  // These five judge the lane's own rows. Infinities and NaN fail them.
  SDPA_DEVICE bool can_keep_shifts() const { return !(is_large(shift_[0]) | is_large(shift_[1])); }
  SDPA_DEVICE static bool is_in_range(const TileSoftmax& tile) {
    return tile.sum[0] + tile.sum[1] <= kLargestSum;
  }
  // Whether a lane has only negligible weights of a row, as when scores lie far apart.
  SDPA_DEVICE static bool is_sparse(const TileSoftmax& tile) {
    const float least = fminf(tile.sum[0], tile.sum[1]);
    return (least > 0.f) & (least < 0x1p-16f * kUnit);
  }
  // Whether no tile like this one could be flat, however long the row grows.
  SDPA_DEVICE static bool has_low_shift(const TileSoftmax& tile) {
    return !(fmaxf(tile.sum[0], tile.sum[1]) <= kLargestFlatSum);
  }
  // Whether none of the tile's weights can dominate its row. Normal scores nearly always pass, and
  // so do 128 equal ones, as in the rows that pad a tile.
  SDPA_DEVICE bool is_flat(const TileSoftmax& tile) const {
    const auto most = [&](int half) {
      return fminf(3.f * sum_[half] + 4.f * kUnit, kLargestFlatSum);
    };
    return tile.sum[0] <= most(0) && tile.sum[1] <= most(1);
  }

  // Has the output divided by the sum of the tile's weights as they were rounded.
  template <int kColumns>
  SDPA_DEVICE void count_rounding(const TileSoftmax& tile, const Operand<kColumns>& rounded) {
    float2 sums[2] = {{-tile.sum[0], -0.f}, {-tile.sum[1], -0.f}};
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const float2 pair = ptx::unpack<Element>(rounded.pairs[i]);
      sums[i % 2].x += pair.x;
      sums[i % 2].y += pair.y;
    }
    rounding_[0] += sums[0].x + sums[0].y;
    rounding_[1] += sums[1].x + sums[1].y;
  }

  // Ends a tile. Float32 needs Kahan's summation: thousands of tiles can round the same way.
  SDPA_DEVICE void add(const TileSoftmax& tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float addend = kFloat32 ? tile.sum[half] + rounding_[half] : tile.sum[half];
      const float sum = sum_[half] + addend;
      if constexpr (kFloat32) rounding_[half] = addend - (sum - sum_[half]);
      sum_[half] = sum;
    }
  }

  // `sink` is one more score, with no value; -inf for none.
  SDPA_DEVICE RowResult finish(int half, float sink = -kInfinity) const {
    float shift = shift_[half];
    float sum = quad_sum(sum_[half]) * (1.f / kUnit);
    float rounding = kCountsRounding || kFloat32 ? quad_sum(rounding_[half]) * (1.f / kUnit) : 0.f;
    float gain = 1.f;
    if (sink != -kInfinity) {
      const float joint_shift = fmaxf(shift, sink);
      gain = ptx::exp2((shift - joint_shift) * kLog2E);
      sum = sum * gain + ptx::exp2((sink - joint_shift) * kLog2E);
      rounding *= gain;
      shift = joint_shift;
    }
    if (sum == 0.f) return {0.f, {0.f, -kInfinity}};
    return {gain * ptx::reciprocal((sum + rounding) * kUnit), {shift, ptx::log2(sum) * kLn2}};
  }

 private:
  SDPA_DEVICE static float offset_of(float shift) { return fmaf(shift, kLog2E, -kLog2Unit); }
  SDPA_DEVICE static bool is_large(float shift) {
    return !(fabsf(shift) < kLargestOffset<Element> * kLn2);
  }

  // Where no score is above zero, the largest is the least as an unsigned integer.
  template <int kColumns>
  SDPA_DEVICE static float largest_of_negatives(const Fragment<kColumns>& scores, int half) {
    uint32_t bits = ~0u;
#pragma unroll
    for (int slot = 0; slot < kColumns / 4; slot += 2) {
      bits = __vimin3_u32(bits, __float_as_uint(scores(half, slot)),
                          __float_as_uint(scores(half, slot + 1)));
    }
    return __uint_as_float(bits);
  }

  float shift_[2] = {-kInfinity, -kInfinity};  // -inf until the row has seen a key.
  float sum_[2] = {0.f, 0.f};                  // Of this lane's weights only.
  float rounding_[2] = {0.f, 0.f};             // What the output's divisor has beyond that sum.
};

// A backward's weight is exp2((score - shift) * log2(e) - offset), with the score scaled and
// rounded to a float. The shift is 0, and can be left out, unless the row's scores are large.
struct Log2Lse {
  float shift;
  float offset;
};

template <class Element>
SDPA_DEVICE Log2Lse to_log2_lse(RowStatistics statistics) {
  const float lse = statistics.shift + statistics.log_sum;
  if (lse == -kInfinity) return {0.f, kInfinity};
  if (fabsf(statistics.shift) * kLog2E < kLargestOffset<Element>) return {0.f, lse * kLog2E};
  return {statistics.shift, statistics.log_sum * kLog2E};
}

}  // namespace sdpa_ext::tile
