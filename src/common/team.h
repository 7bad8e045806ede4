// Lets one body run on a CPU thread or on a GPU's block. A team is some squads (warps) of lanes. A squad
// takes one piece of work at a time, such as a request, and its lanes share that piece. All of a squad's
// lanes make every call.
#pragma once

#include "common/portable.h"
#ifdef __CUDACC__
#include "common/launch.cuh"
#endif

namespace kvcanary {

#ifdef __CUDA_ARCH__
struct Team {
  static constexpr int kLanes = kWarp;
  __device__ static int lane() { return lane_id(); }
  __device__ static int member() { return threadIdx.x; }
  __device__ static int size() { return blockDim.x; }

  // Over the squad, whose writes are then visible to all its lanes.
  __device__ static int64_t least(int64_t value) {
    __syncwarp();
    for (int apart = 1; apart < kWarp; apart *= 2)
      value = min(value, __shfl_xor_sync(kAllLanes, value, apart));
    return value;
  }
  // Over the squad, in a fixed order. Every lane gets the same result.
  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
    for (int apart = 1; apart < kWarp; apart *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, apart));
    return value;
  }
  __device__ static void sync_squad() { __syncwarp(); }
  // Over the team, likewise.
  __device__ static bool any(bool value) { return __syncthreads_or(value); }
  __device__ static void sync() { __syncthreads(); }

  // To a total in the team's shared memory, which is whole after the next sync(). Shared memory has no 64-bit
  // addition, only a loop that retries whenever two lanes meet, so this adds the halves.
  __device__ static void add(uint64_t* total, uint64_t value) {
    unsigned* const halves = reinterpret_cast<unsigned*>(total);
    const unsigned low = unsigned(value);
    const unsigned high = unsigned(value >> 32) + (atomicAdd(halves, low) + low < low);
    if (high) atomicAdd(halves + 1, high);
  }
  // Counts up in shared memory, and gives each caller a number of its own.
  __device__ static uint32_t take_ticket(uint32_t* counter) { return atomicAdd(counter, 1u); }
};
#else
struct Team {
  static constexpr int kLanes = 1;
  static int lane() { return 0; }
  static int member() { return 0; }
  static int size() { return 1; }
  static int64_t least(int64_t value) { return value; }
  template <class T, class Combine>
  static T reduce(T value, Combine) {
    return value;
  }
  static void sync_squad() {}
  static bool any(bool value) { return value; }
  static void sync() {}
  static void add(uint64_t* total, uint64_t value) { *total += value; }
  static uint32_t take_ticket(uint32_t* counter) { return (*counter)++; }
};
#endif

KVC_HD int squad() { return Team::member() / Team::kLanes; }
KVC_HD int num_squads() { return Team::size() / Team::kLanes; }

}  // namespace kvcanary
