// What every kvcanary call shares: status codes, the device to run on, and facts about the build.
//
// No call allocates device memory, and only guard_step_verdict and guard_destroy wait for a GPU. All that
// take a Device can be captured in a CUDA graph, except those that create a handle or tell it of a move. A
// struct that starts with `struct_size` may gain fields at its end; leave that member at its default, and do
// not clear such a struct with memset. The other structs never change.
#pragma once

#include <stdint.h>

#define KVCANARY_API __attribute__((visibility("default")))

namespace kvcanary {

enum class [[nodiscard]] Status : int32_t {
  kOk = 0,
  kInvalidArgument = 1,
  kUnavailable = 2,  // a CPU-only build, no driver, or no code for this GPU
  kCudaError = 3,
  kInternalError = 4,
  kOutOfOrder = 5,  // such as a call on a Guard in the middle of its step
};

// Why this thread's latest failed call failed. Valid until its next failure.
KVCANARY_API const char* last_error();

enum class DeviceKind : int32_t { kCpu = 0, kCuda = 1 };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int32_t ordinal = 0;     // CUDA: the GPU that holds the arguments
  void* stream = nullptr;  // CUDA: a cudaStream_t
  int32_t threads = 1;     // CPU: the most threads to use, the caller's included
};

KVCANARY_API const char* version();

// The toolkit that built the CUDA back end ("13.0") and its architectures ("sm_80 sm_90").
// Both are empty in a CPU-only build.
KVCANARY_API const char* cuda_version();
KVCANARY_API const char* cuda_architectures();

// The CPU code path in use: "avx512", "avx2", "neon" or "baseline". The variable KVCANARY_CPU_ISA caps it.
KVCANARY_API const char* cpu_isa();

// kOk if this build's kernels can run on `device`.
KVCANARY_API Status check_device(const Device& device);

}  // namespace kvcanary
