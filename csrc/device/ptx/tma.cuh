// The tensor memory accelerator, and vector reductions into global memory. One thread issues a
// copy; a load reports its bytes to a barrier.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/ptx/cache_policy.cuh"
#include "device/ptx/tensor_descriptor.h"

namespace sdpa_ext::ptx {

// A box's corner in a four-dimensional tensor map, innermost dim first.
struct Coordinates {
  int at[4];
};

SDPA_DEVICE void prefetch_map(const TensorDescriptor& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

SDPA_DEVICE void load_box(uint32_t destination, const TensorDescriptor& map,
                          const Coordinates& corner, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(&map), "r"(barrier.address()), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]),
      "r"(corner.at[3])
      : "memory");
}

SDPA_DEVICE void load_box(uint32_t destination, const TensorDescriptor& map,
                          const Coordinates& corner, Barrier& barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination),
      "l"(&map), "r"(barrier.address()), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]),
      "r"(corner.at[3]), "l"(policy.bits)
      : "memory");
}

// From a map with one more dim after the first, all of which the box takes.
SDPA_DEVICE void load_deep_box(uint32_t destination, const TensorDescriptor& map,
                               const Coordinates& corner, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %7, %4, %5, %6}], [%2];" ::"r"(destination),
      "l"(&map), "r"(barrier.address()), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]),
      "r"(corner.at[3]), "r"(0)
      : "memory");
}

SDPA_DEVICE void store_box(uint32_t source, const TensorDescriptor& map,
                           const Coordinates& corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          source),
      "l"(&map), "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3])
      : "memory");
}

SDPA_DEVICE void prefetch_box_to_l2(const TensorDescriptor& map, const Coordinates& corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3])
               : "memory");
}

SDPA_DEVICE void prefetch_bytes_to_l2(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Of any alignment; up to 15 bytes at each end are left out.
template <class T>
SDPA_DEVICE void prefetch_range_to_l2(const T* first, int count) {
  const int lead = -reinterpret_cast<uintptr_t>(first) % 16;
  const int bytes = (count * static_cast<int>(sizeof(T)) - lead) & ~15;
  if (bytes > 0) prefetch_bytes_to_l2(reinterpret_cast<const char*>(first) + lead, bytes);
}

SDPA_DEVICE void load_bytes(void* destination, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Adds floats in shared memory to floats in global memory.
SDPA_DEVICE void add_bytes(void* destination, const void* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// Closes a group of this thread's stores and additions.
SDPA_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all groups but the latest kPending have read their sources.
template <int kPending>
SDPA_DEVICE void wait_for_sources_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Returns once all have ended.
SDPA_DEVICE void wait_for_destinations_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

SDPA_DEVICE void add_vector(float4* destination, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

}  // namespace sdpa_ext::ptx
