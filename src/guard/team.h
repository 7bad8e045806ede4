// Lets one body run on a CPU thread or on a GPU's block. A team is some squads (warps) of lanes. A squad
// takes one request at a time, and its lanes share that request's tokens. All of a squad's lanes make every
// call.
#pragma once

#include "common/portable.h"
#ifdef __CUDACC__
#include "common/launch.cuh"
#endif

namespace kvcanary::guard {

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
  __device__ static void sync_squad() { __syncwarp(); }
  // Over the team, likewise.
  __device__ static bool any(bool value) { return __syncthreads_or(value); }
  __device__ static void sync() { __syncthreads(); }
};
#else
struct Team {
  static constexpr int kLanes = 1;
  static int lane() { return 0; }
  static int member() { return 0; }
  static int size() { return 1; }
  static int64_t least(int64_t value) { return value; }
  static void sync_squad() {}
  static bool any(bool value) { return value; }
  static void sync() {}
};
#endif

KVC_HD int squad() { return Team::member() / Team::kLanes; }
KVC_HD int num_squads() { return Team::size() / Team::kLanes; }

}  // namespace kvcanary::guard
