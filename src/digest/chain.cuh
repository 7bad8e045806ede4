// The chain on the GPU. It is serial, so one warp walks a request, 32 tokens at a time, and everything but
// the three mixes of each link is kept off that path.
#pragma once

#include "common/launch.cuh"
#include "digest/record.h"

namespace kvcanary {

// One lane's token.
struct ChainToken {
  bool live;  // false: it does not advance the chain
  int64_t token, position;
};

// Advances `running`, which all lanes hold, over the live lanes in order, and returns this lane's `prev`.
// All lanes call `visit(lane, token, position, prev)` for each of them.
template <class Visit>
__device__ __forceinline__ uint64_t advance_chain(uint64_t& running, const ChainToken& mine, Visit&& visit) {
  uint64_t prev = 0;
  const auto step = [&](int source) {
    const int64_t token = __shfl_sync(kAllLanes, mine.token, source);
    const int64_t position = __shfl_sync(kAllLanes, mine.position, source);
    visit(source, token, position, running);
    prev = lane_id() == source ? running : prev;
    running = link(running, token, position);
  };
  unsigned live = __ballot_sync(kAllLanes, mine.live);
  if (live == kAllLanes) {
#pragma unroll 8
    for (int source = 0; source < kWarp; ++source) step(source);
  } else {
    for (; live; live &= live - 1) step(__ffs(live) - 1);
  }
  return prev;
}

}  // namespace kvcanary
