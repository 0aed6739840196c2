#include "torch/public_ops.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "torch/chooser.h"
#include "torch/execute.h"
#include "torch/results.h"

namespace sdpa_ext {
namespace {

using OutAndLse = std::tuple<Tensor, Tensor>;

// The options that the public schemas share, in their order.
struct Options {
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;
  std::string_view alignment;
  c10::IntArrayRef window_size;

  template <OptionKind kKind>
  using Field = Call::Field<kKind>;
  SDPA_EXT_OPTION_FIELDS
};

Call with_options(Call call, Options options, Family family, bool deterministic) {
  const bool lower_right = options.alignment == "lower_right";
  TORCH_CHECK(lower_right || options.alignment == "upper_left",
              "sdpa_ext: alignment must be 'upper_left' or 'lower_right', but got '",
              options.alignment, "'");
  TORCH_CHECK(options.window_size.size() == 2,
              "sdpa_ext: window_size must be (left, right), but got ", options.window_size);
  call.window = window_of(options.window_size[0], options.window_size[1], lower_right);
  if (options.is_causal) call.window.right = 0;
  call.dropout_p = options.dropout_p;
  call.scale = options.scale;
  for_each_option([](auto, auto& field, auto& given) { field = std::move(given); }, call, options);
  call.family = deterministic ? repeatable(family) : family;
  check_head_counts(call, options.enable_gqa);
  return call;
}

// Casts the query, key and value where autocast is on. The mask keeps its precision, unless it has
// the other 16-bit dtype, which no kernel pairs with the new one.
Call autocast(Call call) {
  const c10::DeviceType device = call.query.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) {
    return call;
  }
  const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
  const bool mask_follows = call.mask.defined() && call.mask.dtype() == call.query.dtype();
  for (Tensor* rows : {&call.query, &call.key, &call.value}) {
    *rows = at::autocast::cached_cast(dtype, *rows, device);
  }
  if (mask_follows && call.mask.dtype() != call.query.dtype()) call.mask = call.mask.to(at::kFloat);
  return call;
}

OutAndLse attend(Call call) {
  ForwardResults results = dispatch_forward(autocast(std::move(call)));
  return {std::move(results.out), std::move(results.lse)};
}

// Under the present setting, or if the switch is off, under `enable(backend)`.
const char* why_the_switch_leaves(const Call& call, bool enable_gqa, std::string_view backend) {
  Switch state = current_switch();
  state.automatic = backend == "auto" && (state.automatic || !state.on);
  state.on = true;
  return why_sdpa_is_kept(call, enable_gqa, state);
}

template <class... Table>
Options options_of(double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa,
                   std::string_view alignment, c10::IntArrayRef window_size,
                   const Table&... table) {
  return {dropout_p, is_causal, scale, enable_gqa, alignment, window_size, from_argument(table)...};
}

// Kernels of the public schemas, for the types of their options.
template <class... Option>
struct Entries {
  template <Family kFamily>
  static OutAndLse attention(const Tensor& query, const Tensor& key, const Tensor& value,
                             const OptionalTensor& mask, Option... options, bool deterministic) {
    return attend(with_options({query, key, value, from_argument(mask)}, options_of(options...),
                               kFamily, deterministic));
  }

  static OutAndLse varlen(const Tensor& query, const Tensor& key, const Tensor& value,
                          const Tensor& query_offsets, const Tensor& key_offsets,
                          c10::SymInt max_queries, c10::SymInt max_keys, Option... options,
                          std::string_view backend, bool deterministic) {
    Call call{query, key, value};
    call.query_offsets = query_offsets;
    call.key_offsets = key_offsets;
    call.max_queries = std::move(max_queries);
    call.max_keys = std::move(max_keys);
    return attend(with_options(std::move(call), options_of(options...), family_named(backend),
                               deterministic));
  }

  template <auto kRun>
  static OutAndLse paged(const Tensor& query, const Tensor& key, const Tensor& value,
                         const Tensor& query_offsets, const Tensor& block_table,
                         c10::SymInt max_queries, c10::SymInt max_keys, Option... options,
                         std::string_view backend, bool deterministic) {
    Call call{query, key, value};
    call.query_offsets = query_offsets;
    call.block_table = block_table;
    call.max_queries = std::move(max_queries);
    call.max_keys = std::move(max_keys);
    ForwardResults results = kRun(with_options(std::move(call), options_of(options...),
                                               family_named(backend), deterministic));
    return {std::move(results.out), std::move(results.lse)};
  }

  static std::tuple<std::string, std::string, CopyLog, std::string> explain(
      const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
      Option... option_values, std::string_view backend, bool deterministic) {
    const Options options = options_of(option_values...);
    const Call call = autocast(with_options({query, key, value, from_argument(mask)}, options,
                                            family_named(backend), deterministic));
    // PyTorch's choice depends on whether gradients are wanted.
    const char* kept = why_the_switch_leaves(call, options.enable_gqa, backend);
    const at::NoGradGuard no_grad;
    CopyLog copies;
    const Selection selection = explain_forward(call, copies);
    return {name_of(selection.kernel), selection.reason, copies, kept != nullptr ? kept : ""};
  }
};

template <size_t... kIndex>
auto entries_with(std::index_sequence<kIndex...>)
    -> Entries<double, bool, std::optional<double>, bool, std::string_view, c10::IntArrayRef,
               OptionArgument<kIndex>...>;

using Public = decltype(entries_with(std::make_index_sequence<kOptionCount>()));

void implement_public_ops(torch::Library& library) {
  library.impl("flash_attention", &Public::attention<Family::Flash>);
  library.impl("efficient_attention", &Public::attention<Family::Efficient>);
  library.impl("varlen_attention", &Public::varlen);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>
overrideable_forward(const Tensor& query, const Tensor& key, const Tensor& value,
                     const OptionalTensor& bias, double dropout_p, bool is_causal,
                     bool return_debug_mask, std::optional<double> scale) {
  TORCH_CHECK(!return_debug_mask, "sdpa_ext: return_debug_mask must be False");
  ForwardResults results = dispatch_forward(
      sdpa_call(query, key, value, from_argument(bias), dropout_p, is_causal, scale));
  const auto random_word = [&](int index) {
    return dropout_p > 0 ? results.random_state.select(0, index) : at::scalar_tensor(0, at::kLong);
  };
  return {
      std::move(results.out), std::move(results.lse), Tensor(),       Tensor(), query.sym_size(-2),
      key.sym_size(-2),       random_word(0),         random_word(1), Tensor()};
}

// It is given only the LSE, and so cannot tell a row of finfo.min from one with a single key.
FourTensors overrideable_backward(const Tensor& grad_out, const Tensor& query, const Tensor& key,
                                  const Tensor& value, const Tensor& bias,
                                  std::array<bool, 4> wanted, const Tensor& out, const Tensor& lse,
                                  const Tensor& /*cum_seq_q*/, const Tensor& /*cum_seq_k*/,
                                  c10::SymInt /*max_q*/, c10::SymInt /*max_k*/, double dropout_p,
                                  bool is_causal, const Tensor& seed, const Tensor& offset,
                                  std::optional<double> scale) {
  const BackwardInputs inputs{
      out,
      at::stack({lse, at::zeros_like(lse)}, -1),
      dropout_p > 0 ? at::stack({seed, offset}) : lse.new_empty({0}, at::kLong),
      grad_out,
      Tensor(),
      wanted[3] && bias.defined()};
  const BackwardResults results =
      dispatch_backward(sdpa_call(query, key, value, bias, dropout_p, is_causal, scale), inputs);
  return {results.query, results.key, results.value,
          inputs.mask_needs_grad ? results.mask : Tensor()};
}

// At the autograd keys too: ATen's own formula and meta function know only 4-D calls, and keep too
// little for the backward.
void implement_overrideable_ops(torch::Library& library,
                                std::initializer_list<c10::DispatchKey> keys) {
  for (const c10::DispatchKey key : keys) {
    library.impl("_scaled_dot_product_fused_attention_overrideable",
                 torch::dispatch(key, &overrideable_forward));
    library.impl("_scaled_dot_product_fused_attention_overrideable_backward",
                 torch::dispatch(key, &overrideable_backward));
  }
}

}  // namespace

void register_privateuse1_kernels() {
  // Never freed: the dispatcher may be gone when static objects are destroyed.
  [[maybe_unused]] static const torch::Library* const registered = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
    implement_overrideable_ops(
        *library, {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1});
    return library;
  }();
}

TORCH_LIBRARY_IMPL(sdpa_ext, CompositeImplicitAutograd, library) {
  implement_public_ops(library);
  library.impl("_explain", &Public::explain);
}

TORCH_LIBRARY_IMPL(sdpa_ext, CompositeExplicitAutograd, library) {
  library.impl("_paged_attention", &Public::paged<execute_forward>);
}

TORCH_LIBRARY_IMPL(sdpa_ext, Meta, library) {
  library.impl("_paged_attention", &Public::paged<fake_results>);
}

TORCH_LIBRARY_IMPL(sdpa_ext, FuncTorchBatchedDecomposition, library) {
  implement_public_ops(library);
}

TORCH_LIBRARY_IMPL(aten, CatchAll, library) {
  using c10::DispatchKey;
  implement_overrideable_ops(
      library, {DispatchKey::CPU, DispatchKey::AutogradCPU, DispatchKey::CUDA,
                DispatchKey::AutogradCUDA, DispatchKey::FuncTorchBatchedDecomposition});
}

}  // namespace sdpa_ext
