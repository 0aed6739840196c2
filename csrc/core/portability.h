// Lets the arithmetic in core/ compile for the host, where it is tested, and for the device.
#pragma once

#ifdef __CUDACC__
#define SDPA_HOST_DEVICE __host__ __device__ __forceinline__
#define SDPA_DEVICE __device__ __forceinline__
#else
#define SDPA_HOST_DEVICE inline
#endif

namespace sdpa_ext {

template <class T>
SDPA_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SDPA_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SDPA_HOST_DEVICE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
SDPA_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SDPA_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace sdpa_ext
