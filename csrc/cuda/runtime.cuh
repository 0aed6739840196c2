// Host-side use of the CUDA runtime: error checks and kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace sdpa_ext::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Leaves the thread able to run the next call.
  throw std::runtime_error(std::string("sdpa_ext: ") + action + ": " + cudaGetErrorString(status));
}

inline void fill_with_zeros(void* data, size_t bytes, const Context& context) {
  check(cudaMemsetAsync(data, 0, bytes, context.stream), "clearing a buffer");
}

// An early kernel may start before the one ahead of it ends, and must call
// ptx::wait_for_previous_kernel before it touches global memory. That needs sm_90.
enum class Start { InOrder, Early };

struct LaunchShape {
  dim3 blocks;
  int threads;
  int shared_memory = 0;
  Start start = Start::InOrder;
};

// Lets a kernel use all of the device's shared memory, once for each device.
template <auto kKernel>
void allow_large_shared_memory() {
  static std::atomic<uint64_t> allowed_devices{0};
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (allowed_devices.load() & bit) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kKernel), "loading a kernel");
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "reading the size of shared memory");
  const int dynamic_bytes = bytes - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
        "reserving shared memory");
  allowed_devices |= bit;
}

template <auto kKernel, class... Arguments>
void launch(const LaunchShape& shape, const Context& context, const Arguments&... arguments) {
  if (shape.shared_memory > 0) allow_large_shared_memory<kKernel>();
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_memory;
  config.stream = context.stream;
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = shape.start == Start::Early;
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace sdpa_ext::cuda
