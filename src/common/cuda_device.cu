#include <string>

#include "common/launch.cuh"

namespace kvcanary {
namespace {

__global__ void probe_kernel() {}

int multiprocessors(int ordinal) {
  static std::atomic<int> known[kMaxDevices];
  int count = known[ordinal].load(std::memory_order_relaxed);
  if (count == 0) {
    check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, ordinal));
    known[ordinal].store(count, std::memory_order_relaxed);
  }
  return count;
}

// The runtime has no call that reads or sets a thread's context, and the library does not link the driver.
struct DriverContexts {
  int (*get)(void** context);
  int (*set)(void* context);

  DriverContexts() {
    constexpr unsigned kCuda12 = 12000;
    check_cuda(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", reinterpret_cast<void**>(&get), kCuda12,
                                                cudaEnableDefault));
    check_cuda(cudaGetDriverEntryPointByVersion("cuCtxSetCurrent", reinterpret_cast<void**>(&set), kCuda12,
                                                cudaEnableDefault));
  }
};

const DriverContexts& contexts() {
  static const DriverContexts found;
  return found;
}

}  // namespace

const char* cuda_version() {
  static const std::string text =
      std::to_string(__CUDACC_VER_MAJOR__) + "." + std::to_string(__CUDACC_VER_MINOR__);
  return text.c_str();
}

const char* cuda_architectures() {
  static const std::string text = [] {
    std::string names;
    for (int arch : {__CUDA_ARCH_LIST__}) names += " sm_" + std::to_string(arch / 10);
    return names.substr(1);
  }();
  return text.c_str();
}

void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not inherit it
  switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
      fail(Status::kUnavailable, "no NVIDIA driver is installed, or it is too old for CUDA %s",
           cuda_version());
    case cudaErrorNoDevice:
      fail(Status::kUnavailable, "no NVIDIA GPU is visible");
    case cudaErrorNoKernelImageForDevice:
      fail(Status::kUnavailable,
           "this build has code for %s and none for this GPU: build it with CUDAARCHS=native",
           cuda_architectures());
    default:
      fail(Status::kCudaError, "CUDA: %s (%s)", cudaGetErrorString(error), cudaGetErrorName(error));
  }
}

CudaScope::CudaScope(const Device& device) {
  KVC_REQUIRE(in_range(device.ordinal, kMaxDevices), "device.ordinal: expected 0 to %d, got %d",
              kMaxDevices - 1, device.ordinal);
  int current;
  check_cuda(cudaGetDevice(&current));
  backend = {device.stream, device.ordinal, multiprocessors(device.ordinal)};
  contexts().get(&previous_context_);
  switched_ = !previous_context_ || current != device.ordinal;
  if (switched_) check_cuda(cudaSetDevice(device.ordinal));
}

CudaScope::~CudaScope() {
  if (switched_) contexts().set(previous_context_);
}

void probe(Cuda) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel));
}

}  // namespace kvcanary
