// The rows of the tuning tables, with their kernels. The build generates the definitions.
#pragma once

#include <span>

#include "launch/handle.h"
#include "plan/tuning.h"

namespace sdpa_ext::cuda {

struct FlashRow {
  TuningKey key;
  int queries;  // In a tile.
  int keys;
  int blocks_per_sm;
  const KernelHandle* kernel;

  int spilled_bytes(const Context& context) const { return kernel->spilled_bytes(context); }
};

struct FlashBackwardRow : FlashRow {
  const KernelHandle* second_pass;  // Null if one computes both dK and dV.
  bool processes_in_kernel;
  bool staging;
  // For DqStrategy::OwnPass.
  bool splits_dq;
  int dq_most_keys;
  int dq_queries;
  int dq_keys;
  const KernelHandle* dq_kernel;
  // For the own pass of a broadcast bias's gradient.
  int bias_keys;
  int bias_most_sharers;
  const KernelHandle* bias_kernel;

  int spilled_bytes(const Context& context) const {
    return (second_pass != nullptr ? second_pass : kernel)->spilled_bytes(context);
  }
};

struct Sm80Row {
  // Of each pair, the first is for float16 or float32 and the second for bfloat16.
  const KernelHandle* contiguous[2];
  const KernelHandle* paged[2];  // Of a forward.

  const KernelHandle& kernel(DType dtype, bool is_paged = false) const {
    return *(is_paged ? paged : contiguous)[dtype == DType::BFloat16];
  }
};

// Empty in a build without sm_90a.
std::span<const FlashRow> flash_forward_rows();
std::span<const FlashBackwardRow> flash_backward_rows();

// In the order of their tiles in the generated plan/sm80_tiles.h.
std::span<const Sm80Row> efficient_rows();
std::span<const Sm80Row> decode_rows();

// Those that carry tangents. Defined only in a build with sm_90a.
std::span<const KernelHandle* const> tangent_kernels();

// The precompiled ones.
std::span<const KernelHandle* const> all_kernels();

}  // namespace sdpa_ext::cuda
