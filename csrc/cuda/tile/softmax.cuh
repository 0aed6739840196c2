// Softmax over a row of tiles, and the recovery of its weights in a backward.
#pragma once

#include "core/problem.h"
#include "cuda/tile/fragment.cuh"

namespace sdpa_ext::tile {

// A weight is exp2(score * factor - offset) in one fused multiply-add, where offset is the rounded
// shift * log2(e). From this magnitude on, that rounding would show in a result of type Element,
// and the shift is subtracted from the scores first.
template <class Element>
constexpr float kLargestOffset = sizeof(Element) == 4 ? 16.f : 256.f;

struct RowResult {
  float gain;  // Turns the accumulated row into the output.
  RowStatistics statistics;

  SDPA_DEVICE float lse() const { return statistics.shift + statistics.log_sum; }
};

// The running state of a lane's two rows. A row's shift trails its maximum: it moves only when a
// weight would pass 2^kHeadroom, so most tiles need no row maximum, no shuffle and no rescaling.
template <class Element>
class OnlineSoftmax {
 public:
  static constexpr float kHeadroom = 8.f;

  // Scores arrive without their last factor `scale`, which must be positive.
  SDPA_DEVICE explicit OnlineSoftmax(float scale = 1.f) : scale_(scale) {}

  // For the tiles that follow.
  SDPA_DEVICE void set_scale(float scale) { scale_ = scale; }

  // Turns a tile's scores into weights, in place. If it returns true, which it does for the whole
  // warp, all that was accumulated from earlier tiles must be multiplied by `correction`.
  template <bool kFirstTile = false, int kColumns>
  SDPA_DEVICE bool advance(Fragment<kColumns>& scores, float (&correction)[2]) {
    float factor = scale_ * kLog2E;
    float offset[2] = {shift_[0] * kLog2E, shift_[1] * kLog2E};
    const bool moved = kFirstTile || !__all_sync(kWholeWarp, fits(scores, factor, offset));
    if (moved) move_shift(scores, factor, offset, correction);
    scores.for_each([&](float& x, int half, int) { x = ptx::exp2(x * factor - offset[half]); });
    scores.for_each([&](float& x, int half, int) { sum_[half] += x; });
    return moved;
  }

  // The same, always moving the shifts to the rows' maxima.
  template <int kColumns>
  SDPA_DEVICE void advance_moving(Fragment<kColumns>& scores, float (&correction)[2]) {
    advance<true>(scores, correction);
  }

  // A faster way through a tile, which takes no maximum and leaves the scores as they are. It
  // trusts the present shifts, and learns from the weights' sum whether they served. If they did
  // not, the tile must go to `advance_moving`.
  class Attempt {
   public:
    SDPA_DEVICE explicit Attempt(OnlineSoftmax& softmax) : softmax_(softmax) {}

    // The weights of a part of the tile.
    template <int kColumns>
    SDPA_DEVICE Fragment<kColumns> weigh(Fragment<kColumns> scores) {
      const float factor = softmax_.scale_ * kLog2E;
      scores.for_each([&](float& x, int half, int) {
        x = ptx::exp2(x * factor - offset(half));
        sum_[half] += x;
      });
      return scores;
    }

    // Counts the weights if the shifts served, on which the whole warp agrees. Infinities and NaN
    // fail.
    SDPA_DEVICE bool accept() const {
      constexpr float kLargestSum = std::is_same_v<Element, __half> ? 0x1p14f : 0x1p24f;
      const bool small = fmaxf(fabsf(offset(0)), fabsf(offset(1))) < kLargestOffset<Element>;
      if (!__all_sync(kWholeWarp, small && sum_[0] + sum_[1] <= kLargestSum)) return false;
      softmax_.sum_[0] += sum_[0];
      softmax_.sum_[1] += sum_[1];
      return true;
    }

   private:
    SDPA_DEVICE float offset(int half) const { return softmax_.shift_[half] * kLog2E; }

    OnlineSoftmax& softmax_;
    float sum_[2] = {-0.f, -0.f};
  };

  // `sink` is one more score, with no value; -inf for none.
  SDPA_DEVICE RowResult finish(int half, float sink = -kInfinity) const {
    float shift = shift_[half];
    float sum = quad_sum(sum_[half]);
    float gain = 1.f;
    if (sink != -kInfinity) {
      const float joint_shift = fmaxf(shift, sink);
      gain = ptx::exp2((shift - joint_shift) * kLog2E);
      sum = sum * gain + ptx::exp2((sink - joint_shift) * kLog2E);
      shift = joint_shift;
    }
    if (sum == 0.f) return {0.f, {0.f, -kInfinity}};
    return {gain * ptx::reciprocal(sum), {shift, ptx::log2(sum) * kLn2}};
  }

 private:
  // Whether the present shifts serve the lane's scores. Read as integers, floats order rightly
  // against zero and above, and Hopper takes the maximum of three integers in one instruction.
  template <int kColumns>
  SDPA_DEVICE static bool fits(Fragment<kColumns>& scores, float factor, const float (&offset)[2]) {
    bool all_fit = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int bound = 0;
#pragma unroll
      for (int slot = 0; slot < kColumns / 4; slot += 2) {
        bound = __vimax3_s32(bound, __float_as_int(scores(half, slot)),
                             __float_as_int(scores(half, slot + 1)));
      }
      all_fit &= __int_as_float(bound) * factor - offset[half] <= kHeadroom;
      all_fit &= offset[half] < kLargestOffset<Element>;
    }
    return all_fit;
  }

  template <int kColumns>
  SDPA_DEVICE void move_shift(Fragment<kColumns>& scores, float& factor, float (&offset)[2],
                              float (&correction)[2]) {
    float largest[2] = {-kInfinity, -kInfinity};
    scores.for_each([&](float& x, int half, int) { largest[half] = fmaxf(largest[half], x); });
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = fmaxf(shift_[half], __fmul_rn(quad_max(largest[half]), scale_));
      shift[half] = largest[half] == -kInfinity ? 0.f : largest[half];
      correction[half] = ptx::exp2((shift_[half] - shift[half]) * kLog2E);
      offset[half] = shift[half] * kLog2E;
      sum_[half] *= correction[half];
      shift_[half] = largest[half];
    }
    const bool large = fmaxf(fabsf(offset[0]), fabsf(offset[1])) >= kLargestOffset<Element>;
    if (__any_sync(kWholeWarp, large)) {
      scores.for_each([&](float& x, int half, int) { x = __fmul_rn(x, scale_) - shift[half]; });
      factor = kLog2E;
      offset[0] = offset[1] = 0.f;
    }
  }

  float scale_;
  float shift_[2] = {-kInfinity, -kInfinity};  // -inf until the row has seen a key.
  float sum_[2] = {0.f, 0.f};                  // Of this lane's weights only.
};

// A backward's weight is exp2((score - shift) * log2(e) - offset), with the score scaled and
// rounded to a float. The shift is 0, and can be left out, unless the row's scores are large.
struct WeightRecipe {
  float shift;
  float offset;
};

template <class Element>
SDPA_DEVICE WeightRecipe weight_recipe(RowStatistics statistics) {
  const float lse = statistics.shift + statistics.log_sum;
  if (lse == -kInfinity) return {0.f, kInfinity};
  if (fabsf(statistics.shift) * kLog2E < kLargestOffset<Element>) return {0.f, lse * kLog2E};
  return {statistics.shift, statistics.log_sum * kLog2E};
}

}  // namespace sdpa_ext::tile
