// The table of options as the dispatcher sees it: in schemas, and as the arguments of kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>

#include "device/problem/options.h"

namespace sdpa_ext {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

#define SDPA_EXT_KIND(name, kind, effect) OptionKind::kind,
constexpr OptionKind kOptionKinds[] = {SDPA_EXT_OPTIONS(SDPA_EXT_KIND)};
#undef SDPA_EXT_KIND
constexpr size_t kOptionCount = std::size(kOptionKinds);
constexpr size_t kTensorOptionCount =
    kOptionCount - std::ranges::count(kOptionKinds, OptionKind::Positive);

// The first options have places of their own in the private ops' schemas. Any after them end those
// schemas, with defaults, so that saved programs still load.
constexpr size_t kPlacedOptions = 4;

template <size_t kIndex>
using OptionArgument = std::conditional_t<kOptionKinds[kIndex] == OptionKind::Positive,
                                          std::optional<double>, const OptionalTensor&>;

// Between an argument and a field, in which an absent tensor is undefined and an absent number 0.
inline Tensor from_argument(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }
inline double from_argument(std::optional<double> number) { return number.value_or(0.0); }
inline OptionalTensor to_argument(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}
inline std::optional<double> to_argument(double number) {
  return number != 0 ? std::optional(number) : std::nullopt;
}

// A tuple of references to the options' fields.
template <class Holder>
auto options_in(Holder& holder) {
#define SDPA_EXT_TIE(name, kind, effect) , std::tie(holder.name)
  return std::tuple_cat(std::tuple() SDPA_EXT_OPTIONS(SDPA_EXT_TIE));
#undef SDPA_EXT_TIE
}

// Such as ", float? softcap=None, Tensor? alibi_slopes=None".
inline std::string option_schemas_from(size_t first) {
  std::string text;
  size_t index = 0;
  for_each_option([&](auto option) {
    if (index++ < first) return;
    text += std::string(option.kIsTensor ? ", Tensor? " : ", float? ") + option.name + "=None";
  });
  return text;
}

}  // namespace sdpa_ext
