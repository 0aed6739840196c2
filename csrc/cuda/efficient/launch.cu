// The entry points, and the short kernel that opens a backward.
#include "cuda/efficient/grid.h"
#include "cuda/runtime.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_ext::cuda {
namespace efficient {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerQuery = 4;

template <class Element>
struct alignas(16) Chunk {
  static constexpr int kSize = 16 / sizeof(Element);
  Element values[kSize];
};

template <class Element>
__global__ __launch_bounds__(kThreads) void efficient_terms_kernel(
    const __grid_constant__ Arguments arguments, const Grid grid) {
  const Problem& problem = arguments.problem;
  const Work work = grid.work(problem, blockIdx.x);
  const int query = work.first_row + threadIdx.x / kLanesPerQuery;
  const int row = work.sequence.query_begin + query;
  const bool exists = query < work.sequence.query_length;

  const auto chunks_of = [&](const RowTensor& tensor) {
    return reinterpret_cast<const Chunk<Element>*>(tensor.row<Element>(work.batch, work.head, row));
  };
  const int chunks = exists ? problem.value_dim / Chunk<Element>::kSize : 0;
  float delta = 0.f;
#pragma unroll 4
  for (int chunk = threadIdx.x % kLanesPerQuery; chunk < chunks; chunk += kLanesPerQuery) {
    const Chunk<Element> out = chunks_of(arguments.outputs.out)[chunk];
    const Chunk<Element> grad_out = chunks_of(arguments.gradients.out)[chunk];
#pragma unroll
    for (int i = 0; i < Chunk<Element>::kSize; ++i) {
      delta =
          fmaf(static_cast<float>(out.values[i]), static_cast<float>(grad_out.values[i]), delta);
    }
  }
  delta = tile::quad_sum(delta);
  if (!exists || threadIdx.x % kLanesPerQuery != 0) return;

  const int64_t index = problem.row_index(work.batch, work.head, row);
  if (arguments.gradients.lse != nullptr) delta -= arguments.gradients.lse[index];
  const auto recipe = tile::weight_recipe<Element>(arguments.outputs.statistics[index]);
  // A query that sees nothing adds nothing, even if the gradient of its LSE of -inf is NaN.
  if (recipe.offset == tile::kInfinity) delta = 0.f;
  *reinterpret_cast<float4*>(arguments.terms + index) = {recipe.offset, delta, recipe.shift, 0.f};
}

template <class Element>
void run_backward(const Arguments& arguments, Context& context) {
  const Problem& problem = arguments.problem;
  const Grid grid =
      plain_grid(problem.batch, problem.heads, problem.query_length, kThreads / kLanesPerQuery);
  launch<efficient_terms_kernel<Element>>({grid.blocks(), kThreads}, context, arguments, grid);
  run_pass<Pass::KeyValueGradient, Element>(arguments, context);
  run_pass<Pass::QueryGradient, Element>(arguments, context);
  if (arguments.gradients.mask.data != nullptr) {
    run_pass<Pass::MaskGradient, Element>(arguments, context);
  }
}

template <class Visitor>
void with_element_type(DType dtype, Visitor visit) {
  if (dtype == DType::Float16) return visit(__half{});
  if (dtype == DType::BFloat16) return visit(__nv_bfloat16{});
  if (dtype == DType::Float32) return visit(float{});
  throw std::runtime_error("sdpa_ext: the efficient kernels take float16, bfloat16 or float32");
}

}  // namespace
}  // namespace efficient

void efficient_forward(const Problem& problem, const Outputs& outputs, Context& context) {
  using namespace efficient;
  const Arguments arguments{problem, summarize_mask(problem, context), outputs};
  with_element_type(problem.dtype, [&]<class Element>(Element) {
    run_pass<Pass::Forward, Element>(arguments, context);
  });
}

void efficient_backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                        Context& context) {
  using namespace efficient;
  const Arguments arguments{problem, summarize_mask(problem, context), outputs, gradients,
                            context.allocate<QueryTerms>(problem.row_count())};
  with_element_type(problem.dtype,
                    [&]<class Element>(Element) { run_backward<Element>(arguments, context); });
}

}  // namespace sdpa_ext::cuda
