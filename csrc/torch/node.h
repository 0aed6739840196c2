// The autograd node around each of the derivatives in derivatives.h.
#pragma once

#include <ATen/Context.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "torch/derivatives.h"
#include "torch/expansion.h"

namespace sdpa_ext {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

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
    const auto traced = [derivative = derivative()](const variable_list& grads,
                                                    const std::vector<c10::IValue>& values) {
      variable_list saved;
      for (const c10::IValue& value : values) saved.push_back(value.toTensor());
      return derivative(grads, saved);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(proxies.get_py_compiler(), name(), traced,
                                std::vector<at::TypePtr>(kSlots, at::TensorType::get()),
                                /*is_custom_function=*/true);

    for (autograd::SavedVariable& saved : saved_) proxies.before(saved);
    const std::array<Tensor, kSlots> tensors = unpack();
    const auto metadata = compiled::get_input_metadata(next_edges());
    variable_list results = compiler->call_function(
        proxies.get_py_compiler(), "apply_functional", function, grads,
        std::vector<c10::IValue>(tensors.begin(), tensors.end()),
        compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
    for (autograd::SavedVariable& saved : saved_) proxies.after(saved);
    return results;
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

// Nodes are held by shared_ptr in older releases of PyTorch, and by intrusive_ptr in newer ones.
template <class Of, class... Inputs>
auto make_node(const Inputs&... inputs) {
  using Node = AttentionNode<Of>;
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(inputs...);
  } else {
    // deleteNode frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(inputs...), [](auto* node) { deleteNode(node); });
  }
}

}  // namespace sdpa_ext
