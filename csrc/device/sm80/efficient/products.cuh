// The two matrix products that every pass is made of, for one warp:
//
//   score_product       scores = resident rows * streamed tile^T, over the warp's slice of the dim
//   add_weighted_rows   sums  += weights * streamed tile, for that slice
#pragma once

#include "device/sm80/efficient/config.h"
#include "device/sm80/shared_tile.cuh"

namespace sdpa_ext::efficient {

using namespace sm80;

template <class Shape>
using Scores = tile::Fragment<Shape::kColumns>[Shape::kStrips];
template <class Shape>
using Sums = tile::Fragment<Shape::kSliceDim>[Shape::kStrips];
template <class Shape>
using StreamedTile = SharedTile<Shape, Shape::kColumns>;

// A warp's part of its block.
template <class Shape>
struct Warp {
  int index = warp_index();

  SDPA_DEVICE int team() const { return index / Shape::kSlices; }  // The warps with the same rows.
  SDPA_DEVICE int slice() const { return index % Shape::kSlices; }
  SDPA_DEVICE int first_row() const { return team() * Shape::kWarpRows; }
  SDPA_DEVICE int first_dim() const { return slice() * Shape::kSliceDim; }

  // A team meets once at every tile, even one that it skips: racecheck loses track of warps that
  // have passed unequal numbers of barriers.
  SDPA_DEVICE void meet_team() const {
    if constexpr (Shape::kSlices > 1) __barrier_sync_count(1 + team(), 32 * Shape::kSlices);
  }
};

// One of a block's resident tiles, as a warp sees it.
template <class Shape>
class Resident {
 public:
  SDPA_DEVICE Resident(Warp<Shape> warp, int index)
      : tile(index * kBytes), first_row_(warp.first_row()), first_dim_(warp.first_dim()) {}

  // After this the tile's shared memory is free.
  SDPA_DEVICE void move_to_registers() {
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
      for (int dim = 0; dim < Shape::kSliceDim; dim += 16) {
        squares_[strip][dim / 16] = shared_square(strip, dim);
      }
      if constexpr (Shape::kSplit) {
        factors_[strip][0] = shared_factor(strip, 0);
        factors_[strip][1] = shared_factor(strip, 1);
      }
    }
  }

  SDPA_DEVICE Square<Shape> square(int strip, int dim) const {
    return Shape::kInRegisters ? squares_[strip][dim / 16] : shared_square(strip, dim);
  }
  SDPA_DEVICE float factor(int strip, int half) const {
    return Shape::kInRegisters ? factors_[strip][half] : shared_factor(strip, half);
  }

  const SharedTile<Shape, Shape::kRows> tile;

 private:
  static constexpr int kBytes = Shape::kConfig.tile_bytes(Shape::kRows);

  SDPA_DEVICE Square<Shape> shared_square(int strip, int dim) const {
    return tile.left_operand(first_row_, first_dim_, 16 * strip, dim);
  }
  SDPA_DEVICE float shared_factor(int strip, int half) const {
    return tile.factors()[first_row_ + tile::first_row_of_lane() + 16 * strip + 8 * half];
  }

  int first_row_;
  int first_dim_;
  Square<Shape> squares_[Shape::kStrips][Shape::kSliceDim / 16];
  float factors_[Shape::kStrips][2];
};

// Adds the two small products of split squares. A transposed pass takes them in the other order,
// so that it finds the forward's scores to the last bit.
template <class Shape>
SDPA_DEVICE void multiply_across(float* sums, const Square<Shape>& left,
                                 const Square<Shape>& right) {
  constexpr int kFirst = Shape::kTransposed ? kHigh : kLow;
  constexpr int kSecond = Shape::kTransposed ? kLow : kHigh;
  multiply<Shape>(sums, left.parts[kFirst], right.parts[kSecond]);
  multiply<Shape>(sums, left.parts[kSecond], right.parts[kFirst]);
}

// The factor of the streamed row behind each of the lane's slots.
struct ColumnFactors {
  const float* of_rows;

  SDPA_DEVICE float operator[](int slot) const {
    const float2 pair = reinterpret_cast<const float2*>(of_rows)[tile::lane() % 4 + slot / 2 * 4];
    return slot % 2 == 0 ? pair.x : pair.y;
  }
};

template <class Shape>
  requires(!Shape::kSplit)
SDPA_DEVICE void score_product(Scores<Shape>& scores, Warp<Shape> warp,
                               const Resident<Shape>& resident,
                               const StreamedTile<Shape>& streamed) {
#pragma unroll
  for (auto& strip : scores) strip.fill(0.f);
#pragma unroll
  for (int dim = 0; dim < Shape::kSliceDim; dim += 16) {
    Square<Shape> left[Shape::kStrips];
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) left[strip] = resident.square(strip, dim);
#pragma unroll
    for (int column = 0; column < Shape::kColumns; column += 16) {
      const auto right = streamed.transposed_right_operand(0, warp.first_dim(), column, dim);
#pragma unroll
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
        multiply<Shape>(scores[strip].values + column / 2, left[strip].parts[0], right.parts[0]);
      }
    }
  }
}

// An mma truncates every product to the precision of its largest addend, so one large channel would
// cost all the later ones their low bits. The tensor cores therefore sum only a short run of
// channels, small products first, and the runs are added outside them.
template <class Shape>
  requires(Shape::kSplit)
SDPA_DEVICE void score_product(Scores<Shape>& scores, Warp<Shape> warp,
                               const Resident<Shape>& resident,
                               const StreamedTile<Shape>& streamed) {
  constexpr int kSteps = 2;  // Of 16 channels, in a run.
#pragma unroll
  for (int dim = 0; dim < Shape::kSliceDim; dim += 16 * kSteps) {
    Square<Shape> left[Shape::kStrips][kSteps];
#pragma unroll
    for (int i = 0; i < Shape::kStrips * kSteps; ++i) {
      left[i / kSteps][i % kSteps] = resident.square(i / kSteps, dim + i % kSteps * 16);
    }
#pragma unroll
    for (int column = 0; column < Shape::kColumns; column += 16) {
      Square<Shape> right[kSteps];
      tile::Fragment<16> runs[Shape::kStrips] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        right[step] =
            streamed.transposed_right_operand(0, warp.first_dim(), column, dim + 16 * step);
#pragma unroll
        for (int strip = 0; strip < Shape::kStrips; ++strip) {
          multiply_across(runs[strip].values, left[strip][step], right[step]);
        }
      }
#pragma unroll
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          multiply<Shape>(runs[strip].values, left[strip][step].parts[kHigh],
                          right[step].parts[kHigh]);
        }
        runs[strip].for_each([&](float& x, int half, int slot) {
          float& score = scores[strip](half, column / 4 + slot);
          score = dim == 0 ? x : score + x;
        });
      }
    }
  }
#pragma unroll
  for (int strip = 0; strip < Shape::kStrips; ++strip) {
    scores[strip].for_each([&](float& x, int half, int slot) {
      x = __fmul_rn(x, resident.factor(strip, half) * ColumnFactors{streamed.factors()}[slot]);
    });
  }
}

// Completes scores that each warp of a team has summed over its own slice, leaving the same bits
// in all of them. The block must meet at a barrier between two calls.
template <class Shape, class... Partial>
SDPA_DEVICE void sum_over_slices(Warp<Shape> warp, Partial&... partial_scores) {
  if constexpr (Shape::kSlices > 1) {
    constexpr int kOffset = Shape::kConfig.exchange_offset();
    constexpr int kWarpQuads = sizeof...(Partial) * Shape::kWarpRows * Shape::kColumns / 4;
    float4* const team = reinterpret_cast<float4*>(shared_memory() + kOffset) +
                         warp.team() * Shape::kSlices * kWarpQuads + tile::lane();
    const auto for_each_four = [&](auto visit) {
      int index = 0;
      const auto visit_all = [&](Scores<Shape>& scores) {
#pragma unroll
        for (auto& strip : scores) {
#pragma unroll
          for (int i = 0; i < Shape::kColumns / 2; i += 4) visit(strip.values + i, 32 * index++);
        }
      };
      (visit_all(partial_scores), ...);
    };

    for_each_four(
        [&](float* x, int at) { team[warp.slice() * kWarpQuads + at] = {x[0], x[1], x[2], x[3]}; });
    warp.meet_team();
    for_each_four([&](float* x, int at) {
      // Two addends commute, so a pair of warps need only read each other's.
      constexpr bool kPair = Shape::kSlices == 2;
      if (!kPair) x[0] = x[1] = x[2] = x[3] = 0.f;
#pragma unroll
      for (int slice = 0; slice < (kPair ? 1 : Shape::kSlices); ++slice) {
        const float4 part = team[(kPair ? 1 - warp.slice() : slice) * kWarpQuads + at];
        x[0] += part.x, x[1] += part.y, x[2] += part.z, x[3] += part.w;
      }
    });
  }
}

// A warp's weights as left operands.
template <class Shape>
struct Weights {
  Square<Shape> squares[Shape::kStrips][Shape::kColumns / 16];
  float factors[Shape::kStrips][2];  // Of split rows.

  SDPA_DEVICE Weights(const Scores<Shape>& weights, const StreamedTile<Shape>& streamed) {
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
      const auto put = [&](int part, const tile::Operand<Shape::kColumns>& operand) {
#pragma unroll
        for (int i = 0; i < Shape::kColumns / 4; ++i) {
          squares[strip][i / 4].parts[part][i % 4] = operand.pairs[i];
        }
      };
      if constexpr (Shape::kSplit) {
        const auto split = tile::split_weights(weights[strip], ColumnFactors{streamed.factors()});
        put(kHigh, split.high);
        put(kLow, split.low);
        factors[strip][0] = split.factors[0];
        factors[strip][1] = split.factors[1];
      } else {
        put(0, tile::to_operand<typename Shape::Element>(weights[strip]));
      }
    }
  }
};

template <class Shape>
  requires(!Shape::kSplit)
SDPA_DEVICE void add_weighted_rows(Sums<Shape>& sums, Warp<Shape> warp,
                                   const Weights<Shape>& weights,
                                   const StreamedTile<Shape>& streamed) {
#pragma unroll
  for (int row = 0; row < Shape::kColumns; row += 16) {
#pragma unroll
    for (int dim = 0; dim < Shape::kSliceDim; dim += 16) {
      const auto right = streamed.right_operand(0, warp.first_dim(), row, dim);
#pragma unroll
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
        multiply<Shape>(sums[strip].values + dim / 2, weights.squares[strip][row / 16].parts[0],
                        right.parts[0]);
      }
    }
  }
}

// The tensor cores sum one tile only. The running sums are rounded outside them, since truncation
// would bias a long one.
template <class Shape>
  requires(Shape::kSplit)
SDPA_DEVICE void add_weighted_rows(Sums<Shape>& sums, Warp<Shape> warp,
                                   const Weights<Shape>& weights,
                                   const StreamedTile<Shape>& streamed) {
#pragma unroll
  for (int dim = 0; dim < Shape::kSliceDim; dim += 16) {
    tile::Fragment<16> addends[Shape::kStrips] = {};
#pragma unroll
    for (int row = 0; row < Shape::kColumns; row += 16) {
      const auto right = streamed.right_operand(0, warp.first_dim(), row, dim);
#pragma unroll
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
        const Square<Shape>& left = weights.squares[strip][row / 16];
        multiply_across(addends[strip].values, left, right);
        multiply<Shape>(addends[strip].values, left.parts[kHigh], right.parts[kHigh]);
      }
    }
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
      addends[strip].for_each([&](float& x, int half, int slot) {
        float& sum = sums[strip](half, dim / 4 + slot);
        sum = fmaf(x, weights.factors[strip][half], sum);
      });
    }
  }
}

}  // namespace sdpa_ext::efficient
