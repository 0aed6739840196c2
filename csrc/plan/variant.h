// Which variant of the flash kernels serves a problem. That turns on how they come by its mask.
#pragma once

#include "device/mask/bits.h"
#include "device/mask/pad.h"
#include "device/sm90/backward/arguments.h"
#include "plan/estimate.h"
#include "plan/scan_plan.h"
#include "plan/tuning.h"

namespace sdpa_ext {

inline bool tma_can_read(const ScoreTensor& mask) {
  const int64_t strides = mask.batch_stride | mask.head_stride | mask.query_stride;
  return mask.dtype != DType::Bool && mask.key_stride == 1 &&
         (reinterpret_cast<uintptr_t>(mask.data) | strides * size_of(mask.dtype)) % 16 == 0;
}

// Whether the bits of so many blocks are small, or no larger than the inputs.
inline bool bits_are_cheap(const Problem& problem, int64_t blocks) {
  constexpr double kSmallBytes = 64 << 20;
  return 1.0 * blocks * MaskBits::kWords * sizeof(uint32_t) <=
         greater(input_elements(problem) * size_of(problem.dtype), kSmallBytes);
}

inline bool mask_comes_as_bits(const Problem& problem) {
  return problem.has_mask() && problem.mask.dtype == DType::Bool &&
         bits_are_cheap(problem, scan::plan_scan(problem, {}).entry_count());
}

// Whether a mask is no larger than the inputs, or is small and read often enough to repay a launch.
inline bool repays_an_aligned_copy(const Problem& problem) {
  constexpr double kSmallBytes = 32 << 20, kLeastScores = 1 << 19;
  const double size = flash::PaddedShape(problem).size();
  const double scores = 1.0 * problem.row_count() * problem.key_length;
  return size <= input_elements(problem) || (size * size_of(problem.dtype) <= kSmallBytes &&
                                             scores >= greater(1.5 * size, kLeastScores));
}

inline bool suits_bias_variant(const Problem& problem) {
  return problem.mask.dtype == problem.dtype &&
         (tma_can_read(problem.mask) || repays_an_aligned_copy(problem));
}

// The leanest that serves the problem.
inline VariantName variant_for(const Problem& problem) {
  const bool adds_mask = problem.has_mask() && !mask_comes_as_bits(problem);
  if (!problem.scale_can_wait() || (adds_mask && !suits_bias_variant(problem))) {
    return VariantName::General;
  }
  if (const int options =
          problem.count(OptionEffect::Adds) + problem.count(OptionEffect::Transforms)) {
    if (options > 1 || problem.has_mask() || problem.has_dropout()) return VariantName::General;
    if (problem.alibi_slopes != nullptr) return VariantName::Alibi;
    return is_usual_cap(problem.softcap) ? VariantName::Softcap : VariantName::General;
  }
  if (problem.has_dropout()) return VariantName::Dropout;
  if (!problem.has_mask()) return VariantName::Plain;
  return adds_mask ? VariantName::Bias : VariantName::Bits;
}

inline flash::MaskGradientRoute mask_gradient_route(const Problem& problem,
                                                    const ScoreTensor& gradient) {
  using enum flash::MaskGradientRoute;
  if (gradient.data == nullptr) return None;
  if ((gradient.query_stride == 0 && problem.query_length > 1) || gradient.key_stride == 0) {
    return Scatter;
  }
  if (is_shared(gradient, problem)) return Tiles;
  const bool aligned = size_of(gradient.dtype) == 2 && problem.key_length % 8 == 0;
  // What the kernel has in shared memory includes the options' derivatives.
  return aligned && problem.count(OptionEffect::Transforms) == 0 ? Rows : Elements;
}

inline VariantName backward_variant_for(const Problem& problem, flash::MaskGradientRoute route) {
  return route >= flash::MaskGradientRoute::Elements ? VariantName::General : variant_for(problem);
}

}  // namespace sdpa_ext
