// A load from global memory, in a form that C++ cannot ask for.
#pragma once

#include "device/prelude.h"

namespace sdpa_ext::ptx {

// With no branch, so that several can be in flight together.
SDPA_DEVICE uint32_t load_if(bool condition, const uint32_t* address, uint32_t otherwise) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
      : "+r"(otherwise)
      : "l"(address), "r"(int{condition}));
  return otherwise;
}

}  // namespace sdpa_ext::ptx
