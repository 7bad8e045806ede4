// Lets one function body serve the CPU and CUDA back ends.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define KVC_HD __host__ __device__ __forceinline__
// For rare paths, which should not cost a hot kernel its registers.
#define KVC_HD_COLD __host__ __device__ __noinline__ inline
#else
#define KVC_HD inline __attribute__((always_inline))
#define KVC_HD_COLD inline
#endif

// Before a loop that makes few turns, where a GPU would spend longer fetching copies of it than they save.
#ifdef __CUDA_ARCH__
#define KVC_NO_UNROLL _Pragma("unroll 1")
#else
#define KVC_NO_UNROLL
#endif

namespace kvcanary {

template <class T>
KVC_HD constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
KVC_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// By value: std::clamp's references put a GPU's operands on the stack.
template <class T>
KVC_HD constexpr T clamped(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

// 0 <= index < size, for any index.
KVC_HD constexpr bool in_range(int64_t index, int64_t size) { return uint64_t(index) < uint64_t(size); }

}  // namespace kvcanary
