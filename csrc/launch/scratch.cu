#include "launch/scratch.h"

#include "device/ptx/ordering.cuh"
#include "launch/runtime.h"

namespace sdpa_ext::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) clear_kernel(uint32_t* words, int64_t count) {
  const ptx::BesidePreviousKernel beside;
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int64_t i = first; i < count / 4; i += gridDim.x * kThreads) {
    reinterpret_cast<uint4*>(words)[i] = {};
  }
  if (first < count % 4) words[count - 1 - first] = 0;
}

}  // namespace

void clear_scratch(void* data, size_t bytes, const Context& context) {
  const int64_t blocks = lesser<int64_t>(bytes / (4 * kThreads * sizeof(uint4)) + 1,
                                         4 * context.hardware.multiprocessors);
  launch<clear_kernel>({dim3(blocks), kThreads, LaunchOrder::Early}, context,
                       static_cast<uint32_t*>(data), bytes / sizeof(uint32_t));
}

}  // namespace sdpa_ext::cuda
