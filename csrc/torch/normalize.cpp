#include "torch/normalize.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <numeric>

#include "portable/mod_operands.h"
#include "torch/chooser.h"
#include "torch/probes.h"

namespace sdpa_ext {
namespace {

// Dims that a tensor lacks count as 1.
int64_t size_from_end(const Tensor& tensor, int64_t dim) {
  return tensor.dim() >= -dim ? tensor.size(dim) : 1;
}

int64_t heads_in(const Tensor& rows, const Shape& shape) {
  return size_from_end(rows, shape.ragged ? -2 : -3);
}

c10::IntArrayRef batch_dims(const Shape& shape) {
  return c10::asIntArrayRefUnchecked(shape.batch());
}

int64_t own_batch(const Tensor& tensor) {
  const int64_t count = greater<int64_t>(tensor.dim() - 3, 0);
  return c10::multiply_integers(tensor.sizes().slice(0, count));
}

// `batch` followed by the tensor's last three dims.
at::DimVector with_batch(c10::IntArrayRef batch, const Tensor& tensor) {
  at::DimVector sizes(batch);
  sizes.append({size_from_end(tensor, -3), size_from_end(tensor, -2), size_from_end(tensor, -1)});
  return sizes;
}

bool can_view(const Tensor& tensor, c10::IntArrayRef sizes) {
  return at::detail::computeStride(tensor.sizes(), tensor.strides(), sizes).has_value();
}

int checked_size(const char* what, int64_t size, int64_t limit) {
  TORCH_CHECK(size <= limit, "sdpa_ext: ", what, " must be at most ", limit, ", but is ", size);
  return static_cast<int>(size);
}

double scale_of(const Call& call) {
  const int64_t head_dim = call.query.size(-1);
  return head_dim == 0 ? 1.0 : call.scale.value_or(1.0 / std::sqrt(head_dim));
}

Tensor normalize_rows(const char* name, const Tensor& tensor, const Shape& shape, int64_t heads,
                      CopyLog* log) {
  const Tensor rows = flatten_rows(tensor, shape);
  if (log != nullptr && !rows.is_alias_of(tensor)) {
    note_copy(log, name, "no single stride spans its batch dims");
  }
  if (rows.size(1) == heads) return rows;
  if (rows.size(1) == 1) return rows.expand({-1, heads, -1, -1});
  note_copy(log, name, "its heads are repeated, as key and value have different numbers of them");
  return rows.unsqueeze(2).expand({-1, -1, heads / rows.size(1), -1, -1}).flatten(1, 2);
}

Tensor normalize_mask(const Tensor& mask) {
  return !mask.defined() || mask.dim() == 4 ? mask : mask.view(with_batch({own_batch(mask)}, mask));
}

Tensor dense_as(const Tensor& tensor, at::ScalarType dtype) {
  if (!tensor.defined() || (tensor.scalar_type() == dtype && tensor.is_contiguous())) return tensor;
  return tensor.to(dtype).contiguous();
}

Tensor dense_indices(const Tensor& tensor) {
  const bool may_overflow = tensor.defined() && tensor.scalar_type() == at::kLong;
  return dense_as(may_overflow ? tensor.clamp(0, kMaxLength) : tensor, at::kInt);
}

Tensor flatten_lengths(const Tensor& lengths, const Shape& shape, int64_t batch) {
  if (!lengths.defined() || (lengths.dim() == 1 && lengths.size(0) == batch)) return lengths;
  return shape.batch().size() > 1 ? lengths.expand(batch_dims(shape)).flatten()
                                  : lengths.expand({batch});
}

}  // namespace

const Tensor& poisoned(const Tensor& tensor) {
  if (probes.poison_allocations && tensor.numel() > 0) {
    tensor.as_strided({tensor.numel()}, {1}).view(at::kByte).fill_(0xFF);
  }
  return tensor;
}

DType dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return DType::Float16;
    case at::kBFloat16:
      return DType::BFloat16;
    case at::kFloat:
      return DType::Float32;
    case at::kDouble:
      return DType::Float64;
    default:
      return DType::Bool;
  }
}

Problem problem_of(const Call& call, const Shape& shape) {
  Problem problem;
  problem.dtype = dtype_of(call.query.scalar_type());
  const int64_t batch =
      shape.ragged ? call.query_offsets.size(0) - 1 : c10::multiply_integers(batch_dims(shape));
  problem.batch = checked_size("the batch size of query", batch, INT32_MAX);
  problem.heads = checked_size("the heads of query", shape.heads().expect_int(), INT32_MAX);
  problem.kv_heads = std::lcm(heads_in(call.key, shape), heads_in(call.value, shape));
  problem.query_length =
      checked_size("the length of query", shape.queries.expect_int(), kMaxLength);
  const int64_t keys = shape.keys.expect_int();
  problem.key_length =
      checked_size("the length of key",
                   call.is_paged() ? lesser(keys, call.max_keys.expect_int()) : keys, kMaxLength);
  problem.head_dim = checked_size("the head dim of query", call.query.size(-1), kMaxLength);
  problem.value_dim = checked_size("the head dim of value", call.value.size(-1), kMaxLength);
  if (shape.ragged) {
    problem.ragged.total_queries = problem.query_length;
    problem.ragged.total_keys = problem.key_length;
    problem.query_length = lesser<int64_t>(problem.query_length, call.max_queries.expect_int());
    problem.key_length = lesser<int64_t>(problem.key_length, call.max_keys.expect_int());
  }
  if (call.is_paged()) {
    problem.pages = {
        .width = checked_size("the width of block_table", call.block_table.size(1), kMaxLength),
        .count = checked_size("the number of pages", call.key.size(0), kMaxLength),
        .size = Divisor(checked_size("the page size", call.key.size(1), kMaxLength))};
  }
  problem.scale = scale_of(call);
  for_each_option(
      [](auto option, auto& field, const auto& given) {
        if constexpr (!option.kIsTensor) field = given;
      },
      problem, call);
  problem.window = call.window;
  problem.dropout.probability = call.dropout_p;
  return problem;
}

bool mask_flattens(const Tensor& mask, const Shape& shape) {
  if (!mask.defined() || shape.batch().size() <= 1 || own_batch(mask) == 1) return true;
  const int64_t batch = c10::multiply_integers(batch_dims(shape));
  return own_batch(mask) == batch && can_view(mask, with_batch({batch}, mask));
}

Tensor slice_of(const Tensor& tensor, int64_t full_rank, int64_t index) {
  if (!tensor.defined() || tensor.dim() < full_rank) return tensor;
  return tensor.select(0, tensor.size(0) == 1 ? 0 : index);
}

Call slice_of(const Call& call, const Shape& shape, int64_t index) {
  Call slice = call;
  for (Tensor* tensor : {&slice.query, &slice.key, &slice.value, &slice.mask}) {
    *tensor = slice_of(*tensor, shape.leading.size() + 2, index);
  }
  for_each_option(
      [&](auto option, auto& field) {
        if constexpr (option.kKind == OptionKind::PerSequence) {
          field = slice_of(field, shape.batch().size(), index);
        }
      },
      slice);
  return slice;
}

Tangents slice_of(const Tangents& tangents, const Shape& shape, int64_t index) {
  Tangents slice = tangents;
  for (Tensor* tensor : {&slice.query, &slice.key, &slice.value, &slice.mask, &slice.out}) {
    *tensor = slice_of(*tensor, shape.leading.size() + 2, index);
  }
  slice.lse = slice.lse[index];
  return slice;
}

Tensor flatten_rows(const Tensor& tensor, const Shape& shape) {
  if (shape.ragged && tensor.dim() == 4) return tensor.transpose(1, 2);  // Pages.
  if (shape.ragged) return tensor.transpose(0, 1).unsqueeze(0);
  const c10::IntArrayRef batch = batch_dims(shape);
  if (batch.size() == 1 && tensor.dim() == 4 && tensor.size(0) == batch[0]) return tensor;
  return tensor.expand(with_batch(batch, tensor))
      .reshape(with_batch({c10::multiply_integers(batch)}, tensor));
}

Operands normalize(const Call& call, const Shape& shape, const Problem& problem, CopyLog* log) {
  Operands operands;
  operands.problem = problem;
  operands.query = normalize_rows("query", call.query, shape, problem.heads, log);
  operands.key = normalize_rows("key", call.key, shape, problem.kv_heads, log);
  operands.value = normalize_rows("value", call.value, shape, problem.kv_heads, log);
  operands.mask = normalize_mask(call.mask);

  for_each_option(
      [&](auto option, auto& operand, const auto& given) {
        if constexpr (option.kKind == OptionKind::PerHead) {
          operand = dense_as(given, accumulator_of(call.query.scalar_type()));
        } else if constexpr (option.kKind == OptionKind::PerSequence) {
          operand = dense_indices(flatten_lengths(given, shape, problem.batch));
        } else {
          operand = given;
        }
      },
      operands, call);
  operands.query_offsets = dense_indices(call.query_offsets);
  operands.key_offsets = dense_indices(call.key_offsets);
  operands.block_table = dense_indices(call.block_table);

  operands.mod = call.mod;
  if (call.mod != nullptr && call.query.is_cuda()) operands.bound_mod = &call.mod->bound;

  operands.batch_invariant = current_switch().batch_invariant;
  operands.scale = scale_of(call);
  operands.dropout_p = call.dropout_p;
  return operands;
}

Operands with_pages_gathered(Operands operands) {
  Problem& problem = operands.problem;
  if (!problem.is_paged()) return operands;
  const int page_size = problem.pages.size.value();
  const int64_t width = ceil_div(problem.key_length, page_size);
  problem.ragged.total_keys =
      checked_size("the length of the gathered key", problem.batch * width * page_size, kMaxLength);
  const Tensor pages = operands.block_table.narrow(1, 0, width).clamp(0, problem.pages.count - 1);
  for (Tensor* cache : {&operands.key, &operands.value}) {
    *cache = cache->transpose(0, 1).index_select(1, pages.flatten()).flatten(1, 2).unsqueeze(0);
  }
  operands.key_offsets = at::arange(problem.batch + 1, pages.options()) * (width * page_size);
  operands.block_table.reset();
  problem.pages = {};
  return operands;
}

Tangents normalize(const Tangents& tangents, const Operands& operands, const Shape& shape) {
  const at::ScalarType wide = accumulator_of(operands.query.scalar_type());
  const auto rows = [&](const Tensor& tangent, const Tensor& primal) {
    if (!tangent.defined()) return primal.new_zeros({}).expand_as(primal);
    const Tensor cast = tangent.dtype() == primal.dtype() ? tangent : tangent.to(wide);
    return normalize_rows("tangent", cast, shape, primal.size(1), nullptr);
  };
  return {rows(tangents.query, operands.query), rows(tangents.key, operands.key),
          rows(tangents.value, operands.value), normalize_mask(tangents.mask),
          dense_as(tangents.sinks, wide)};
}

Destination::Destination(const Tensor& result, const Shape& shape, c10::IntArrayRef sizes)
    : result_(result), shape_(shape) {
  tensor_ = shape.ragged ? flatten_rows(result, shape) : result;
  if (tensor_.sizes() == sizes) return;
  temporary_ = tensor_.numel() != c10::multiply_integers(sizes) || !can_view(tensor_, sizes);
  tensor_ = temporary_ ? poisoned(at::empty(sizes, result.options())) : tensor_.view(sizes);
}

void Destination::finish() const {
  if (!temporary_) return;
  const Tensor result = shape_.ragged ? result_.transpose(0, 1) : result_;
  // (batch dims, the result's heads, their repeats, rows, dim)
  at::DimVector whole = with_batch(batch_dims(shape_), result);
  at::DimVector reduced =
      with_batch(result.sizes().slice(0, greater<int64_t>(result.dim() - 3, 0)), result);
  whole.insert(whole.end() - 2, tensor_.size(1) / size_from_end(result, -3));
  reduced.insert(reduced.end() - 2, 1);
  const Tensor wide = tensor_.numel() == result.numel()
                          ? tensor_
                          : tensor_.to(accumulator_of(result.scalar_type()));
  result.copy_(wide.view(whole).sum_to_size(reduced).reshape(result.sizes()));
}

}  // namespace sdpa_ext
