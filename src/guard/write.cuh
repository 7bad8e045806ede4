// Checks a batch's new tokens and links them, a tile to a block. That needs no KV, so a step does it beside
// the forward, in a kernel of its own, and `record` beside its hashing.
#pragma once

#include "common/launch.cuh"
#include "guard/write_rules.h"

namespace kvcanary::guard {

// A tile's first warps link a request each, while the threads of the rest check a token each.
constexpr int kLinkingWarps = 2, kCheckingThreads = 64;
constexpr int kWriteThreads = kLinkingWarps * kWarp + kCheckingThreads;

KVC_HD uint32_t count_write_tiles(const Batch& batch) {
  return uint32_t(std::max(ceil_div<int64_t>(batch.num_requests, kLinkingWarps),
                           ceil_div<int64_t>(batch.num_tokens, kCheckingThreads)));
}

// Those that the hashing kernel takes on.
KVC_HD uint32_t count_write_tiles(const Call& call) {
  return call.purpose == Purpose::kRecord ? count_write_tiles(call.batch) : 0;
}

// link_followers must follow, once all the tiles are done.
__device__ __noinline__ inline void write_tile(const State& state, const Call& call, int64_t tile) {
  const int64_t request = tile * kLinkingWarps + squad();
  const int64_t item = tile * kCheckingThreads + threadIdx.x % kCheckingThreads;
  if (squad() < kLinkingWarps) {
    if (request < call.batch.num_requests) link_unless_follower(state, call, request);
  } else {
    if (item < call.batch.num_tokens) check_token(state, call, item);
    if (item < call.batch.num_requests) check_query(state, call, item);
  }
}

}  // namespace kvcanary::guard
