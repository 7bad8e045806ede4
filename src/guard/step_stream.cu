// Orders a step's work, which runs on the Guard's own stream, against the caller's.
#include <map>

#include "guard/gpu.cuh"
#include "guard/handle.h"

namespace kvcanary::guard {
namespace {

__global__ void pause_kernel() {}

// Freeing pinned memory waits for the whole device, so mailboxes are kept for the next Guard.
class PinnedPool {
 public:
  void* take(uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    if (auto spare = spares_.extract(bytes)) return spare.mapped();
    void* memory;
    check_cuda(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped));
    return memory;
  }

  void give_back(void* memory, uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    spares_.emplace(bytes, memory);
  }

 private:
  std::mutex mutex_;
  std::multimap<uint64_t, void*> spares_;
};

// Never destroyed, since a Guard may outlive the other statics.
PinnedPool& pinned_pool() {
  static auto* const pool = new PinnedPool;
  return *pool;
}

class GpuStep : public Step {
 public:
  explicit GpuStep(const GpuResources& gpu) : ordinal_(gpu.ordinal), stream_(gpu.step_stream) {}

  void allocate(uint64_t entries, bool captured) {
    const BesideCapture beside;
    for (cudaEvent_t* event : {&forked_, &finished_, &replayed_})
      check_cuda(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
    bytes_ = mailbox_bytes(entries);
    call.mailbox = mailbox_in(pinned_pool().take(bytes_), bytes_, captured);
  }

  // Waits, since the caller may free the Guard's memory next, and knows nothing of the step's stream.
  ~GpuStep() override {
    clean_up_on(ordinal_, [&] {
      if (!call.mailbox.header) return;
      cudaEventSynchronize(host_event());
      pinned_pool().give_back(call.mailbox.header, bytes_);
      for (cudaEvent_t event : {forked_, finished_, replayed_}) cudaEventDestroy(event);
    });
  }

  void* fork(void* stream) override {
    check_cuda(cudaEventRecord(forked_, static_cast<cudaStream_t>(stream)));
    check_cuda(cudaStreamWaitEvent(stream_, forked_));
    return stream_;
  }

  // An LM head that starts first holds every multiprocessor to its end, and the hashing's latency then
  // follows it. Outside a graph, this launch would cost the host more than it saves.
  void go_first(void* stream) override {
    if (is_captured()) launch<pause_kernel>({stream, ordinal_, 0}, {1, 1});
  }

  void seal() override {
    if (is_captured()) check_cuda(cudaEventRecordWithFlags(replayed_, stream_, cudaEventRecordExternal));
    check_cuda(cudaEventRecord(finished_, stream_));
  }

  void join(void* stream) override {
    check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), finished_));
  }

  void wait() override {
    const CudaScope scope(device);
    const BesideCapture beside;
    check_cuda(cudaEventSynchronize(host_event()));
  }

 private:
  cudaEvent_t host_event() const { return is_captured() ? replayed_ : finished_; }

  const int ordinal_;
  const cudaStream_t stream_;
  // In a capture, the first two only make edges. The third is recorded by each replay.
  cudaEvent_t forked_ = nullptr, finished_ = nullptr, replayed_ = nullptr;
  uint64_t bytes_ = 0;
};

}  // namespace

std::unique_ptr<Step> new_step(Cuda, Guard& guard, uint64_t entries, bool captured) {
  auto step = std::make_unique<GpuStep>(*guard.gpu);
  step->allocate(entries, captured);
  return step;
}

}  // namespace kvcanary::guard
