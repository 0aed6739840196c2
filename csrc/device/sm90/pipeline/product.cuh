// A warpgroup's matrix products, for each type of element. One of float32 is three of float16.
#pragma once

#include "device/sm90/pipeline/split_tile.cuh"

namespace sdpa_ext::flash {

template <class Operand>
SDPA_DEVICE void pin_operand(Operand& operand) {
  if constexpr (requires { operand.high; }) {
    pin_operand(operand.high);
    pin_operand(operand.low);
  } else if constexpr (requires { operand.pairs; }) {
    ptx::pin(operand.pairs);
  }
}

// Over the summed dim's kBegin to kEnd.
template <class Element, int kBegin, int kEnd, int kColumns, class A, class B>
SDPA_DEVICE void issue_product(tile::Fragment<kColumns>& sum, const A& a, const B& b,
                               bool accumulate) {
  using Instruction = ptx::Wgmma<Element, kColumns>;
#pragma unroll
  for (int step = kBegin / 16; step < kEnd / 16; ++step) {
    const bool add = accumulate || step > kBegin / 16;
    if constexpr (requires { a.pairs; }) {
      Instruction::template run<B::kTransposed>(sum.values, a.pairs + 4 * step, b.descriptor(step),
                                                add);
    } else {
      Instruction::template run<A::kTransposed, B::kTransposed>(sum.values, a.descriptor(step),
                                                                b.descriptor(step), add);
    }
  }
}

// Starts sum (+)= a * b, over kDepth, as one commit. The result is there after finish_product.
//
// In float32 the high parts' product stops at kHighDepth. With kTransposed, the result has the bits
// of b * a without.
template <class Element, int kDepth, bool kTransposed = false, int kHighDepth = kDepth,
          int kColumns, class A, class B>
SDPA_DEVICE void start_product(tile::Fragment<kColumns>& sum, A& a, const B& b, bool accumulate) {
  pin_operand(a);
  ptx::pin(sum.values);
  ptx::wgmma_fence();
  if constexpr (kIsSplit<Element>) {
    // The tensor cores truncate what they add to the sum's precision, so small products go first.
    issue_product<Half, 0, kDepth>(sum, kTransposed ? a.high : a.low, kTransposed ? b.low : b.high,
                                   accumulate);
    issue_product<Half, 0, kDepth>(sum, kTransposed ? a.low : a.high, kTransposed ? b.high : b.low,
                                   true);
    issue_product<Half, 0, kHighDepth>(sum, a.high, b.high, true);
  } else {
    issue_product<Element, 0, kDepth>(sum, a, b, accumulate);
  }
  ptx::wgmma_commit();
}

// Waits for the product into `sum`, after which kLater others were started.
template <int kLater, int kColumns>
SDPA_DEVICE void finish_product(tile::Fragment<kColumns>& sum) {
  ptx::wgmma_wait<kLater>();
  ptx::pin(sum.values);
}

// Queries times keys. In float32 one large channel would cost all the later ones their low bits, so
// the tensor cores sum the high parts in short runs of channels, and the warp adds the runs.
template <class Element, int kDepth, int kColumns, bool kTransposed = false>
class ScoreProduct {
  using Scores = tile::Fragment<kColumns>;
  static constexpr int kRun = kIsSplit<Element> ? 32 : kDepth;
  static constexpr int kLaterRuns = kDepth / kRun - 1;

 public:
  template <class A, class B>
  SDPA_DEVICE void start(Scores& scores, A& a, const B& b) {
    start_product<Element, kDepth, kTransposed, kRun>(scores, a, b, false);
    if constexpr (kLaterRuns > 0) {
#pragma unroll
      for (Scores& run : runs_) ptx::pin(run.values);
      ptx::wgmma_fence();
      issue_runs<0>(a.high, b.high);
      ptx::wgmma_commit();
    }
  }

  template <int kLater>
  SDPA_DEVICE void finish(Scores& scores) {
    finish_product<kLater>(scores);
#pragma unroll
    for (int run = 0; run < kLaterRuns; ++run) {
      ptx::pin(runs_[run].values);
      scores.for_each([&](float& x, int half, int slot) { x += runs_[run](half, slot); });
    }
  }

 private:
  template <int kIndex, class A, class B>
  SDPA_DEVICE void issue_runs(const A& a, const B& b) {
    issue_product<Half, (kIndex + 1) * kRun, (kIndex + 2) * kRun>(runs_[kIndex], a, b, false);
    if constexpr (kIndex + 1 < kLaterRuns) issue_runs<kIndex + 1>(a, b);
  }

  Scores runs_[greater(kLaterRuns, 1)];
};

// A fragment as the left operand of a product with streamed rows.
template <class Element, int kColumns>
using WeightsOf =
    Conditional<kIsSplit<Element>, tile::SplitOperand<kColumns>, tile::Operand<kColumns>>;

// One step's share, weights * streamed rows, of a sum over many steps. In 16 bits the tensor cores
// add it to that sum themselves.
template <class Element, int kColumns, int kAtOnce = kColumns>
class Addend {
  using Sum = tile::Fragment<kColumns>;

 public:
  template <int kDepth, class Tile>
  SDPA_DEVICE void start(Sum& sum, tile::Operand<kDepth>& weights, const Tile& rows,
                         bool accumulate = true) {
    start_product<Element, kDepth>(sum, weights, rows.down(), accumulate);
  }

  template <int kLater>
  SDPA_DEVICE void finish(Sum& sum) {
    finish_product<kLater>(sum);
  }
};

// In float32 their truncation would bias a long sum, so the warp adds it. If there are registers
// for only kAtOnce of its columns, `start` does it all.
template <int kColumns, int kAtOnce>
class Addend<float, kColumns, kAtOnce> {
  using Sum = tile::Fragment<kColumns>;
  static constexpr int kPart = lesser(kColumns, kAtOnce);

 public:
  template <int kDepth, class Tile>
  SDPA_DEVICE void start(Sum& sum, tile::SplitOperand<kDepth>& weights, const Tile& rows,
                         bool accumulate = true) {
    factors_[0] = weights.factors[0];
    factors_[1] = weights.factors[1];
    accumulate_ = accumulate;
#pragma unroll
    for (int first = 0; first < kColumns; first += kPart) {
      start_product<float, kDepth>(part_, weights, rows.down(first / 64), false);
      if constexpr (kPart < kColumns) add_part<0>(sum, first);
    }
  }

  template <int kLater>
  SDPA_DEVICE void finish(Sum& sum) {
    if constexpr (kPart == kColumns) add_part<kLater>(sum, 0);
  }

 private:
  template <int kLater>
  SDPA_DEVICE void add_part(Sum& sum, int first_column) {
    finish_product<kLater>(part_);
    part_.for_each([&](float x, int half, int slot) {
      float& total = sum(half, first_column / 4 + slot);
      total = accumulate_ ? fmaf(x, factors_[half], total) : x * factors_[half];
    });
    ptx::pin(sum.values);
  }

  tile::Fragment<kPart> part_;
  float factors_[2];
  bool accumulate_;
};

}  // namespace sdpa_ext::flash
