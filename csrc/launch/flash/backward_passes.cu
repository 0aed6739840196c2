#include "launch/flash/backward_passes.h"

#include "device/sm90/backward/process_kernels.cuh"
#include "launch/element.cuh"
#include "launch/runtime.h"

namespace sdpa_ext::flash {
namespace {

cuda::LaunchShape shape_for(int64_t items, int64_t items_per_block) {
  return {dim3(ceil_div(items, items_per_block)), kPassThreads};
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

template <class Element>
void postprocess_rows(const Problem& problem, const RowTensor& accumulator, const RowTensor& target,
                      int columns, const cuda::Context& context) {
  const int64_t count =
      int64_t{problem.stored_batch()} * problem.kv_heads * problem.stored_keys() * columns / 4;
  cuda::launch<postprocess_rows_kernel<Element>>(
      shape_for(count, kPassThreads), context, static_cast<const float4*>(accumulator.data), target,
      problem.kv_heads, problem.stored_keys(), columns, count);
}

}  // namespace

void preprocess_backward(const ProcessArguments& arguments, Counters counters,
                         const cuda::Context& context) {
  cuda::with_element(arguments.problem.dtype, [&]<class Element>() {
    cuda::launch<preprocess_kernel<Element>>(
        {dim3(arguments.processing.preprocessed_before), kPassThreads}, context, arguments,
        counters);
  });
}

void postprocess_backward(const BackwardArguments& arguments, const cuda::Context& context) {
  const Problem& problem = arguments.problem;
  const Gradients& gradients = arguments.gradients;
  const Splits& splits = arguments.splits;
  if (arguments.blocks.accumulator != nullptr) {
    cuda::with_element(problem.dtype, [&]<class Element>() {
      const dim3 blocks(
          lesser<int>(arguments.processing.tiles, 6 * context.hardware.multiprocessors));
      cuda::launch<postprocess_query_kernel<Element>>(
          {blocks, kPassThreads, cuda::LaunchOrder::ProgrammaticDependent}, context, arguments);
    });
  }
  cuda::with_any_element(problem.dtype, [&]<class Element>() {
    if (splits.count.value() > 1) {
      postprocess_rows<Element>(problem, splits.key_accumulator, gradients.key, problem.head_dim,
                                context);
      postprocess_rows<Element>(problem, splits.value_accumulator, gradients.value,
                                problem.value_dim, context);
    }
    if (gradients.mask.dtype == DType::Float32) {
      postprocess_mask<float>(arguments, context);
    } else {
      postprocess_mask<Element>(arguments, context);
    }
  });
}

}  // namespace sdpa_ext::flash
