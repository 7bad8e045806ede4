// Atomic operations that compile for both back ends. Relaxed unless named otherwise.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace kvcanary {

#ifdef __CUDA_ARCH__
template <class T>
__device__ auto* as_cuda_word(T* address) {
  return reinterpret_cast<std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>*>(address);
}
#endif

template <class T>
KVC_HD T atomic_load(const T* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile T*>(address);
#else
  return __atomic_load_n(address, __ATOMIC_RELAXED);
#endif
}

template <class T>
KVC_HD void atomic_store(T* address, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile T*>(address) = value;
#else
  __atomic_store_n(address, value, __ATOMIC_RELAXED);
#endif
}

// Orders this thread's accesses for every observer, the host included.
KVC_HD void system_fence() {
#ifdef __CUDA_ARCH__
  __threadfence_system();
#else
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

// The rest return the old value.

template <class T>
KVC_HD T atomic_add(T* address, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  return T(atomicAdd(as_cuda_word(address), value));
#else
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
#endif
}

template <class T>
KVC_HD T atomic_or(T* address, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  return T(atomicOr(as_cuda_word(address), value));
#else
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
#endif
}

template <class T>
KVC_HD T atomic_xor(T* address, std::type_identity_t<T> value) {
#ifdef __CUDA_ARCH__
  return T(atomicXor(as_cuda_word(address), value));
#else
  return __atomic_fetch_xor(address, value, __ATOMIC_RELAXED);
#endif
}

template <class T>
KVC_HD T atomic_cas(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> desired) {
#ifdef __CUDA_ARCH__
  return T(atomicCAS(as_cuda_word(address), expected, desired));
#else
  __atomic_compare_exchange_n(address, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
#endif
}

// Counts 0, 1, ..., modulus - 1, 0, ...
KVC_HD uint32_t atomic_count_modulo(uint32_t* address, uint32_t modulus) {
#ifdef __CUDA_ARCH__
  return atomicInc(address, modulus - 1);
#else
  uint32_t old = atomic_load(address);
  while (!__atomic_compare_exchange_n(address, &old, old >= modulus - 1 ? 0 : old + 1, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
  }
  return old;
#endif
}

KVC_HD uint64_t atomic_max(uint64_t* address, uint64_t value) {
#ifdef __CUDA_ARCH__
  return atomicMax(as_cuda_word(address), value);
#else
  uint64_t old = atomic_load(address);
  while (old < value &&
         !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
#endif
}

}  // namespace kvcanary
