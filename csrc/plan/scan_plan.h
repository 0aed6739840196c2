// Whether a mask is worth scanning, and how the scan is divided among blocks.
#pragma once

#include <bit>
#include <cmath>

#include "device/mask/arguments.h"
#include "device/problem/problem.h"
#include "plan/hardware.h"

namespace sdpa_ext::scan {

// Reading a byte takes about as long as this many multiply-adds in 16 bits.
constexpr int kMultiplyAddsPerByte = 100;

inline double multiply_adds(const Problem& problem) {
  return 1.0 * problem.batch * problem.heads * problem.query_length * problem.key_length *
         (problem.head_dim + problem.value_dim);
}

inline bool scan_can_pay(const Problem& problem) {
  // Kernels skip keys two mask blocks at a time, or more.
  if (!problem.has_mask() || problem.key_length <= 2 * BlockMap::kScannedSide) return false;
  const ScoreTensor& mask = problem.mask;
  if (mask.query_stride == 0 || mask.key_stride == 0) return true;

  // How many heads read each element of the mask.
  const int64_t uses = int64_t{mask.batch_stride == 0 ? problem.batch : 1} *
                       (mask.head_stride == 0 ? problem.heads : 1);
  const bool likely_a_bias = mask.dtype != DType::Bool && mask.head_stride != 0;
  constexpr double kMultiplyAddsWorthALaunch = 1e9;
  if (likely_a_bias && (uses < 4 || multiply_adds(problem) < kMultiplyAddsWorthALaunch))
    return false;

  // A small mask costs a launch, whatever its uses. A large one costs its bytes, and typically
  // saves half of the multiply-adds.
  constexpr int64_t kSmallMaskElements = 1 << 21;
  const int64_t batch_heads = int64_t{problem.batch} * problem.heads / uses;
  if (int64_t{problem.query_length} * problem.key_length <= kSmallMaskElements / batch_heads) {
    return true;
  }
  const int cost_of_dtype = problem.dtype == DType::Float32 ? 4 : 1;
  const int64_t saved = uses * (problem.head_dim + problem.value_dim) * cost_of_dtype / 2;
  return saved >= kMultiplyAddsPerByte * size_of(mask.dtype);
}

// Only the deep values of float32 and bfloat16 are near-inf whatever the scores. For the others,
// those must be bounded.
inline MaskFormat mask_format(DType dtype, bool scores_are_bounded) {
  constexpr float kShallowSpread = 7000.f;  // From -8192 down, beside a value above -1024.
  if (dtype == DType::Float16) {
    if (!scores_are_bounded) return {{0xFC00}, {0xFC00}, 0xFC00};
    // From -57344 down, beside a value above -8192.
    return {{0xFB00, 0xF000, 48000.f}, {0xF000, 0xE400, kShallowSpread}, 0xFC00};
  }
  const auto bits = [&](float value) {
    return std::bit_cast<uint32_t>(value) >> (dtype == DType::Float32 ? 0 : 16);
  };
  const Threshold deep{bits(kHighestNearInf), bits(kHighestNearInf), 0.f};
  const Threshold shallow{bits(-8192.f), bits(-1024.f), kShallowSpread};
  return {deep, scores_are_bounded ? shallow : deep, bits(-INFINITY)};
}

// Checking the bound takes a launch and, if the scan relied on it, a pass over the queries and
// keys. They should be a small part of the whole.
inline bool score_bound_can_pay(const Problem& problem) {
  const ScoreTensor& mask = problem.mask;
  if (mask.dtype == DType::Bool || problem.count(OptionEffect::Adds) > 0) return false;
  constexpr double kBytesWorthALaunch = 16 << 20;
  const double queries = 1.0 * problem.batch * problem.heads * problem.query_length;
  const double keys = 1.0 * problem.batch * problem.kv_heads * problem.key_length;
  if (greater(queries, keys) > kMaxLength) return false;  // The check counts rows in an int.
  const double bytes = (queries + keys) * problem.head_dim * size_of(problem.dtype);
  const double work = multiply_adds(problem);
  // The wider dtypes' usual fills need no bound, so for them the launch is mostly wasted.
  if (mask.dtype != DType::Float16 && (mask.head_stride != 0 || work < 16e9)) return false;
  return 2 * (bytes + kBytesWorthALaunch) * kMultiplyAddsPerByte <= work;
}

inline ScanPlan plan_scan(const Problem& problem, const Hardware& hardware) {
  constexpr int kSide = BlockMap::kScannedSide;
  const ScoreTensor& mask = problem.mask;
  // Under a window, queries that share a row of the mask still see different parts of it.
  const bool bands_differ = mask.query_stride != 0 || problem.window.bounded();
  ScanPlan plan{};
  plan.batches = mask.batch_stride != 0 ? problem.batch : 1;
  plan.heads = mask.head_stride != 0 ? problem.heads : 1;
  plan.bands = bands_differ ? ceil_div(problem.query_length, kSide) : 1;
  plan.columns = ceil_div(problem.key_length, kSide);

  // A block that has a whole band needs no second launch. Bands are split only when they are long,
  // and too few to draw the memory's bandwidth, which half the multiprocessors can do.
  constexpr int kLeastBytesPerBlock = 128 << 10;
  const int rows = mask.query_stride != 0 ? lesser(problem.query_length, kSide) : 1;
  const int mask_block_bytes = greater(rows, 8) * kSide * size_of(mask.dtype);
  const int most_blocks = greater(plan.columns / (kLeastBytesPerBlock / mask_block_bytes), 1);
  const int64_t wanted_blocks = hardware.multiprocessors / plan.band_count();
  const int blocks = static_cast<int>(clamp<int64_t>(wanted_blocks, 1, most_blocks));
  plan.columns_per_block = ceil_div(plan.columns, blocks > 2 ? blocks : 1);
  return plan;
}

}  // namespace sdpa_ext::scan
