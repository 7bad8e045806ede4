// The kernel that checks a batch's new tokens and links them. It needs no KV, so a step runs it beside the
// forward.
#include "guard/gpu.cuh"
#include "guard/passes.cuh"
#include "guard/write_rules.h"

namespace kvcanary::guard {
namespace {

// A block's first warps link a request each, while the threads of the rest check a token each.
constexpr int kLinkingWarps = 4, kCheckingThreads = 128;
constexpr int kWriteThreads = kLinkingWarps * kWarp + kCheckingThreads;

__global__ void __launch_bounds__(kWriteThreads) write_kernel(const __grid_constant__ State state) {
  const Call& call = block_call(state.control->call);
  const int64_t requests = call.batch.num_requests, tokens = call.batch.num_tokens;
  if (squad() < kLinkingWarps) {
    for (int64_t request = blockIdx.x * kLinkingWarps + squad(); request < requests;
         request += gridDim.x * kLinkingWarps)
      link_unless_follower(state, call, request);
  } else {
    const int64_t first = blockIdx.x * kCheckingThreads + threadIdx.x % kCheckingThreads;
    for (int64_t item = first; item < max(requests, tokens); item += gridDim.x * kCheckingThreads) {
      if (item < tokens) check_token(state, call, item);
      if (item < requests) check_query(state, call, item);
    }
  }
  Progress& progress = state.control->progress;
  if (finishes_last(&progress.chain_blocks_done, 1, gridDim.x) && atomic_load(&progress.has_followers))
    link_followers(state, call);
}

}  // namespace

Kernel write_kernel_for(Cuda cuda, const Batch& batch) {
  const int64_t blocks = std::max(ceil_div<int64_t>(batch.num_requests, kLinkingWarps),
                                  ceil_div<int64_t>(batch.num_tokens, kCheckingThreads));
  return {write_kernel, rounded_blocks(cuda, blocks, 2), kWriteThreads};
}

}  // namespace kvcanary::guard
