// Runs passes and hashing jobs on the GPU.
#pragma once

#include "digest/hash.cuh"
#include "guard/state.h"

namespace kvcanary::guard {

constexpr int kPassThreads = 256;

template <Role role, class Pass>
__global__ void __launch_bounds__(kPassThreads)
    pass_kernel(const __grid_constant__ State state, int64_t count, const __grid_constant__ Pass pass) {
  if (grid_thread() == grid_threads() - 1)
    state.take_role<role>();  // the thread least likely to have other work
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) pass(state, i);
}

// Calls `pass(state, i)` for each i in [0, count).
template <Role role, class Pass>
void run_pass(Cuda cuda, const State& state, int64_t count, const Pass& pass) {
  const unsigned blocks = capped_blocks(cuda, ceil_div<int64_t>(count + kWarp, kPassThreads), 16);
  launch<pass_kernel<role, Pass>>(cuda, {blocks, kPassThreads}, state, count, pass);
}

// One block takes every `stride`-th tile of a job, from `tile` on.
template <class Job>
__device__ __forceinline__ void work_on_job(const State& state, const Job& job, int64_t tile,
                                            int64_t stride) {
  __shared__ unsigned long long flagged[kHashThreads];
  static_assert(kMaxGuardSources / 64 <= kHashThreads, "a tile of one slot holds its bits");
  const int size = slots_per_tile(state.sources.count);
  const uint32_t words = state.log.source_words;
  if (threadIdx.x < state.sources.count) prefetch(state.sources.items + threadIdx.x);
  for (const int64_t count = job.count(state); tile * size < count; tile += stride) {
    const int64_t item = tile * size + threadIdx.x;
    const int64_t slot = threadIdx.x < size && item < count ? job.slot(state, item) : -1;
    flagged[threadIdx.x] = 0;
    for (int source = 0; !Job::kStoresKv && slot >= 0 && source < state.sources.count; source += 8)
      prefetch(state.digests_of(slot) + source);
    const SlotDigest mine = hash_tile<Job::kFindNonFinite>(
        state.sources, slot, [&](int index, int64_t row_slot, int source, RowDigest found) {
          const bool flag = job.flag(state, row_slot, source, found);
          if (flag) atomicOr(&flagged[index * words + source / 64], 1ull << source % 64);
          return flag || Job::kStoresKv;
        });
    if (slot >= 0)
      job.finish(state, item, slot, mine.kv, reinterpret_cast<uint64_t*>(flagged + mine.index * words));
    __syncthreads();
  }
}

inline Grid job_grid(Cuda cuda, const State& state, int64_t max_count) {
  const int64_t tiles = ceil_div<int64_t>(max_count, slots_per_tile(state.sources.count));
  return {capped_blocks(cuda, tiles, kHashBlocksPerMultiprocessor), kHashThreads, kHashSharedBytes};
}

template <class Job>
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    job_kernel(const __grid_constant__ State state, const __grid_constant__ Job job) {
  work_on_job(state, job, blockIdx.x, gridDim.x);
}

template <class Job>
void run_job(Cuda cuda, const State& state, int64_t max_count, const Job& job) {
  launch<job_kernel<Job>>(cuda, job_grid(cuda, state, max_count), state, job);
}

}  // namespace kvcanary::guard
