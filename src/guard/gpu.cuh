// What a Guard holds of CUDA's, and the kernels of its hot calls.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <vector>

#include "common/launch.cuh"
#include "guard/state.h"

namespace kvcanary::guard {

// A kernel, or none. Its arguments are the State and, for the one that opens a call, the Call.
struct Kernel {
  void* function = nullptr;
  unsigned blocks = 0, threads = 0, shared_bytes = 0;

  bool operator==(const Kernel&) const = default;
};

// In the order in which they run.
using Kernels = std::array<Kernel, 4>;

// Rounded up to a power of two, so that few graphs serve all batch sizes.
inline unsigned rounded_blocks(Cuda cuda, int64_t blocks, int per_multiprocessor) {
  return capped_blocks(cuda, std::bit_ceil(capped_blocks(cuda, blocks, per_multiprocessor)),
                       per_multiprocessor);
}

// How many of the read kernel's warps a multiprocessor holds.
KVC_HD constexpr int reading_warps(bool hashes) { return hashes ? 16 : 24; }

// The most positions that one request can read.
inline int64_t longest_span(const State& state, const Batch& batch) {
  return std::min<int64_t>(batch.table_width * state.page_size.value, state.window ? state.window : 1 << 30);
}

Kernel open_kernel_of_any_call();
Kernel read_kernel_for(Cuda cuda, const State& state, const Call& call);
Kernel write_kernel_for(Cuda cuda, const Batch& batch);
Kernel hash_kernel_for(Cuda cuda, const State& state, bool has_new_tokens, int64_t max_slots,
                       int64_t other_tiles = 0);

void launch_each(Cuda cuda, const State& state, const Call& call, const Kernels& kernels);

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

  // As one graph, which takes the host less time than a single kernel's launch.
  void launch(Cuda cuda, const State& state, const Call& call, const Kernels& kernels);

  const int ordinal;
  cudaStream_t step_stream;

 private:
  struct Graph {
    Kernels kernels;
    std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph{nullptr, cudaGraphDestroy};
    std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)> executable{nullptr,
                                                                                cudaGraphExecDestroy};
    cudaGraphNode_t first_node = nullptr;
  };

  const Graph& graph_of(const Kernels& kernels, void** arguments);

  std::vector<Graph> graphs_;
};

}  // namespace kvcanary::guard
