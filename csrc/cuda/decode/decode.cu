#include "cuda/decode/launch.cuh"
#include "cuda/kernels.h"

namespace sdpa_ext::cuda {
namespace {

template <class Element>
void run_for_dim(const Problem& problem, const Outputs& outputs, Context& context) {
  using decode::Config;
  const DecodePlan plan = plan_decode(problem, context.hardware);
  switch (decode_tiling(problem).dim) {
    case 64:
      return decode::run<Config<Element, 64>>(problem, outputs, plan, context);
    case 128:
      return decode::run<Config<Element, 128>>(problem, outputs, plan, context);
    default:
      return decode::run<Config<Element, 256>>(problem, outputs, plan, context);
  }
}

}  // namespace

void decode_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  if (problem.dtype == DType::Float16) {
    run_for_dim<__half>(problem, outputs, context);
  } else {
    run_for_dim<__nv_bfloat16>(problem, outputs, context);
  }
}

}  // namespace sdpa_ext::cuda
