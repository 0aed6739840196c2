// What our autograd nodes share.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <span>

namespace sdpa_ext {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using autograd::variable_list;

// Nodes are held by shared_ptr in older releases of PyTorch, and by intrusive_ptr in newer ones.
template <class Node, class... Inputs>
auto new_node(const Inputs&... inputs) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(inputs...);
  } else {
    // deleteNode frees a long chain of nodes without recursion.
    return std::shared_ptr<Node>(new Node(inputs...), [](auto* node) { deleteNode(node); });
  }
}

// Puts `derivative(grads, unpack())` in compiled autograd's graph. `unpack` reads `saved`.
template <class Derivative, class Unpack>
variable_list trace_derivative(const autograd::Node& node, const Derivative& derivative,
                               std::span<autograd::SavedVariable> saved, Unpack unpack,
                               const variable_list& grads, compiled::SwapSavedVariables& proxies) {
  const auto traced = [derivative](const variable_list& grads,
                                   const std::vector<c10::IValue>& values) {
    variable_list tensors;
    for (const c10::IValue& value : values) tensors.push_back(value.toTensor());
    return derivative(grads, tensors);
  };
  const auto& compiler = compiled::getPyCompilerInterface();
  const std::string function =
      compiler->bind_function(proxies.get_py_compiler(), node.name(), traced,
                              std::vector<at::TypePtr>(saved.size(), at::TensorType::get()),
                              /*is_custom_function=*/true);

  for (autograd::SavedVariable& each : saved) proxies.before(each);
  const auto tensors = unpack();
  const auto metadata = compiled::get_input_metadata(node.next_edges());
  variable_list results = compiler->call_function(
      proxies.get_py_compiler(), "apply_functional", function, grads,
      std::vector<c10::IValue>(tensors.begin(), tensors.end()),
      compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
  for (autograd::SavedVariable& each : saved) proxies.after(each);
  return results;
}

}  // namespace sdpa_ext
