// The packed rows of a ragged batch that belong to no sequence: those before the first offset or
// after the last, and those past the bound on a sequence's length. No attention kernel visits them.
#pragma once

#include "device/problem/sequence.h"
#include "device/tile/fragment.cuh"

namespace sdpa_ext::uncovered {

constexpr int kThreads = 256;
constexpr int kGapsPerBlock = 32;  // A lane looks at each.

// A packed tensor whose uncovered rows are cleared, with the per-query results that go with it.
struct Target {
  RowTensor tensor;
  int heads = 0;
  int row_bytes = 0;
  bool holds_keys = false;
  float* lse = nullptr;
  RowStatistics* statistics = nullptr;
};

SDPA_HOST_DEVICE Target target_of(const Problem& problem, const Outputs& outputs) {
  const int row_bytes = problem.value_dim * size_of(problem.dtype);
  return {outputs.out, problem.heads, row_bytes, false, outputs.lse, outputs.statistics};
}

// Gap g lies between sequences g - 1 and g, so a batch has one more gap than sequences.
SDPA_DEVICE Interval gap_before(const Problem& problem, int batch, bool holds_keys) {
  Interval gap{0, holds_keys ? problem.ragged.total_keys : problem.ragged.total_queries};
  if (batch > 0) {
    const Sequence previous = sequence_of(problem, batch - 1);
    gap.begin = holds_keys ? previous.key_begin + key_capacity(problem, batch - 1, previous)
                           : previous.query_begin + previous.query_length;
  }
  if (batch < problem.batch) {
    const Sequence next = sequence_of(problem, batch);
    gap.end = holds_keys ? next.key_begin : next.query_begin;
  }
  return gap;
}

// The blocks along y share the work.
SDPA_DEVICE void clear_rows(const Problem& problem, const Target& target, Interval rows) {
  const int vectors_per_row = target.row_bytes / sizeof(uint4);
  const int64_t vectors = int64_t{rows.size()} * target.heads * vectors_per_row;
  for (int64_t index = blockIdx.y * kThreads + threadIdx.x; index < vectors;
       index += gridDim.y * kThreads) {
    const int vector = index % vectors_per_row;
    const int head = index / vectors_per_row % target.heads;
    const int row = rows.begin + index / vectors_per_row / target.heads;
    const int64_t offset = head * target.tensor.head_stride + row * target.tensor.row_stride;
    char* start = static_cast<char*>(target.tensor.data) + offset * size_of(problem.dtype);
    reinterpret_cast<uint4*>(start)[vector] = uint4{};
    if (vector != 0) continue;
    const int64_t result = problem.row_index(0, head, row);
    if (target.lse != nullptr) target.lse[result] = -tile::kInfinity;
    if (target.statistics != nullptr) target.statistics[result] = {0.f, -tile::kInfinity};
  }
}

// Every block of such a grid calls clear_gaps.
inline dim3 grid_for(const Problem& problem, int multiprocessors) {
  const int groups = problem.batch / kGapsPerBlock + 1;
  return dim3(groups, ceil_div(multiprocessors, groups));
}

SDPA_DEVICE void clear_gaps(const Problem& problem, const Target& target) {
  const int batch = blockIdx.x * kGapsPerBlock + threadIdx.x % kGapsPerBlock;
  const Interval gap =
      batch <= problem.batch ? gap_before(problem, batch, target.holds_keys) : Interval{0, 0};
  for (unsigned lanes = __ballot_sync(~0u, !gap.empty()); lanes != 0; lanes &= lanes - 1) {
    const int lane = __ffs(lanes) - 1;
    clear_rows(problem, target,
               {__shfl_sync(~0u, gap.begin, lane), __shfl_sync(~0u, gap.end, lane)});
  }
}

}  // namespace sdpa_ext::uncovered
