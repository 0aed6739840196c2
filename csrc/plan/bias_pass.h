// When a broadcast bias's gradient has a pass of its own, and how that pass fills the chip.
//
// The (batch, head) pairs that add one tile of the bias to their scores are its *sharers*.
#pragma once

#include <cstdint>

#include "device/problem/problem.h"
#include "plan/hardware.h"

namespace sdpa_ext {

// The bias's own sizes, which are 1 where it is broadcast.
struct BiasShape {
  int batch;
  int heads;
  int sharers;
  int64_t elements;

  BiasShape(const Problem& problem, const ScoreTensor& gradient)
      : batch(gradient.batch_stride != 0 ? problem.batch : 1),
        heads(gradient.head_stride != 0 ? problem.heads : 1),
        sharers(problem.batch / batch * (problem.heads / heads)),
        elements(int64_t{batch} * heads * problem.query_length * problem.key_length) {}
};

// The pass needs sharers that all have one band, and it stores 16 bytes at a time. It spares the
// accumulator's trips through memory, of which a small one makes none. For each sharer it may cost
// more than the additions do, so a row names the `most_sharers`. Only the pass has an order.
inline bool bias_takes_a_pass(const Problem& problem, const ScoreTensor& gradient, int most_sharers,
                              bool ordered, const Hardware& hardware) {
  const bool can = !problem.is_ragged() && problem.key_lengths == nullptr &&
                   gradient.dtype == problem.dtype && problem.key_length % 8 == 0;
  const BiasShape bias(problem, gradient);
  const bool is_large = bias.elements * int64_t{sizeof(float)} > hardware.l2_cache / 2;
  return can && (ordered || (is_large && bias.sharers <= most_sharers));
}

// Among how many blocks each tile's sharers are split, in equal runs of which none is empty. The
// blocks' float32 sums take at most two tiles for each.
inline int choose_sharer_splits(int tiles, int sharers, int blocks) {
  // In sharers: loading a tile and storing its gradient, or a sum that is read again.
  constexpr int kTileCost = 2;
  constexpr int kSplitCost = 5;
  const auto duration = [&](int splits) {
    const int64_t each = ceil_div(sharers, splits) + int64_t{splits > 1 ? kSplitCost : kTileCost};
    return ceil_div(tiles * splits, blocks) * each;
  };
  int best = 1;
  for (int splits = 2; splits <= lesser(sharers, 2 * blocks / tiles); ++splits) {
    if (duration(splits) < duration(best)) best = splits;
  }
  return best;
}

}  // namespace sdpa_ext
