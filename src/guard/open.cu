// The first kernel of every call: one block that numbers the call, stamps its new tokens and divides its
// reads.
#include <cub/block/block_scan.cuh>

#include "guard/calls.h"
#include "guard/open.h"
#include "guard/passes.cuh"

namespace kvcanary::guard {
namespace {

constexpr int kOpenThreads = 1024;
// More requests in a group would leave a warp too long a walk. Past this, only their number makes groups
// larger.
constexpr uint32_t kUsualMostInGroup = 16;

__device__ uint32_t count_stretches(const Span& span) {
  if (span.first == span.end) return 0;
  return ceil_div<uint32_t>(span.end - span.first / kRunLength * kRunLength, ReadPlan::kStretch);
}

// Groups are as large as still leaves work for `warps`, since a warp checks what its requests share only
// once.
__device__ void plan_reads(const State& state, const Batch& batch, uint32_t warps) {
  using Scan = cub::BlockScan<uint32_t, kOpenThreads>;
  __shared__ Scan::TempStorage storage;
  __shared__ uint32_t longest[ReadPlan::kGroups];
  const auto requests = uint32_t(batch.num_requests);
  if (threadIdx.x < ReadPlan::kGroups) longest[threadIdx.x] = 0;
  const uint32_t mine = threadIdx.x < requests ? count_stretches(span_of(state, batch, threadIdx.x)) : 0;
  uint32_t unused, total;
  Scan(storage).InclusiveSum(min(mine, warps * kUsualMostInGroup), unused, total);
  const uint32_t size =
      max(clamped(total / warps, 1u, +kUsualMostInGroup), ceil_div<uint32_t>(requests, ReadPlan::kGroups));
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

__global__ void __launch_bounds__(kOpenThreads)
    open_kernel(const __grid_constant__ State state, const __grid_constant__ Call given, uint32_t warps) {
  Call& call = block_call(given);
  const Batch& batch = given.batch;
  const int64_t tokens = tokens_to_stamp(given);
  // The last warp is the least likely to have a request.
  if (threadIdx.x == kOpenThreads - 1) number_call(state, call);
  bool in_order = true;
  for (int64_t token = threadIdx.x; token < tokens; token += kOpenThreads) {
    const int64_t slot = slot_of_token(batch, token);
    if (in_range(slot, state.num_slots)) prefetch(state.links + slot), prefetch(state.positions + slot);
  }
  for (int64_t request = threadIdx.x; tokens > 0 && request < batch.num_requests; request += kOpenThreads)
    in_order &= !query_of(batch, request).problem.reasons;
  if (given.reads()) plan_reads(state, batch, warps);
  in_order = __syncthreads_and(in_order);
  if (threadIdx.x == 0) call.offsets_in_order = in_order;
  __syncthreads();

  bool replaces = false;
  for (int64_t token = threadIdx.x; token < tokens; token += kOpenThreads)
    replaces |= stamp_writer(state, call, token);
  replaces = __syncthreads_or(replaces);
  if (threadIdx.x == 0) call.replaces_records = replaces;
  __syncthreads();
  copy_call(&state.control->call, call);
}

}  // namespace

void open_call(Cuda cuda, const State& state, const Call& call) {
  launch<open_kernel>(cuda, {1, kOpenThreads}, state, call, uint32_t(cuda.multiprocessors * 32));
}

}  // namespace kvcanary::guard
