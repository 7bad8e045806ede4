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
  Record* target;  // null: it is not stored
};

// Advances `running`, which all lanes hold, over the live lanes in order, and returns this lane's `prev`.
// Stores token, position and prev, and with `clear_kv` a zero kv. A record goes out in one instruction, a
// word from each of the first lanes, so two writers never tear it, and a warp's later write wins.
__device__ __forceinline__ uint64_t advance_chain(uint64_t& running, const ChainToken& mine,
                                                  bool clear_kv = false) {
  const int lane = lane_id();
  const bool stores = lane < (clear_kv ? 4 : 3);
  // Masks and a predicate by hand: a branch would stop the compiler from hiding the store among the
  // multiplies.
  const auto only = [&](int which) { return uint64_t(int64_t{(lane ^ which) - 1} >> 63); };
  uint64_t prev = 0;
  const auto step = [&](int source) {
    const int64_t token = __shfl_sync(kAllLanes, mine.token, source);
    const int64_t position = __shfl_sync(kAllLanes, mine.position, source);
    const uintptr_t target = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(mine.target), source);
    const uint64_t word = (token & only(0)) | (position & only(1)) | (running & only(2));
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b64 [%0], %1; }" ::"l"(target + 8 * lane),
        "l"(word), "r"(int(stores && target))
        : "memory");
    prev = lane == source ? running : prev;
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
