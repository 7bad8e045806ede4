// Kernel launches, and the constants that every kernel uses.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "common/backend.h"
#include "common/portable.h"

namespace kvcanary {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;
constexpr int kMaxDevices = 64;
constexpr int64_t kMaxGridSide = 65535;  // for y and z

void check_cuda(cudaError_t error);

struct Grid {
  dim3 blocks;
  dim3 threads;
  int shared_bytes = 0;  // the same at every launch of one kernel
  // Lets the kernel start before the one ahead of it ends. It must call wait_for_previous_kernel().
  bool starts_early = false;
};

// `blocks`, at least 1 and at most what `per_multiprocessor` keeps busy: for kernels that stride.
inline unsigned capped_blocks(Cuda cuda, int64_t blocks, int per_multiprocessor) {
  return unsigned(std::clamp<int64_t>(blocks, 1, int64_t{cuda.multiprocessors} * per_multiprocessor));
}

// Asks about the code and not the GPU: a new GPU may run code for an old one, which would not wait.
template <auto kernel>
bool can_start_early(Cuda cuda) {
  static std::atomic<int> architectures[kMaxDevices];
  std::atomic<int>& architecture = architectures[cuda.ordinal];
  if (architecture == 0) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kernel));
    architecture = attributes.ptxVersion;
  }
  return architecture >= 90;
}

template <auto kernel, class... Args>
void launch(Cuda cuda, const Grid& grid, const Args&... args) {
  // Dynamic shared memory past 48 KiB is opt-in, once per kernel and device.
  static std::atomic<bool> opted_in[kMaxDevices];
  if (grid.shared_bytes > 0 && !opted_in[cuda.ordinal].load(std::memory_order_acquire)) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
    opted_in[cuda.ordinal].store(true, std::memory_order_release);
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(cuda.stream);
  cudaLaunchAttribute early = {};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &early;
  config.numAttrs = grid.starts_early && can_start_early<kernel>(cuda);
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...));
}

// A kernel with `starts_early` may start once every block of this one has called this or ended.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when that kernel has ended and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts a miss early, where a short kernel would otherwise meet its misses one after another.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The same, into this multiprocessor's own cache.
__device__ __forceinline__ void prefetch_near(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ __forceinline__ uint32_t most_multiprocessors() {
  uint32_t count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarp; }

// How many of the lanes in `mask` come before this one.
__device__ __forceinline__ int rank_in(unsigned mask) { return __popc(mask & ((1u << lane_id()) - 1)); }

__device__ __forceinline__ int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

}  // namespace kvcanary
