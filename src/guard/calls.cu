#include "guard/passes.cuh"
#include "guard/slot_calls.h"

namespace kvcanary::guard {

void zero(Cuda cuda, void* memory, int64_t bytes) {
  check_cuda(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(cuda.stream)));
}

// The source is pageable, so CUDA has copied it by the time this returns.
void upload(Cuda cuda, const void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  check_cuda(cudaMemcpyAsync(const_cast<void*>(target), source, bytes, cudaMemcpyHostToDevice,
                             static_cast<cudaStream_t>(cuda.stream)));
}

void check_log_memory(Cuda, void* log) {
  cudaPointerAttributes attributes;
  check_cuda(cudaPointerGetAttributes(&attributes, log));
  KVC_REQUIRE(attributes.type == cudaMemoryTypeHost && attributes.devicePointer == log,
              "log: expected pinned host memory that the GPU sees at the same address");
}

template struct SlotCalls<Cuda>;

}  // namespace kvcanary::guard
