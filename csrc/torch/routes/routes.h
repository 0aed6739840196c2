// Kernels that stand before those of PyTorch's own ops, for as long as their Route lives.
//
// They are registered at keys where PyTorch has none, so they replace nothing. BackendSelect is the
// last key before the device's, in inference mode and for nested tensors too.
#pragma once

#include <torch/library.h>

#include <memory>

#include "torch/call.h"

namespace sdpa_ext {

using Route = torch::Library;

// F.scaled_dot_product_attention with a bool mask, which PyTorch converts before any backend runs,
// and the eager calls that the chooser would take at once, which are spared the way through it.
std::unique_ptr<Route> route_sdpa();

// The inference fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer.
std::unique_ptr<Route> route_multi_head_attention();

// Records the calls that PyTorch's fused kernels run. A compiled graph calls them with no chooser.
std::unique_ptr<Route> watch_stock_kernels();

inline std::unique_ptr<Route> new_route() {
  return std::make_unique<Route>(Route::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
}

// The keys that follow BackendSelect.
inline c10::DispatchKeySet device_keys(c10::DispatchKeySet keys) {
  return keys &
         c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

}  // namespace sdpa_ext
