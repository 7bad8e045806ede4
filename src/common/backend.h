// Chooses the back end. An operation is two overloads, `run(Cpu, ...)` and `run(Cuda, ...)`.
#pragma once

#include "common/error.h"

namespace kvcanary {

struct Cpu {
  int threads;
};

struct Cuda {
  void* stream;
  int ordinal;
  int multiprocessors;
};

// Makes a GPU current for a scope. Afterwards the thread has the context that it had, or none: setting the
// previous device again would create a context on GPU 0 for a thread that never used it.
class CudaScope {
 public:
  explicit CudaScope(const Device& device);
  CudaScope(const CudaScope&) = delete;
  ~CudaScope();

  Cuda backend;

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};

// Calls `body(Cpu)` or `body(Cuda)`. In a CPU-only build the second is never instantiated.
template <class Body>
void dispatch(const Device& device, Body&& body) {
  if (device.kind == DeviceKind::kCpu) return body(Cpu{std::max(device.threads, 1)});
  KVC_REQUIRE(device.kind == DeviceKind::kCuda, "device.kind: expected kCpu or kCuda, got %d",
              static_cast<int>(device.kind));
#if KVC_WITH_CUDA
  const CudaScope scope(device);
  body(scope.backend);
#else
  fail(Status::kUnavailable,
       "this build of kvcanary is CPU-only, because it was compiled without nvcc, and it was given CUDA "
       "memory: install it again with nvcc on PATH or in CUDACXX");
#endif
}

}  // namespace kvcanary
