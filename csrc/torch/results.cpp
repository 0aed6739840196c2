#include "torch/results.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "portable/attention.h"

namespace sdpa_ext {
namespace {

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

// A dense tensor whose dims lie in memory in the order of `model`'s, matched from the last. Dims
// that the model lacks, expands or has of size 1 say nothing of order, and keep their place.
Tensor empty_in_order_of(const Tensor& model, c10::SymIntArrayRef sizes) {
  const int64_t missing = sizes.size() - model.dim();
  const c10::SymIntArrayRef model_sizes = model.sym_sizes();
  const c10::SymIntArrayRef model_strides = model.sym_strides();
  const auto stride_of = [&](int64_t dim) -> const c10::SymInt& {
    return model_strides[dim - missing];
  };

  at::DimVector order(sizes.size());  // From outermost to innermost.
  std::iota(order.begin(), order.end(), 0);
  at::DimVector places;
  for (size_t dim = missing; dim < sizes.size(); ++dim) {
    if (is_one(model_sizes[dim - missing]) || TORCH_GUARD_OR_FALSE(stride_of(dim).sym_eq(0))) {
      continue;
    }
    places.push_back(dim);
    for (size_t index = places.size() - 1; index > 0; --index) {
      int64_t& outer = order[places[index - 1]];
      int64_t& inner = order[places[index]];
      if (!TORCH_GUARD_OR_FALSE(stride_of(outer).sym_lt(stride_of(inner)))) break;
      std::swap(outer, inner);
    }
  }

  at::SymDimVector strides(sizes.size());
  c10::SymInt stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    stride *= sizes[*dim].max(1);
  }
  if (!model.is_cuda()) return at::empty_strided_symint(sizes, strides, model.options());
  return at::detail::empty_strided_symint_generic(sizes, strides, c10::GetAllocator(at::kCUDA),
                                                  kCudaKeys, model.scalar_type());
}

Tensor empty_gradient(const Tensor& input) { return empty_in_order_of(input, input.sym_sizes()); }

}  // namespace

Tensor uninitialized(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
  if (!options.device().is_cuda()) return at::empty_symint(sizes, options);
  return at::detail::empty_generic_symint(sizes, c10::GetAllocator(at::kCUDA), kCudaKeys,
                                          options.dtype().toScalarType(), std::nullopt);
}

ForwardResults allocate_results(const Call& call, const Shape& shape) {
  const at::TensorOptions options = call.query.options();
  const at::TensorOptions wide = options.dtype(accumulator_of(call.query.scalar_type()));
  return {empty_in_order_of(call.query, shape.out()), uninitialized(shape.lse(), wide),
          uninitialized(shape.statistics(), wide),
          uninitialized({call.dropout_p > 0 ? 2 : 0}, options.dtype(at::kLong))};
}

BackwardResults allocate_gradients(const Call& call, bool mask_needs_grad) {
  return {empty_gradient(call.query), empty_gradient(call.key), empty_gradient(call.value),
          mask_needs_grad ? empty_gradient(call.mask) : uninitialized({0}, call.query.options())};
}

JvpResults allocate_jvp_results(const Call& call, const Shape& shape) {
  const ForwardResults primals = allocate_results(call, shape);
  return {primals.out, primals.lse, primals.statistics, at::empty_like(primals.out),
          at::empty_like(primals.lse)};
}

HvpResults allocate_hvp_results(const Call& call, const Shape& shape, bool mask_needs_grad) {
  const auto [query, key, value, mask] = allocate_gradients(call, mask_needs_grad);
  const Tensor sinks =
      call.sinks.defined() ? empty_gradient(call.sinks) : at::empty({0}, call.query.options());
  const ForwardResults tangents = allocate_results(call, shape);
  return {query, key, value, mask, sinks, tangents.out, tangents.lse};
}

}  // namespace sdpa_ext
