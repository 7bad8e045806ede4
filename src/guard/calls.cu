// The CUDA back end: which kernels a call launches.
#include <utility>

#include "guard/gpu.cuh"
#include "guard/handle.h"
#include "guard/padding.h"
#include "guard/passes.cuh"
#include "guard/slot_calls.h"
#include "guard/write.cuh"

namespace kvcanary::guard {

void run_batch(Cuda cuda, Guard& guard, const Call& call, Halves halves) {
  const State& state = guard.state;
  const Batch& batch = call.batch;
  Kernels kernels;
  auto& [open, read, write, hash] = kernels;
  if (halves & kRecords) {
    open = open_kernel_of_any_call();
    if (call.reads()) read = read_kernel_for(cuda, state, call);
    if (call.purpose == Purpose::kStep) write = write_kernel_for(cuda, batch);
  }
  if ((halves & kBytesAfter) && guard.check_padding && call.is_step()) {
    guard.gpu->launch(cuda, state, call, std::exchange(kernels, {}));
    run_job<true>(cuda, state, ScanPadding{}.count(state, call), ScanPadding{});
  }
  if ((halves & kBytesAfter) && hashes_reads(state, call)) {
    const int64_t slots = (call.reads() ? batch.num_requests * longest_span(state, batch) : 0) +
                          (call.writes() ? batch.num_tokens : 0);
    hash = hash_kernel_for(cuda, state, call.writes(), slots, count_write_tiles(call));
  }
  guard.gpu->launch(cuda, state, call, kernels);
}

void open_call(Cuda cuda, const State& state, const Call& call) {
  launch_each(cuda, state, call, {open_kernel_of_any_call()});
}

void hash_and_close(Cuda cuda, const State& state, int64_t max_slots) {
  launch_each(cuda, state, {}, {hash_kernel_for(cuda, state, false, max_slots)});
}

void zero(Cuda cuda, void* memory, int64_t bytes) {
  check_cuda(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(cuda.stream)));
}

// The source is pageable, so CUDA has copied it by the time this returns.
void upload(Cuda cuda, const void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  check_cuda(cudaMemcpyAsync(const_cast<void*>(target), source, bytes, cudaMemcpyHostToDevice,
                             static_cast<cudaStream_t>(cuda.stream)));
}

void expect_writable_log(Cuda, const void* log) {
  cudaPointerAttributes attributes;
  check_cuda(cudaPointerGetAttributes(&attributes, log));
  KVC_REQUIRE(attributes.type == cudaMemoryTypeHost && attributes.devicePointer == log,
              "log: expected pinned host memory that the GPU sees at the same address");
}

void connect(Cuda cuda, Guard& guard) {
  expect_writable_log(cuda, guard.state.host);
  guard.gpu = std::make_shared<GpuResources>(cuda.ordinal);
}

template struct SlotCalls<Cuda>;

}  // namespace kvcanary::guard
