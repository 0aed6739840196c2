#include "cuda/decode/kernel.cuh"
#include "cuda/element.cuh"
#include "cuda/runtime.cuh"

namespace sdpa_ext::cuda {
namespace {

template <class Element, int kDim>
void launch_decode(const decode::Arguments& arguments, const Context& context) {
  using Config = decode::Config<Element, kDim>;
  launch<decode::decode_kernel<Config>>(
      {dim3(arguments.plan.blocks()), decode::kThreads, Config::kSharedMemory}, context, arguments);
}

}  // namespace

void decode_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  const DecodePlan plan = plan_decode(problem, context.hardware);
  const decode::Arguments arguments{problem, outputs, plan,
                                    allocate_split_results(problem, plan.splits, context)};
  with_element(problem.dtype, [&]<class Element>() {
    switch (decode_tiling(problem).dim) {
      case 64:
        return launch_decode<Element, 64>(arguments, context);
      case 128:
        return launch_decode<Element, 128>(arguments, context);
      default:
        return launch_decode<Element, 256>(arguments, context);
    }
  });
  merge_splits(problem, outputs, arguments.splits, context);
}

}  // namespace sdpa_ext::cuda
