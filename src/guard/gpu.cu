#include "guard/gpu.cuh"
#include "guard/handle.h"

namespace kvcanary::guard {

namespace {

cudaKernelNodeParams node_of(const Kernel& kernel, void** arguments) {
  return {kernel.function, kernel.blocks, kernel.threads, kernel.shared_bytes, arguments};
}

}  // namespace

bool is_capturing(Cuda cuda) {
  cudaStreamCaptureStatus status;
  check_cuda(cudaStreamIsCapturing(static_cast<cudaStream_t>(cuda.stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void launch_each(Cuda cuda, const State& state, const Call& call, const Kernels& kernels) {
  void* arguments[] = {const_cast<State*>(&state), const_cast<Call*>(&call)};
  for (const Kernel& kernel : kernels) {
    if (!kernel.function) continue;
    check_cuda(cudaLaunchKernel(kernel.function, kernel.blocks, kernel.threads, arguments,
                                kernel.shared_bytes, static_cast<cudaStream_t>(cuda.stream)));
  }
}

GpuResources::GpuResources(int ordinal) : ordinal(ordinal) {
  // At a lower priority, its kernels would wait out the model's long ones and then hold up its short ones.
  int lowest, highest;
  check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  check_cuda(cudaStreamCreateWithPriority(&step_stream, cudaStreamNonBlocking, highest));
}

GpuResources::~GpuResources() {
  clean_up_on(ordinal, [&] {
    graphs_.clear();
    cudaStreamDestroy(step_stream);
  });
}

void GpuResources::launch(Cuda cuda, const State& state, const Call& call, const Kernels& kernels) {
  if (kernels == Kernels{}) return;
  if (call.purpose == Purpose::kStep ? call.mailbox.keeps_unread : is_capturing(cuda))
    return launch_each(cuda, state, call, kernels);
  void* arguments[] = {const_cast<State*>(&state), const_cast<Call*>(&call)};
  const Graph& graph = graph_of(kernels, arguments);
  if (kernels[0] == open_kernel_of_any_call()) {
    const cudaKernelNodeParams node = node_of(kernels[0], arguments);
    check_cuda(cudaGraphExecKernelNodeSetParams(graph.executable.get(), graph.first_node, &node));
  }
  check_cuda(cudaGraphLaunch(graph.executable.get(), static_cast<cudaStream_t>(cuda.stream)));
}

const GpuResources::Graph& GpuResources::graph_of(const Kernels& kernels, void** arguments) {
  for (const Graph& known : graphs_) {
    if (known.kernels == kernels) return known;
  }
  const BesideCapture beside;
  Graph made = {kernels};
  cudaGraph_t graph;
  check_cuda(cudaGraphCreate(&graph, 0));
  made.graph.reset(graph);
  cudaGraphNode_t last = nullptr;
  for (const Kernel& kernel : kernels) {
    if (!kernel.function) continue;
    const cudaKernelNodeParams node = node_of(kernel, arguments);
    const cudaGraphNode_t before = last;
    check_cuda(cudaGraphAddKernelNode(&last, graph, before ? &before : nullptr, before ? 1 : 0, &node));
    if (!before) made.first_node = last;
  }
  cudaGraphExec_t executable;
  check_cuda(cudaGraphInstantiate(&executable, graph));
  made.executable.reset(executable);
  return graphs_.emplace_back(std::move(made));
}

}  // namespace kvcanary::guard
