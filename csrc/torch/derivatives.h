// The reverse-mode derivative of each private op, as a function of what its node saved.
//
// With J the Jacobian of (out, lse), g their gradients, u the inputs' tangents, and H the Hessian
// of g . (out, lse):
//
//   _backward gives J'g      _jvp gives J u      _hvp gives H u and J u
//
// The first two are the derivatives of g . J u by u and by g, and H u is its derivative by the
// inputs. So each one's derivatives are the others.
#pragma once

#include <bitset>
#include <vector>

#include "torch/call.h"

namespace sdpa_ext {

using TensorVector = std::vector<Tensor>;

// The inputs of a node, in the order of its edges. A node has only the first so many.
enum Edge {
  kQueryEdge,
  kKeyEdge,
  kValueEdge,
  kMaskEdge,
  kSinksEdge,
  kGradOutEdge,
  kGradLseEdge,
  kTangentEdges,  // One for each primal.
};
constexpr size_t kPrimals = kGradOutEdge;  // The call's own edges.

// What a node keeps: the call's tensors, then those of these that it needs.
enum Slot {
  kOut = std::tuple_size_v<decltype(Call().tensors())>,
  kLse,
  kStatistics,
  kRandomState,
  kGradOut,
  kGradLse,
  kTangentSlots,  // One for each primal.
  kAllSlots = kTangentSlots + kPrimals,
};

// What a derivative knows beside tensors.
struct Derivative {
  static constexpr bool kSavesItsResults = false;

  Call options;                                  // A call without its tensors.
  std::bitset<kTangentEdges + kPrimals> wanted;  // By edge.

  Call call_of(c10::ArrayRef<Tensor> saved) const;
};

// Its saved output is undefined if the program has changed that in place.
struct OfForward : Derivative {
  static constexpr const char* kName = "SdpaExtAttentionBackward";
  static constexpr bool kSavesItsResults = true;
  static constexpr size_t kSlots = kGradOut;

  TensorVector operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const;
};

struct OfBackward : Derivative {
  static constexpr const char* kName = "SdpaExtAttentionBackwardBackward";
  static constexpr size_t kSlots = kTangentSlots;

  TensorVector operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const;
};

// Of the two tangents alone. The primal results have an OfForward, so a loss on them costs no more
// than without tangents.
struct OfJvp : Derivative {
  static constexpr const char* kName = "SdpaExtAttentionJvpBackward";
  static constexpr size_t kSlots = kAllSlots;

  TensorVector operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const;
};

// The only one that holds the scores in memory.
struct OfHvp : Derivative {
  static constexpr const char* kName = "SdpaExtAttentionHvpBackward";
  static constexpr size_t kSlots = kAllSlots;

  TensorVector operator()(const TensorVector& grads, c10::ArrayRef<Tensor> saved) const;
};

}  // namespace sdpa_ext
