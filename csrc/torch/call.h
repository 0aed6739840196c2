// The arguments and results of the private ops _forward, _backward, _jvp and _hvp as structs, and
// the way between them and the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string_view>
#include <tuple>

#include "plan/select.h"
#include "portable/attention.h"
#include "torch/options.h"

namespace sdpa_ext {

using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Tensors are as the caller gave them, and absent ones are undefined.
struct Call {
  Tensor query, key, value, mask;
  Tensor query_offsets, key_offsets;
  c10::SymInt max_queries = 0;
  c10::SymInt max_keys = 0;
  double dropout_p = 0.0;
  std::optional<double> scale;
  Window window;
  Family family = Family::Flash;
  const ModOperands* mod = nullptr;  // Only the flex ops' kernels set it; it is in no schema.
  Tensor block_table;                // Only _paged_attention sets it, in place of `key_offsets`.

  template <OptionKind kKind>
  using Field = Operands::Field<kKind>;
  SDPA_EXT_OPTION_FIELDS

  bool is_ragged() const { return query_offsets.defined(); }
  bool is_paged() const { return block_table.defined(); }

  auto tensors() {
    std::array<Tensor*, 6 + kTensorOptionCount> all{&query, &key,           &value,
                                                    &mask,  &query_offsets, &key_offsets};
    auto next = all.end() - kTensorOptionCount;
    for_each_option(
        [&](auto option, auto& field) {
          if constexpr (option.kIsTensor) *next++ = &field;
        },
        *this);
    return all;
  }
};

template <class... Tensors>
std::tuple<Tensors...> moved(Tensors&... tensors) {
  return {std::move(tensors)...};
}

struct ForwardResults {
  Tensor out, lse, statistics, random_state;

  auto tuple() && { return moved(out, lse, statistics, random_state); }
};

// What a backward is given beside the call. `grad_lse` may be absent.
struct BackwardInputs {
  Tensor out, statistics, random_state, grad_out, grad_lse;
  bool mask_needs_grad = false;
};

struct BackwardResults {
  Tensor query, key, value, mask;

  auto tuple() && { return moved(query, key, value, mask); }
};

// A Jacobian-vector product: a forward that carries the inputs' tangents to its results.
struct JvpInputs {
  Tensor random_state;
  Tangents tangents;
};

struct JvpResults {
  Tensor out, lse, statistics, tangent_out, tangent_lse;

  auto tuple() && { return moved(out, lse, statistics, tangent_out, tangent_lse); }
};

// A Hessian-vector product: the tangents of a backward's gradients, while grad_out and grad_lse
// stand still. The Hessian is symmetric, so these are also the gradients of a JVP or of a backward.
struct HvpInputs : JvpInputs {
  Tensor grad_out, grad_lse;  // The second may be absent.
  bool mask_needs_grad = false;
};

struct HvpResults {
  Tensor query, key, value, mask, sinks, tangent_out, tangent_lse;

  auto tuple() && { return moved(query, key, value, mask, sinks, tangent_out, tangent_lse); }
};

// "auto" means the flash family, which falls back on the others by itself.
Family family_named(std::string_view backend);
Window window_of(int64_t left, int64_t right, bool lower_right);

ForwardResults dispatch_forward(const Call&);
BackwardResults dispatch_backward(const Call&, const BackwardInputs&);
JvpResults dispatch_jvp(const Call&, const JvpInputs&);
HvpResults dispatch_hvp(const Call&, const HvpInputs&);

namespace detail {

using LaterOptions = std::make_index_sequence<kOptionCount - kPlacedOptions>;

// The schemas' common arguments, followed by `Rest` and the later options.
template <auto kKernel, class Later, class... Rest>
struct Gather;

template <auto kKernel, size_t... kLater, class... Rest>
struct Gather<kKernel, std::index_sequence<kLater...>, Rest...> {
  static auto call(const Tensor& query, const Tensor& key, const Tensor& value,
                   const OptionalTensor& mask, const OptionalTensor& alibi_slopes,
                   const OptionalTensor& sinks, const OptionalTensor& key_lengths,
                   const OptionalTensor& query_offsets, const OptionalTensor& key_offsets,
                   c10::SymInt max_queries, c10::SymInt max_keys, double dropout_p,
                   std::optional<double> scale, double softcap, int64_t window_left,
                   int64_t window_right, bool lower_right, std::string_view family, Rest... rest,
                   OptionArgument<kPlacedOptions + kLater>... later) {
    Call call{
        query,
        key,
        value,
        from_argument(mask),
        from_argument(query_offsets),
        from_argument(key_offsets),
        std::move(max_queries),
        std::move(max_keys),
        dropout_p,
        scale,
        window_of(window_left, window_right, lower_right),
        family == name_of(Family::OrderedFlash) ? Family::OrderedFlash : family_named(family)};
    options_in(call) = std::tuple(softcap, from_argument(alibi_slopes), from_argument(sinks),
                                  from_argument(key_lengths), from_argument(later)...);
    return kKernel(call, rest...).tuple();
  }
};

template <auto kKernel>
BackwardResults gather_backward_inputs(const Call& call, const Tensor& out,
                                       const Tensor& statistics, const Tensor& random_state,
                                       const Tensor& grad_out, const OptionalTensor& grad_lse,
                                       bool mask_needs_grad) {
  return kKernel(
      call, {out, statistics, random_state, grad_out, from_argument(grad_lse), mask_needs_grad});
}

inline JvpInputs jvp_inputs(const Tensor& random_state, const auto&... tangents) {
  return {random_state, {from_argument(tangents)...}};
}

template <auto kKernel>
JvpResults gather_jvp_inputs(const Call& call, const Tensor& random_state,
                             const OptionalTensor& query, const OptionalTensor& key,
                             const OptionalTensor& value, const OptionalTensor& mask,
                             const OptionalTensor& sinks) {
  return kKernel(call, jvp_inputs(random_state, query, key, value, mask, sinks));
}

template <auto kKernel>
HvpResults gather_hvp_inputs(const Call& call, const Tensor& random_state,
                             const OptionalTensor& query, const OptionalTensor& key,
                             const OptionalTensor& value, const OptionalTensor& mask,
                             const OptionalTensor& sinks, const Tensor& grad_out,
                             const OptionalTensor& grad_lse, bool mask_needs_grad) {
  return kKernel(call, {jvp_inputs(random_state, query, key, value, mask, sinks), grad_out,
                        from_argument(grad_lse), mask_needs_grad});
}

template <auto kKernel, class Results, class... Rest>
constexpr auto gathered(Results (*)(const Call&, Rest...)) {
  return &Gather<kKernel, LaterOptions, Rest...>::call;
}

template <auto kKernel>
constexpr auto kGathered = gathered<kKernel>(kKernel);

}  // namespace detail

// A function of the structs above, with the signature that the op's schema asks for.
template <ForwardResults (*kKernel)(const Call&)>
constexpr auto kForwardKernel = detail::kGathered<kKernel>;

template <BackwardResults (*kKernel)(const Call&, const BackwardInputs&)>
constexpr auto kBackwardKernel = detail::kGathered<&detail::gather_backward_inputs<kKernel>>;

template <JvpResults (*kKernel)(const Call&, const JvpInputs&)>
constexpr auto kJvpKernel = detail::kGathered<&detail::gather_jvp_inputs<kKernel>>;

template <HvpResults (*kKernel)(const Call&, const HvpInputs&)>
constexpr auto kHvpKernel = detail::kGathered<&detail::gather_hvp_inputs<kKernel>>;

}  // namespace sdpa_ext
