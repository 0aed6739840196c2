// Chooses among the table's rows, and so compiles a kernel for each.
#pragma once

#include <iterator>

#include "cuda/efficient/backward.cuh"
#include "cuda/efficient/forward.cuh"
#include "cuda/efficient/mask_gradient.cuh"
#include "cuda/efficient/table.h"

namespace sdpa_ext::cuda::efficient {

template <Pass kPass, class Element, size_t kRow>
void run_from_row(const Arguments& arguments, Context& context) {
  const int dim = greater(arguments.problem.head_dim, arguments.problem.value_dim);
  const int shared_memory = context.hardware.shared_memory;
  if constexpr (kRow == std::size(kTable)) {
    throw std::runtime_error("sdpa_ext: no efficient kernel serves head dim " +
                             std::to_string(dim) + " in " + std::to_string(shared_memory) +
                             " bytes of shared memory");
  } else {
    constexpr Config kConfig = kTable[kRow];
    if constexpr (kConfig.pass == kPass && kConfig.element_bytes == sizeof(Element)) {
      if (serves(kConfig, kPass, sizeof(Element), dim, shared_memory)) {
        return launch_pass<Shape<Element, kConfig>>(arguments, context);
      }
    }
    run_from_row<kPass, Element, kRow + 1>(arguments, context);
  }
}

template <Pass kPass, class Element>
void run_pass(const Arguments& arguments, Context& context) {
  run_from_row<kPass, Element, 0>(arguments, context);
}

}  // namespace sdpa_ext::cuda::efficient
