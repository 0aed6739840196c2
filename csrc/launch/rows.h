// The rows of the tuning tables, with their kernels. The build generates the definitions.
#pragma once

#include <span>

#include "launch/handle.h"
#include "plan/tuning.h"

namespace sdpa_ext::cuda {

struct FlashRow : FlashTile {
  const KernelHandle* kernel;
  // Of a backward, and null where its settings have no such pass.
  const KernelHandle* second_pass;
  const KernelHandle* dq_kernel;
  const KernelHandle* bias_kernel;

  int spilled_bytes(const Context& context) const {
    return (second_pass != nullptr ? second_pass : kernel)->spilled_bytes(context);
  }
};

struct Sm80Row {
  // Of each pair, the first is for float16 or float32 and the second for bfloat16.
  const KernelHandle* contiguous[2];
  const KernelHandle* paged[2];  // Of a usual forward.

  const KernelHandle& kernel(DType dtype, bool is_paged = false) const {
    return *(is_paged ? paged : contiguous)[dtype == DType::BFloat16];
  }
};

// In the order of the generated plan/flash_tiles.h. Empty in a build without sm_90a.
std::span<const FlashRow> flash_forward_rows();
std::span<const FlashRow> flash_backward_rows();

// In the order of their tiles in the generated plan/sm80_tiles.h.
std::span<const Sm80Row> efficient_rows();
std::span<const Sm80Row> decode_rows();

// Those that carry tangents. Defined only in a build with sm_90a.
std::span<const KernelHandle* const> tangent_kernels();

// The precompiled ones.
std::span<const KernelHandle* const> all_kernels();

}  // namespace sdpa_ext::cuda
