// Hints that keep the compiler from rearranging code. None of them changes a value.
#pragma once

#include "device/prelude.h"

namespace sdpa_ext::ptx {

// The same address, which the compiler must then keep whole, not rebuild from parts at each use.
template <class T>
SDPA_DEVICE T* kept(T* address) {
  asm("" : "+l"(address));
  return address;
}

// The same value, about which the compiler then knows nothing.
SDPA_DEVICE uint32_t opaque(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// The same value, from which nothing is derived before this point.
SDPA_DEVICE uint32_t pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
SDPA_DEVICE float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

// A copy that ptxas cannot merge with its source, since it does not know that every grid of ours
// has a depth of 1. If it gave the source a register that a running wgmma reads, it would have to
// serialise the products.
SDPA_DEVICE uint32_t real_copy(uint32_t value) { return value * gridDim.z; }

// The same value, which ptxas cannot keep in a uniform register: our blocks have a depth of 1 too.
SDPA_DEVICE uint32_t per_lane(uint32_t value) { return value + threadIdx.z; }

// Keeps the compiler from moving any use of these registers across this point.
template <int kCount>
SDPA_DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
SDPA_DEVICE void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

}  // namespace sdpa_ext::ptx
