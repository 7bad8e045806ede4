#include "guard/gpu.cuh"
#include "guard/handle.h"

namespace kvcanary::guard {

bool is_capturing(Cuda cuda) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(cuda.stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void launch_each(Cuda cuda, const State& state, const Kernels& kernels) {
  void* arguments[] = {const_cast<State*>(&state)};
  for (const Kernel& kernel : kernels) {
    if (!kernel.function) continue;
    check_cuda(cudaLaunchKernel(kernel.function, kernel.blocks, kernel.threads, arguments,
                                kernel.shared_bytes, static_cast<cudaStream_t>(cuda.stream)));
  }
}

GpuResources::GpuResources(int ordinal) : ordinal(ordinal) {
  allow_hash_kernels_their_memory();
  check_cuda(cudaStreamCreateWithFlags(&step_stream, cudaStreamNonBlocking));
}

GpuResources::~GpuResources() {
  clean_up_on(ordinal, [&] {
    for (const auto& [kernels, graph] : graphs_) cudaGraphExecDestroy(graph);
    cudaStreamDestroy(step_stream);
  });
}

void GpuResources::launch(Cuda cuda, const State& state, const Kernels& kernels) {
  if (kernels == Kernels{}) return;
  if (is_capturing(cuda)) return launch_each(cuda, state, kernels);
  check_cuda(cudaGraphLaunch(graph_of(state, kernels), static_cast<cudaStream_t>(cuda.stream)));
}

cudaGraphExec_t GpuResources::graph_of(const State& state, const Kernels& kernels) {
  for (const auto& [known, graph] : graphs_) {
    if (known == kernels) return graph;
  }
  const BesideCapture beside;
  cudaGraph_t graph;
  check_cuda(cudaGraphCreate(&graph, 0));
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
  void* arguments[] = {const_cast<State*>(&state)};
  cudaGraphNode_t last = nullptr;
  for (const Kernel& kernel : kernels) {
    if (!kernel.function) continue;
    const cudaKernelNodeParams node = {reinterpret_cast<void*>(kernel.function), kernel.blocks,
                                       kernel.threads, kernel.shared_bytes, arguments};
    const cudaGraphNode_t before = last;
    check_cuda(cudaGraphAddKernelNode(&last, graph, before ? &before : nullptr, before ? 1 : 0, &node));
  }
  cudaGraphExec_t executable;
  check_cuda(cudaGraphInstantiate(&executable, graph));
  return graphs_.emplace_back(kernels, executable).second;
}

}  // namespace kvcanary::guard
