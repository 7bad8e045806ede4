// Runs passes and hashing jobs on the GPU.
#pragma once

#include "digest/hash.cuh"
#include "guard/evidence.h"

namespace kvcanary::guard {

constexpr int kPassThreads = 256;

// The block's own copy. A function out of line would read a kernel's arguments from memory, one miss at a
// time.
__device__ __forceinline__ const Context& block_context(const Control* control) {
  __shared__ uint4 words[sizeof(Context) / sizeof(uint4)];
  static_assert(sizeof(words) / sizeof(uint4) <= kTileRows, "every block has a thread for each word");
  if (threadIdx.x < sizeof(words) / sizeof(uint4))
    words[threadIdx.x] = reinterpret_cast<const uint4*>(control)[threadIdx.x];
  __syncthreads();
  return *reinterpret_cast<const Context*>(words);
}

// Adds the block's `share` to a count, and returns whether that made it `total`. The block then sees all that
// the others wrote before they added theirs.
__device__ __forceinline__ bool finishes_last(uint32_t* count, uint32_t share, uint32_t total) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0 && share > 0) {
    __threadfence();
    last = share == total || atomic_add(count, share) + share == total;
    if (last) __threadfence();
  }
  return __syncthreads_or(last);
}

template <class Pass>
__global__ void __launch_bounds__(kPassThreads)
    pass_kernel(const __grid_constant__ State state, int64_t count, const __grid_constant__ Pass pass) {
  for (int64_t i = grid_thread(); i < count; i += grid_threads()) pass(state, i);
}

// Calls `pass(state, i)` for each i in [0, count).
template <class Pass>
void run_pass(Cuda cuda, const State& state, int64_t count, const Pass& pass) {
  const unsigned blocks = capped_blocks(cuda, ceil_div<int64_t>(count, kPassThreads), 16);
  launch<pass_kernel<Pass>>(cuda, {blocks, kPassThreads}, state, count, pass);
}

template <class Body>
__global__ void __launch_bounds__(kPassThreads)
    team_kernel(const __grid_constant__ State state, const __grid_constant__ Body body) {
  body(state);
}

template <class Body>
void run_team(Cuda cuda, const State& state, const Body& body) {
  launch<team_kernel<Body>>(cuda, {1, kPassThreads}, state, body);
}

// A block hashes one tile of a job. Only its first `state.tile_slots` threads may bring a slot.
template <bool kScan, class Job>
__device__ __forceinline__ void hash_subjects(const State& state, const Call& call, const Job& job,
                                              const Subject& subject) {
  static_assert(kTileRows == kHashThreads);
  __shared__ uint64_t words[kEvidenceWordsPerTile];
  const auto evidence_of = [&](int thread) {
    return Evidence(state, words + thread * evidence_words(state));
  };
  uint32_t facts = 0;
  if (subject.slot >= 0) {
    for (int64_t byte = 0; byte < state.digests.bytes_per_slot(); byte += 64)
      prefetch(state.digests.of_slot(subject.slot) + byte);
    facts = job.facts(state, call, subject);
    evidence_of(threadIdx.x).start(facts, subject.item);
  }
  const uint64_t kv = hash_tile<kScan>(state.sources, subject.slot,
                                       [&](int thread, int64_t slot, int source, RowDigest found) {
                                         return job.visit(state, slot, source, found, evidence_of(thread));
                                       },
                                       {.folds = bool(__syncthreads_or(facts & kMayNeedKv)),
                                        .interleaved = state.interleaved,
                                        .order = state.schedule.rotations[0].sources});
  if (subject.slot >= 0) job.finish(state, call, subject, kv, evidence_of(threadIdx.x));
}

template <class Job>
__device__ __forceinline__ Subject subject_in_tile(const State& state, const Call& call, const Job& job,
                                                   int64_t tile, int size, int64_t count) {
  const int64_t index = tile * size + threadIdx.x;
  return threadIdx.x < size && index < count ? job.subject(state, call, index) : Subject{};
}

template <bool kScan, class Job>
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    job_kernel(const __grid_constant__ State state, const __grid_constant__ Job job) {
  const Call& call = block_context(state.control).call;
  const int64_t count = job.count(state, call);
  for (int64_t tile = blockIdx.x; tile * state.tile_slots < count; tile += gridDim.x)
    hash_subjects<kScan>(state, call, job, subject_in_tile(state, call, job, tile, state.tile_slots, count));
}

// kScan looks for NaN and Inf too.
template <bool kScan = false, class Job>
void run_job(Cuda cuda, const State& state, int64_t max_count, const Job& job) {
  const unsigned blocks =
      capped_blocks(cuda, ceil_div<int64_t>(max_count, state.tile_slots), kHashBlocksPerMultiprocessor);
  launch<job_kernel<kScan, Job>>(cuda, {blocks, kHashThreads, kHashSharedBytes}, state, job);
}

}  // namespace kvcanary::guard
