// From a 16-bit dtype to its C++ type.
#pragma once

#include "core/problem.h"
#include "cuda/ptx/math.cuh"

namespace sdpa_ext::cuda {

// Calls function<Element>().
template <class Function>
void with_element(DType dtype, Function function) {
  if (dtype == DType::Float16) {
    function.template operator()<__half>();
  } else {
    function.template operator()<__nv_bfloat16>();
  }
}

}  // namespace sdpa_ext::cuda
