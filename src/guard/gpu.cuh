// What a Guard holds of CUDA's, and the kernels of its hot calls.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "common/launch.cuh"
#include "guard/state.h"

namespace kvcanary::guard {

// A kernel whose only argument is the State, or none.
struct Kernel {
  void (*function)(State) = nullptr;
  unsigned blocks = 0, threads = 0, shared_bytes = 0;

  bool operator==(const Kernel&) const = default;
};

using Kernels = std::array<Kernel, 3>;

// Rounded up to a power of two, so that few graphs serve all batch sizes.
inline unsigned rounded_blocks(Cuda cuda, int64_t blocks, int per_multiprocessor) {
  return capped_blocks(cuda, std::bit_ceil(capped_blocks(cuda, blocks, per_multiprocessor)),
                       per_multiprocessor);
}

// The most positions that one request can read.
inline int64_t longest_span(const State& state, const Batch& batch) {
  return std::min<int64_t>(batch.table_width * state.page_size.value, state.window ? state.window : 1 << 30);
}

Kernel read_kernel_for(Cuda cuda, const State& state, const Call& call);
Kernel write_kernel_for(Cuda cuda, const Batch& batch);
Kernel hash_kernel_for(Cuda cuda, const State& state, bool has_new_tokens, int64_t max_slots);
void allow_hash_kernels_their_memory();

void launch_each(Cuda cuda, const State& state, const Kernels& kernels);

// While this lives, the thread may make calls that a capture in progress, on any thread, would forbid.
class BesideCapture {
 public:
  BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  ~BesideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// For destructors, which cannot fail and may run on any thread, or after CUDA has shut down.
template <class Body>
void clean_up_on(int ordinal, Body&& body) {
  (void)at_boundary([&] {
    const CudaScope scope({DeviceKind::kCuda, ordinal});
    const BesideCapture beside;
    body();
    cudaGetLastError();
  });
}

struct GpuResources {
  explicit GpuResources(int ordinal);
  GpuResources(const GpuResources&) = delete;
  ~GpuResources();

  // As one graph, which takes the host a third of the time of a single kernel's launch.
  void launch(Cuda cuda, const State& state, const Kernels& kernels);

  const int ordinal;
  cudaStream_t step_stream;

 private:
  cudaGraphExec_t graph_of(const State& state, const Kernels& kernels);

  std::vector<std::pair<Kernels, cudaGraphExec_t>> graphs_;
};

}  // namespace kvcanary::guard
