// Clears the packed rows that no sequence covers.
#include "device/kv/uncovered_rows.cuh"
#include "launch/runtime.h"

namespace sdpa_ext::cuda {
namespace {

using namespace uncovered;

struct Targets {
  Target list[3];
};

__global__ void __launch_bounds__(kThreads)
    clear_uncovered_rows_kernel(const __grid_constant__ Problem problem,
                                const __grid_constant__ Targets targets) {
  clear_gaps(problem, targets.list[blockIdx.z]);
}

void clear(const Problem& problem, const Targets& targets, int target_count, Context& context) {
  if (!problem.is_ragged()) return;
  dim3 blocks = grid_for(problem, context.hardware.multiprocessors);
  blocks.z = target_count;
  launch<clear_uncovered_rows_kernel>({blocks, kThreads}, context, problem, targets);
}

}  // namespace

void clear_uncovered_rows(const Problem& problem, const Outputs& outputs, Context& context) {
  clear(problem, {{target_of(problem, outputs)}}, 1, context);
}

void clear_uncovered_rows(const Problem& problem, const Gradients& gradients, Context& context) {
  const int bytes = size_of(problem.dtype);
  const Target query{gradients.query, problem.heads, problem.head_dim * bytes, false};
  const Target key{gradients.key, problem.kv_heads, problem.head_dim * bytes, true};
  const Target value{gradients.value, problem.kv_heads, problem.value_dim * bytes, true};
  clear(problem, {{query, key, value}}, 3, context);
}

}  // namespace sdpa_ext::cuda
