// The first kernel of every call: one block that numbers the call, stamps its new tokens and divides its
// reads.
#include <cub/block/block_scan.cuh>

#include "guard/gpu.cuh"
#include "guard/open.h"
#include "guard/passes.cuh"
#include "guard/scrub.h"

namespace kvcanary::guard {
namespace {

constexpr int kOpenThreads = 1024;
// More requests in a group would leave a warp too long a walk. Past this, only their number makes groups
// larger.
constexpr uint32_t kUsualMostInGroup = 32;

__device__ uint32_t count_stretches(const Span& span) {
  if (span.first == span.end) return 0;
  return ceil_div<uint32_t>(span.end - span.first / kRunLength * kRunLength, ReadPlan::kStretch);
}

// Groups are just so large that all warps fit on the GPU at once. A warp checks what its requests share only
// once.
__device__ void plan_reads(const State& state, const Call& call) {
  const Batch& batch = call.batch;
  const uint32_t warps = most_multiprocessors() * reading_warps(hashes_reads(state, call));
  using Scan = cub::BlockScan<uint32_t, kOpenThreads>;
  __shared__ Scan::TempStorage storage;
  __shared__ uint32_t longest[ReadPlan::kGroups];
  const auto requests = uint32_t(batch.num_requests);
  if (threadIdx.x < ReadPlan::kGroups) longest[threadIdx.x] = 0;
  const uint32_t mine = threadIdx.x < requests ? count_stretches(span_of(state, batch, threadIdx.x)) : 0;
  uint32_t unused, total;
  Scan(storage).InclusiveSum(min(mine, warps * kUsualMostInGroup), unused, total);
  const uint32_t size = max(clamped(ceil_div(total, warps), 1u, +kUsualMostInGroup),
                            ceil_div<uint32_t>(requests, ReadPlan::kGroups));
  __syncthreads();
  for (uint32_t request = threadIdx.x; request < requests; request += kOpenThreads)
    atomicMax(longest + request / size,
              request == threadIdx.x ? mine : count_stretches(span_of(state, batch, request)));
  __syncthreads();
  uint32_t end;
  Scan(storage).InclusiveSum(threadIdx.x < ReadPlan::kGroups ? longest[threadIdx.x] : 0, end);
  ReadPlan& plan = state.control->read_plan;
  if (threadIdx.x < ReadPlan::kGroups) plan.ends[threadIdx.x] = end;
  if (threadIdx.x == 0) plan.group_size = size;
}

// A word to a warp: the lanes of one would read different words of an argument one after another.
template <class T>
__device__ __forceinline__ void copy_argument(T& target, const T& argument) {
  for (int word = threadIdx.x / kWarp; word < sizeof(T) / sizeof(uint64_t); word += kOpenThreads / kWarp) {
    if (lane_id() == 0)
      reinterpret_cast<uint64_t*>(&target)[word] = reinterpret_cast<const uint64_t*>(&argument)[word];
  }
}

__global__ void __launch_bounds__(kOpenThreads)
    open_kernel(const __grid_constant__ State given_state, const __grid_constant__ Call given) {
  __shared__ ReplacedFilter replaced;
  __shared__ uint32_t queued;
  static_assert(ReplacedFilter::kWords == kOpenThreads);
  replaced.words[threadIdx.x] = 0;
  if (threadIdx.x == 0) queued = 0;
  __shared__ uint4 words[sizeof(Context) / sizeof(uint4)];
  auto& [state, call] = *reinterpret_cast<Context*>(words);
  copy_argument(state, given_state);
  copy_argument(call, given);
  __syncthreads();
  const Batch& batch = call.batch;
  const int64_t tokens = tokens_to_stamp(call);
  // The last warp is the least likely to have a request.
  if (threadIdx.x == kOpenThreads - 1) number_call(state, call);
  bool in_order = true;
  for (int64_t token = threadIdx.x; token < tokens; token += kOpenThreads) {
    const int64_t slot = slot_of_token(batch, token);
    if (in_range(slot, state.num_slots))
      prefetch(state.links + slot), prefetch(state.positions + slot), prefetch(state.writers + slot);
  }
  for (int64_t request = threadIdx.x; tokens > 0 && request < batch.num_requests; request += kOpenThreads)
    in_order &= !query_of(batch, request).problem.reasons;
  if (call.reads()) plan_reads(state, call);
  in_order = __syncthreads_and(in_order);
  if (threadIdx.x == 0) call.offsets_in_order = in_order;
  __syncthreads();

  for (int64_t token = threadIdx.x; token < tokens; token += kOpenThreads)
    stamp_writer(state, call, token, replaced, queued);
  __syncthreads();
  if (threadIdx.x == 0) state.control->progress.queued = queued;
  state.control->replaced.words[threadIdx.x] = replaced.words[threadIdx.x];
  if (threadIdx.x < sizeof(words) / sizeof(uint4))
    reinterpret_cast<uint4*>(state.control)[threadIdx.x] = words[threadIdx.x];
}

}  // namespace

Kernel open_kernel_of_any_call() { return {reinterpret_cast<void*>(open_kernel), 1, kOpenThreads}; }

}  // namespace kvcanary::guard
