// Asynchronous copies that tell the L2 cache whether their data will be read again, sm_80 and
// newer. They are committed and awaited as those of async_copy.cuh are.
#pragma once

#include "device/prelude.h"

namespace sdpa_ext::ptx {

struct CachePolicy {
  uint64_t bits;
};

SDPA_DEVICE CachePolicy cache_policy(bool evict_first) {
  CachePolicy policy;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy.bits));
  }
  return policy;
}

// Copies 16 aligned bytes if they exist, and otherwise writes zeros without reading `source`.
SDPA_DEVICE void copy_async_or_zero(uint32_t destination, const void* source, bool exists,
                                    CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(destination), "l"(source), "r"(exists ? 16 : 0), "l"(policy.bits)
               : "memory");
}

SDPA_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

SDPA_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace sdpa_ext::ptx
