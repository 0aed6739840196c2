// Whether a mask is worth scanning, and how the scan is divided among blocks.
#pragma once

#include <cstdint>

#include "core/hardware.h"
#include "core/mask_summary.h"
#include "core/problem.h"

namespace sdpa_ext::cuda {

// The summary is (batches, heads, bands, columns), where a band is a row of cells. A dim along
// which no cell can differ has size 1.
struct ScanPlan {
  int batches;
  int heads;
  int bands;
  int columns;
  int columns_per_block;

  int64_t band_count() const { return int64_t{batches} * heads * bands; }
  int64_t cell_count() const { return band_count() * columns; }
  int blocks_per_band() const { return ceil_div(columns, columns_per_block); }

  MaskSummary summary(const uint8_t* cells) const {
    const int64_t plane = int64_t{bands} * columns;
    return {cells, batches > 1 ? heads * plane : 0, heads > 1 ? plane : 0, bands > 1 ? columns : 0};
  }
};

// Reading a byte takes about as long as this many multiply-adds in 16 bits.
constexpr int kMultiplyAddsPerByte = 100;

inline bool scan_can_pay(const Problem& problem) {
  // Kernels skip keys two cells at a time, or more.
  if (!problem.has_mask() || problem.key_length <= 2 * MaskSummary::kCell) return false;
  const ScoreTensor& mask = problem.mask;
  if (mask.query_stride == 0 || mask.key_stride == 0) return true;

  // How many heads read each element of the mask.
  const int64_t uses = int64_t{mask.batch_stride == 0 ? problem.batch : 1} *
                       (mask.head_stride == 0 ? problem.heads : 1);
  const bool likely_a_bias = mask.dtype != DType::Bool && mask.head_stride != 0;
  if (likely_a_bias && uses < 4) return false;

  // A small mask costs a launch, whatever its uses. A large one costs its bytes, and typically
  // saves half of the multiply-adds.
  constexpr int64_t kSmallMaskElements = 1 << 21;
  const int64_t planes = int64_t{problem.batch} * problem.heads / uses;
  if (int64_t{problem.query_length} * problem.key_length <= kSmallMaskElements / planes) {
    return true;
  }
  const int cost_of_dtype = problem.dtype == DType::Float32 ? 4 : 1;
  const int64_t saved = uses * (problem.head_dim + problem.value_dim) * cost_of_dtype / 2;
  return saved >= kMultiplyAddsPerByte * size_of(mask.dtype);
}

// Float16's finfo.min hides a key only if the scores are bounded. Checking that takes a launch and
// a pass over the queries and keys, which should be a small part of the whole.
inline bool score_bound_can_pay(const Problem& problem) {
  if (problem.mask.dtype != DType::Float16 || problem.alibi_slopes != nullptr) return false;
  constexpr double kBytesWorthALaunch = 16 << 20;
  const double queries = 1.0 * problem.batch * problem.heads * problem.query_length;
  const double keys = 1.0 * problem.batch * problem.kv_heads * problem.key_length;
  const double bytes = (queries + keys) * problem.head_dim * size_of(problem.dtype);
  const double multiply_adds =
      queries * problem.key_length * (problem.head_dim + problem.value_dim);
  return 3 * (bytes + kBytesWorthALaunch) * kMultiplyAddsPerByte <= multiply_adds;
}

inline ScanPlan plan_scan(const Problem& problem, const Hardware& hardware) {
  constexpr int kCell = MaskSummary::kCell;
  const ScoreTensor& mask = problem.mask;
  // Under a window, queries that share a row of the mask still see different parts of it.
  const bool bands_differ = mask.query_stride != 0 || problem.window.bounded();
  ScanPlan plan{};
  plan.batches = mask.batch_stride != 0 ? problem.batch : 1;
  plan.heads = mask.head_stride != 0 ? problem.heads : 1;
  plan.bands = bands_differ ? ceil_div(problem.query_length, kCell) : 1;
  plan.columns = ceil_div(problem.key_length, kCell);

  // A block that has a whole band needs no second launch. Bands are split only when they are long,
  // and too few to draw the memory's bandwidth, which half the multiprocessors can do.
  constexpr int kLeastBytesPerBlock = 128 << 10;
  const int rows = mask.query_stride != 0 ? lesser(problem.query_length, kCell) : 1;
  const int cell_bytes = greater(rows, 8) * kCell * size_of(mask.dtype);
  const int most_blocks = greater(plan.columns / (kLeastBytesPerBlock / cell_bytes), 1);
  const int64_t wanted_blocks = hardware.multiprocessors / plan.band_count();
  const int blocks = static_cast<int>(clamp<int64_t>(wanted_blocks, 1, most_blocks));
  plan.columns_per_block = ceil_div(plan.columns, blocks > 2 ? blocks : 1);
  return plan;
}

}  // namespace sdpa_ext::cuda
