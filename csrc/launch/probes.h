// Process-wide settings through which tests and tuning reach paths that calls would seldom take.
#pragma once

#include <atomic>

#include "plan/estimate.h"

namespace sdpa_ext::cuda {

struct Probes {
  std::atomic<bool> force_extra_passes{false};   // Split keys, dQ's pass and stored dS.
  std::atomic<bool> refuse_tensor_maps{false};   // As some driver might.
  std::atomic<bool> compile_at_run_time{false};  // Even the kernels that are precompiled.
  std::atomic<bool> force_usual_rows{false};
  std::atomic<int> forward_row{-1};  // In the table of the kernel that runs.
  std::atomic<int> backward_row{-1};

  AllowedRows forward_rows(int selected) const { return allow(forward_row, selected); }
  AllowedRows backward_rows(int selected) const { return allow(backward_row, selected); }

 private:
  AllowedRows allow(int forced, int selected) const {
    return {!force_usual_rows, forced >= 0 || force_usual_rows ? forced : selected};
  }
};

inline Probes probes;

}  // namespace sdpa_ext::cuda
