#include "launch/flash/backward_passes.h"

#include "device/sm90/backward/process_kernels.cuh"
#include "launch/element.cuh"
#include "launch/runtime.h"

namespace sdpa_ext::flash {
namespace {

cuda::LaunchShape shape_for(int64_t items, int64_t items_per_block) {
  return {dim3(ceil_div(items, items_per_block)), kPassThreads, cuda::LaunchOrder::Early};
}

template <class Target>
void postprocess_mask(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const MaskGradient& plan = arguments.mask_gradient;
  if (plan.route == MaskGradientRoute::Tiles) {
    const int64_t parts = plan.floats / 128;
    cuda::launch<postprocess_mask_kernel<Target>>(
        shape_for(parts, kPassWarps), context, arguments.gradients.mask, plan, problem.query_length,
        problem.key_length, arguments.blocks.queries, parts);
  } else if (plan.route == MaskGradientRoute::Scatter) {
    cuda::launch<round_kernel<Target>>(
        shape_for(plan.floats, kPassThreads), context, plan.accumulator,
        static_cast<Target*>(arguments.gradients.mask.data), plan.floats);
  }
}

}  // namespace

void preprocess_backward(const ProcessArguments& arguments, Counters counters,
                         const cuda::Context& context) {
  // A narrow tile is so little to read that more of them must be in flight at once.
  const int tiles = arguments.processing.preprocessed_before;
  const bool halves =
      arguments.problem.value_dim <= 64 && tiles > 8 * context.hardware.multiprocessors;
  const cuda::LaunchShape shape{dim3(tiles), halves ? kPassThreads / 2 : kPassThreads,
                                cuda::LaunchOrder::Early};
  cuda::with_element(arguments.problem.dtype, [&]<class Element>() {
    cuda::launch<preprocess_kernel<Element>>(shape, context, arguments, counters);
  });
}

void postprocess_backward(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Gradients& gradients = arguments.gradients;
  if (arguments.blocks.accumulator != nullptr) {
    cuda::with_element(problem.dtype, [&]<class Element>() {
      const dim3 blocks(
          lesser<int>(arguments.processing.tiles, 6 * context.hardware.multiprocessors));
      cuda::launch<postprocess_query_kernel<Element>>(
          {blocks, kPassThreads, cuda::LaunchOrder::Early}, context, arguments);
    });
  }
  cuda::with_any_element(problem.dtype, [&]<class Element>() {
    if (gradients.mask.dtype == DType::Float32) {
      postprocess_mask<float>(arguments, context);
    } else {
      postprocess_mask<Element>(arguments, context);
    }
  });
}

}  // namespace sdpa_ext::flash
