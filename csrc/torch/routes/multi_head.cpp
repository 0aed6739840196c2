#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_native_multi_head_attention_ops.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>

#include "torch/chooser.h"
#include "torch/expansion.h"
#include "torch/record.h"
#include "torch/routes/routes.h"

namespace sdpa_ext {
namespace {

// The values of the op's `mask_type`, and the shapes that they stand for.
enum MaskType { kQueriesByKeys, kBatchByKeys, kScores };

// The op hides a key wherever its mask is not 0, whatever the dtype. Undefined if the mask does not
// have the shape that its type gives it.
Tensor visible_keys(const Tensor& mask, std::optional<int64_t> type, const Tensor& tokens,
                    int64_t heads) {
  const int64_t batch = tokens.size(0), length = tokens.size(1);
  const auto is = [&](MaskType expected, c10::IntArrayRef sizes) {
    return type == expected && mask.sizes() == sizes;
  };
  if (is(kBatchByKeys, {batch, length})) return mask.logical_not().view({batch, 1, 1, length});
  if (is(kQueriesByKeys, {length, length}) || is(kScores, {batch, heads, length, length})) {
    return unexpanded(mask).logical_not();
  }
  return {};
}

// Sets the offsets of a nested tensor's sequences, whose sizes are on the host.
void describe_sequences(const Tensor& nested_sizes, at::Device device, Call& call) {
  const auto sizes = nested_sizes.accessor<const int64_t, 2>();
  const Tensor offsets = at::zeros({sizes.size(0) + 1}, nested_sizes.options().dtype(at::kInt));
  int32_t* const starts = offsets.mutable_data_ptr<int32_t>();
  int64_t longest = 0;
  for (int64_t index = 0; index < sizes.size(0); ++index) {
    starts[index + 1] = starts[index] + sizes[index][0];
    longest = std::max(longest, sizes[index][0]);
  }
  call.query_offsets = call.key_offsets =
      offsets.to(offsets.options().device(device), /*non_blocking=*/true);
  call.max_queries = call.max_keys = longest;
}

// The index-th `width` columns of (batch, length, columns) as (batch, heads, length, dim), or of
// (tokens, columns) as (tokens, heads, dim). One view, since a small layer is bound by the host.
Tensor split_heads(const Tensor& rows, int64_t width, int64_t heads, int index = 0) {
  const int64_t dim = width / heads, step = rows.stride(-1);
  const int64_t offset = rows.storage_offset() + index * width * step;
  if (rows.dim() == 2) {
    return rows.as_strided({rows.size(0), heads, dim}, {rows.stride(0), dim * step, step}, offset);
  }
  return rows.as_strided({rows.size(0), heads, rows.size(1), dim},
                         {rows.stride(0), dim * step, rows.stride(1), step}, offset);
}

// The tokens as (batch, length, width), or those of a nested tensor as (tokens, width). Undefined
// for any input that the modules do not pass.
Tensor dense_tokens(const Tensor& query, int64_t width, int64_t heads) {
  if (query.dim() != 3 || query.numel() == 0 || heads <= 0 || width % heads != 0) return {};
  if (!query.is_nested()) return query.size(2) == width ? query : Tensor();
  if (at::native::get_nested_tensor_impl(query)->opt_size(2) != width) return {};
  const Tensor packed = query.contiguous();
  const Tensor buffer = at::native::get_nested_tensor_impl(packed)->get_buffer();
  return buffer.narrow(0, 0, packed.numel()).view({-1, width});
}

std::tuple<Tensor, Tensor> multi_head_attention(
    c10::DispatchKeySet keys, const Tensor& query, const Tensor& key, const Tensor& value,
    int64_t width, int64_t heads, const Tensor& in_weight, const Tensor& in_bias,
    const Tensor& out_weight, const Tensor& out_bias, const OptionalTensor& mask, bool need_weights,
    bool average_weights, std::optional<int64_t> mask_type) {
  const auto stock = [&] {
    return at::_ops::_native_multi_head_attention::redispatch(
        device_keys(keys), query, key, value, width, heads, in_weight, in_bias, out_weight,
        out_bias, mask, need_weights, average_weights, mask_type);
  };
  const bool has_mask = mask && mask->defined();
  if (!(query.is_cuda() || query.is_cpu()) || (has_mask && query.is_nested()) ||
      in_weight.sizes() != c10::IntArrayRef{3 * width, width}) {
    return stock();
  }
  const Tensor tokens = dense_tokens(query, width, heads);
  if (!tokens.defined()) return stock();

  // Until they are projected, the tokens stand for the query, key and value.
  const Tensor rows = split_heads(tokens, width, heads);
  Call call = sdpa_call(rows, rows, rows, from_argument(mask), 0.0, false, std::nullopt);
  const char* reason = need_weights ? "need_weights=True asks for the attention weights"
                       : !query.is_same(key) || !query.is_same(value)
                           ? "the call is not self-attention"
                           : why_kept(call, StockKernel::Flash);
  if (reason == nullptr && has_mask) {
    call.mask = visible_keys(*mask, mask_type, tokens, heads);
    if (!call.mask.defined()) reason = "the mask's shape does not match its mask_type";
  }
  if (query.is_nested() && (reason == nullptr || Recording::any_is_active())) {
    describe_sequences(at::native::get_nested_tensor_impl(query)->get_nested_sizes(),
                       query.device(), call);
  }
  if (reason != nullptr) {
    if (Recording::any_is_active()) record_kept(call, reason, "MultiheadAttention's fast path");
    const Unrecorded already_recorded;
    return stock();
  }

  const Tensor projected = at::linear(tokens, in_weight, in_bias);
  call.query = split_heads(projected, width, heads, 0);
  call.key = split_heads(projected, width, heads, 1);
  call.value = split_heads(projected, width, heads, 2);
  const Tensor attended = dispatch_forward(call).out;
  const Tensor joined = (query.is_nested() ? attended : attended.transpose(1, 2)).flatten(-2);
  const Tensor out = at::linear(joined, out_weight, out_bias);
  if (!query.is_nested()) return {out, Tensor()};
  const Tensor& sizes = at::native::get_nested_tensor_impl(query)->get_nested_sizes();
  return {at::detail::make_tensor<at::native::NestedTensorImpl>(out.view(-1), sizes), Tensor()};
}

}  // namespace

std::unique_ptr<Route> route_multi_head_attention() {
  auto route = new_route();
  route->impl("_native_multi_head_attention",
              torch::dispatch(c10::DispatchKey::BackendSelect, TORCH_FN(multi_head_attention)));
  return route;
}

}  // namespace sdpa_ext
