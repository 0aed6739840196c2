// Tensors that are expanded: they repeat their values along dims of stride 0.
#pragma once

#include "torch/call.h"

namespace sdpa_ext {

// A view with size 1 in each dim that the tensor only expands.
inline Tensor unexpanded(Tensor tensor) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (TORCH_GUARD_OR_FALSE(tensor.sym_stride(dim).sym_eq(0)) &&
        TORCH_GUARD_OR_FALSE(tensor.sym_size(dim).sym_gt(1))) {
      tensor = tensor.narrow(dim, 0, 1);
    }
  }
  return tensor;
}

// Applies an elementwise function to each stored value once, and expands its result likewise.
Tensor map_unexpanded(const Tensor& tensor, auto function) {
  const Tensor values = unexpanded(tensor);
  return values.is_same(tensor) ? function(tensor)
                                : function(values).expand_symint(tensor.sym_sizes());
}

}  // namespace sdpa_ext
