// Host-side use of the CUDA runtime: error checks and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "launch/handle.h"
#include "launch/kernels.h"

namespace sdpa_ext::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Leaves the thread able to run the next call.
  throw std::runtime_error(std::string("sdpa_ext: ") + action + ": " + cudaGetErrorString(status));
}

inline void fill_bytes(void* data, uint8_t value, size_t bytes, const Context& context) {
  check(cudaMemsetAsync(data, value, bytes, context.stream), "filling a buffer");
  context.ends_with_own_kernel = false;
}

struct LaunchShape {
  dim3 blocks;
  int threads;
  LaunchOrder order = LaunchOrder::InOrder;
  int shared_memory = 0;
};

inline void enqueue(const void* function, const LaunchShape& shape, const Context& context,
                    const void** arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_memory;
  config.stream = context.stream;
  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &dependent;
  // Code for an older chip, which the driver may have compiled for this one, has no wait in it.
  config.numAttrs = shape.order == LaunchOrder::Early && context.ends_with_own_kernel &&
                    context.hardware.image >= 90;
  check(cudaLaunchKernelExC(&config, function, const_cast<void**>(arguments)),
        "launching a kernel");
  context.ends_with_own_kernel = true;
}

// For the short kernels round an attention kernel, which are always precompiled.
template <auto kKernel, class... Arguments>
void launch(const LaunchShape& shape, const Context& context, const Arguments&... arguments) {
  const auto convert = [&]<class... Parameters>(void (*)(Parameters...)) {
    [&](const Parameters&... parameters) {
      const void* addresses[] = {&parameters...};
      enqueue(reinterpret_cast<const void*>(kKernel), shape, context, addresses);
    }(arguments...);
  };
  convert(kKernel);
}

}  // namespace sdpa_ext::cuda
