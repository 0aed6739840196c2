// One tile's scores and dropout mask, computed alike in forward and backward.
#pragma once

#include "portable/dropout.h"
#include "portable/tiling.h"

namespace sdpa_ext::portable {

struct Tile {
  const Block& block;
  Interval queries;
  Interval keys;
};

// All matrices are stacked, as Block::stack makes them.
class Scorer {
 public:
  explicit Scorer(const Operands& operands);

  at::Tensor scaled_query(const Block& block, Interval queries) const;

  // Hidden scores are -inf. Under a softcap, `cap_slope` receives the cap's derivative.
  at::Tensor scores(const Tile& tile, const at::Tensor& scaled_query, const at::Tensor& key,
                    Scratch& scratch, at::Tensor* cap_slope = nullptr) const;

  // What dropout multiplies each weight by.
  at::Tensor dropout_factors(const Tile& tile) const;

 private:
  at::Tensor positions(Interval range) const;
  void hide_outside_band(const Tile& tile, const at::Tensor& scores) const;

  const Operands& operands_;
  DropoutStreams streams_;  // Of shape (batch, heads, 1, 1). The CPU has no use for them.
};

// exp(scores - shift), in place.
at::Tensor exponentiate_(const at::Tensor& scores, const at::Tensor& shift);

}  // namespace sdpa_ext::portable
