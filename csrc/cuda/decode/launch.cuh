// Runs a decoding plan with one compiled configuration.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/decode/kernel.cuh"
#include "cuda/runtime.cuh"

namespace sdpa_ext::cuda::decode {

// Code for an older chip, which the driver may have compiled for this one, has no wait in it.
inline Start merge_start(const Hardware& hardware) {
  constexpr bool kWaits = std::max({__CUDA_ARCH_LIST__}) >= 900;
  return kWaits && hardware.architecture >= 90 ? Start::Early : Start::InOrder;
}

template <class Config>
void run(const Problem& problem, const Outputs& outputs, const DecodePlan& plan, Context& context) {
  Arguments arguments{problem, outputs, plan, nullptr, nullptr};
  const int64_t rows = int64_t{problem.batch} * problem.heads * problem.query_length;
  if (plan.splits > 1) {
    // One allocation, which costs the host less than two.
    const int64_t values = rows * plan.splits * problem.value_dim;
    arguments.split_values = static_cast<float*>(context.allocate_bytes(
        values * sizeof(float) + rows * plan.splits * sizeof(RowStatistics)));
    arguments.split_statistics = reinterpret_cast<RowStatistics*>(arguments.split_values + values);
  }
  launch<decode_kernel<Config>>({dim3(plan.blocks()), kThreads, Config::kSharedMemory}, context,
                                arguments);
  if (plan.splits == 1) return;

  const int team_size =
      lesser<int>(std::bit_ceil<unsigned>(ceil_div(plan.splits, kSplitsInFlight)), 32);
  const int64_t threads = rows * (problem.value_dim / Partial::kColumns) * team_size;
  launch<merge_splits_kernel<typename Config::Element>>(
      {dim3(ceil_div<int64_t>(threads, kMergeThreads)), kMergeThreads, 0,
       merge_start(context.hardware)},
      context, arguments, team_size);
}

}  // namespace sdpa_ext::cuda::decode
