// Ordering between blocks, and between kernels.
#pragma once

#include "device/prelude.h"

namespace sdpa_ext::ptx {

// Whoever reads the new value of either with load_acquiring also sees the writes that this thread
// has made or synchronised with.
SDPA_DEVICE void increment_releasing(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

SDPA_DEVICE void store_releasing(uint32_t* word, uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

SDPA_DEVICE uint32_t load_acquiring(const uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Orders the writes to global memory that this thread has seen before its later TMA operations.
SDPA_DEVICE void fence_for_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Lets the next kernel start before this one ends, if it was launched early. Before sm_90 none is.
SDPA_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns once the kernel before has ended and its writes are visible.
SDPA_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Spans a kernel that needs nothing from the one before it. It still ends after that one, so the
// next can wait for both at once.
struct BesidePreviousKernel {
  SDPA_DEVICE BesidePreviousKernel() { allow_next_kernel(); }
  SDPA_DEVICE ~BesidePreviousKernel() {
    if ((threadIdx.x | blockIdx.x | blockIdx.y) == 0) wait_for_previous_kernel();
  }
};

// Returns once a counter that other blocks raise holds `count`. What they wrote before can then be
// loaded by TMA. The whole warp calls it.
SDPA_DEVICE void wait_for_count(const uint32_t* counter, uint32_t count) {
  while (!__all_sync(~0u, load_acquiring(counter) == count)) {
  }
  fence_for_async_global();
}

}  // namespace sdpa_ext::ptx
