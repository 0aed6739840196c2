// Attention as an online softmax over tiles, in ATen operations: any device, any float dtype, and
// memory linear in the lengths.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/problem/problem.h"

namespace sdpa_ext {

struct BoundMod;
struct ModOperands;

// The dtype of scores, sums and the LSE.
inline at::ScalarType accumulator_of(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// A Problem whose data is held by tensors. Absent ones are undefined.
struct Operands {
  Problem problem;  // Sizes and options; no pointer is set.

  at::Tensor query, key, value;  // (batch, heads, rows, dim), with one batch entry when ragged.
  at::Tensor mask;               // 4-D, and broadcasts to the scores.
  at::Tensor query_offsets, key_offsets, block_table;  // Dense int32.
  at::Tensor random_state;

  // A flex call's mod and BlockMask, for the portable kernel and for the CUDA kernels. Such a call
  // has no other option but the scale.
  const ModOperands* mod = nullptr;
  const BoundMod* bound_mod = nullptr;

  bool batch_invariant = false;

  // The problem's own are rounded to float.
  double scale = 1.0;
  double dropout_p = 0.0;

  // Tensors are dense, and int32 or in the accumulator's dtype.
  template <OptionKind kKind>
  using Field = std::conditional_t<Option<kKind>::kIsTensor, at::Tensor, double>;
  SDPA_EXT_OPTION_FIELDS
};

// The tensors of Outputs. `out` is shaped like the operands; the others are dense, of any shape.
struct OutputTensors {
  at::Tensor out, lse, statistics;
};

// The tensors of Gradients, shaped like the outputs and operands. `lse` and `mask` may be absent.
struct GradientTensors {
  at::Tensor out, lse, query, key, value, mask;
};

// A direction in which the inputs move, and how fast the results then move. Each is shaped like its
// primal. Among the inputs', an absent one stands for zeros.
struct Tangents {
  at::Tensor query, key, value, mask, sinks;
  at::Tensor out, lse;
  bool fused = false;  // The flash kernels carry them, and not the portable one.
};

namespace portable {

// There must be a query. Key lengths and offsets are read on the host.
//
// Given tangents, which must include the query's, the key's and the value's, a forward also writes
// those of its results. A backward reads them, and writes the gradients' tangents in their place.
void forward(const Operands&, const OutputTensors&, const Tangents* = nullptr);
void backward(const Operands&, const OutputTensors&, const GradientTensors&,
              const Tangents* = nullptr);

}  // namespace portable
}  // namespace sdpa_ext
