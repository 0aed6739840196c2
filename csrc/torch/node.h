// The autograd node around each of the derivatives in derivatives.h.
#pragma once

#include <ATen/Context.h>

#include "torch/derivatives.h"
#include "torch/expansion.h"
#include "torch/node_support.h"

namespace sdpa_ext {

// A Node, as in ATen's generated code, because torch.func refuses a C++ autograd::Function.
template <class Of>
class AttentionNode final : public autograd::TraceableFunction {
 public:
  template <class... More>
  explicit AttentionNode(const Call& call, const More&... more_inputs) : options_(call) {
    set_next_edges(autograd::collect_next_edges(call.query, call.key, call.value, call.mask,
                                                call.sinks, more_inputs...));
    if (at::globalContext().deterministicAlgorithms()) {
      options_.family = repeatable(options_.family);
    }
    const auto tensors = options_.tensors();
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      save(slot, std::exchange(*tensors[slot], {}));
    }
  }

  // A result must have its history first.
  void save(size_t slot, const Tensor& tensor) {
    if (tensor.defined() && tensor.is_inference()) {  // Autograd refuses to save it as it is.
      const Tensor copy = map_unexpanded(tensor, [](const Tensor& x) { return x.clone(); });
      saved_[slot] = autograd::SavedVariable(copy, /*is_output=*/false);
      return;
    }
    saved_[slot] = autograd::SavedVariable(tensor, is_result(slot));
    if (slot == kOut && is_result(slot)) {
      out_version_ = tensor.unsafeGetTensorImpl()->version_counter();
      saved_out_version_ = out_version_.current_version();
    }
  }

  std::string name() const override { return Of::kName; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (autograd::SavedVariable& saved : saved_) saved.reset_data();
  }

  // Compiled autograd keys its graphs on the options, and traces the derivative.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    for (size_t slot = 0; slot < kSlots; ++slot) key.collect(saved_[slot], is_result(slot));
    key.collect(out_has_changed());
    const Window& window = options_.window;
    key.collect(std::vector<int64_t>{options_.max_queries.expect_int(),
                                     options_.max_keys.expect_int(), window.left, window.right,
                                     window.lower_right, static_cast<int64_t>(options_.family)});
    key.collect(options_.dropout_p);
    key.collect(options_.scale);
    for_each_option(
        [&](auto option, const auto& given) {
          if constexpr (!option.kIsTensor) key.collect(given);
        },
        options_);
  }

  variable_list apply_with_saved(const variable_list& grads,
                                 compiled::SwapSavedVariables& proxies) override {
    return trace_derivative(*this, derivative(), saved_, [&] { return unpack(); }, grads, proxies);
  }

 private:
  static constexpr size_t kSlots = Of::kSlots;

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return derivative()(grads, unpack());
  }

  Of derivative() const {
    Of derivative{{options_}};
    for (size_t edge = 0; edge < num_outputs(); ++edge) {
      derivative.wanted[edge] = task_should_compute_output(edge);
    }
    return derivative;
  }

  static bool is_result(size_t slot) {
    return Of::kSavesItsResults && (slot == kOut || slot == kLse);
  }

  // PyTorch's MATH saves no output, so a program may change it in place.
  bool out_has_changed() const {
    return out_version_.enabled() && out_version_.current_version() != saved_out_version_;
  }

  std::array<Tensor, kSlots> unpack() {
    const auto self = getptr();
    std::array<Tensor, kSlots> tensors;
    for (size_t slot = 0; slot < kSlots; ++slot) {
      if (slot != kOut || !out_has_changed()) tensors[slot] = saved_[slot].unpack(self);
    }
    return tensors;
  }

  Call options_;  // Its tensors are in `saved_`.
  std::array<autograd::SavedVariable, kSlots> saved_;
  c10::VariableVersion out_version_{c10::VariableVersion::DISABLED};
  uint32_t saved_out_version_ = 0;
};

template <class Of, class... Inputs>
auto make_node(const Inputs&... inputs) {
  return new_node<AttentionNode<Of>>(inputs...);
}

}  // namespace sdpa_ext
