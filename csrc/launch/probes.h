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

  AllowedRows forward_rows(int selected_row = -1) const {
    const int forced = forward_row;
    return {!force_usual_rows, forced >= 0 || force_usual_rows ? forced : selected_row};
  }
  AllowedRows backward_rows() const { return {!force_usual_rows, backward_row}; }
};

inline Probes probes;

}  // namespace sdpa_ext::cuda
