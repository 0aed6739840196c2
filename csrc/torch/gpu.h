// From operands to the CUDA kernels: alignment, pointers, stream and workspace.
#pragma once

#include "jit/compiler.h"
#include "torch/normalize.h"

namespace sdpa_ext::gpu {

// The architecture is 0 for any device but a CUDA GPU.
Hardware hardware_of(at::Device device);

// Whether a CUDA graph is capturing the current device's stream. A build without CUDA cannot tell,
// and says so of any GPU.
bool is_capturing(at::Device device);

// The CUDA kernels in this binary, as a list like "80 90a" and as what they can serve.
const char* built_architectures();
const Build& this_build();

// Whether a function is PyTorch's own CUDA backend chooser. A build without CUDA cannot tell, and
// says that it is.
bool is_stock_chooser(const void* function);

// Each attention kernel's source, as the run-time compiler would be given it on an H100.
std::vector<jit::Source> kernel_sources();

// Says, once, how to get the kernels that this build lacks for a GPU.
void warn_if_not_built_for(const Hardware& hardware);

// The problem as the CUDA kernels see it: head dims padded to their alignment, and every pointer
// set but those of the query, key and value.
Problem describe(const Operands&);

// The copies that the kernels' alignment costs a forward.
void note_copies(const Operands&, const Problem&, CopyLog* log);

// Both return the kernel that ran, which is another if the driver refuses the one selected. If a
// forward returns the portable one, the caller must run it. One that `draws` first fills the
// operands' random state.
Kernel forward(const Selection&, const Operands&, Problem, const Hardware&, const OutputTensors&,
               bool draws = false);
Kernel backward(const Selection&, const Operands&, Problem, const Hardware&, const OutputTensors&,
                const GradientTensors&, Family);

// The flash kernels with tangents, which they treat as the portable kernel does. Both throw
// cuda::TensorMapRefused if the driver refuses.
void jvp(const Operands&, const OutputTensors&, const Tangents&);
void hvp(const Operands&, Family, const OutputTensors&, const GradientTensors&, const Tangents&);

}  // namespace sdpa_ext::gpu
