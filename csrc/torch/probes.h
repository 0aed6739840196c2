// Process-wide counters and settings through which tests observe and steer the kernels.
#pragma once

#include <atomic>
#include <cstdint>

#include "plan/select.h"

namespace at {
class Tensor;
}

namespace sdpa_ext {

struct Probes {
  std::atomic<bool> force_portable{false};
  std::atomic<bool> keep_family{false};  // See Request.
  std::atomic<bool> poison_allocations{false};
  std::atomic<int> multiprocessor_limit{0};  // 0 is none.
  std::atomic<int> shared_memory_limit{0};
  std::atomic<int64_t> launch_counts[kKernelCount][2]{};
  std::atomic<int64_t> jvp_launches[kKernelCount]{};
  std::atomic<int64_t> hvp_launches[kKernelCount]{};

  std::atomic<int64_t>& launches(Kernel kernel, Direction direction) {
    return launch_counts[static_cast<int>(kernel)][static_cast<int>(direction)];
  }
};

inline Probes probes;

// Fills a new, dense tensor with 0xFF bytes, a NaN in every dtype, if `poison_allocations` is set.
const at::Tensor& poisoned(const at::Tensor& tensor);

}  // namespace sdpa_ext
