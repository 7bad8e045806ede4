// The kernel that hashes a call's bytes: the queue's slots, then the samples' rows. The block that finishes
// last closes the call. Blocks take tiles as they come, since the model's kernels may keep some from
// starting.
#include "guard/byte_rules.h"
#include "guard/gpu.cuh"
#include "guard/passes.cuh"
#include "guard/verdict.h"

namespace kvcanary::guard {
namespace {

// Out of line, so that the queue and the suspects share its code and its shared memory.
template <bool kScan>
__device__ __noinline__ void hash_whole(const State& state, const Call& call, Subject subject) {
  hash_subjects<kScan>(state, call, HashQueued{}, subject);
}

// Returns the value that one thread has to all of the block.
template <class T>
__device__ T broadcast(bool has_it, const T& value) {
  __shared__ T shared;
  __syncthreads();
  if (has_it) shared = value;
  __syncthreads();
  return shared;
}

struct Suspects {
  Sample sample;
  Neighbours slots;
};

template <bool kScan>
__device__ __noinline__ void hash_suspects(const State& state, const Call& call, Sample sample, bool failed) {
  for (int thread = 0; thread < kHashThreads; ++thread) {
    const bool mine = thread == threadIdx.x;
    const Suspects suspects = broadcast(
        mine, Suspects{sample, mine && failed ? suspects_of(state, call, sample) : Neighbours{0, 0}});
    for (int32_t first = suspects.slots.begin; first < suspects.slots.end; first += state.tile_slots) {
      const int32_t slot = first + threadIdx.x;
      const bool claimed = threadIdx.x < state.tile_slots && slot < suspects.slots.end &&
                           claim_suspect(state, call, suspects.sample, slot);
      if (__syncthreads_or(claimed))
        hash_whole<kScan>(state, call, {claimed ? slot : -1, suspects.sample.request});
    }
  }
}

// A rotation's rows go a run's worth of samples at a time, source by source, so that neighbouring lanes read
// neighbouring slots where those share cache lines.
__device__ uint32_t count_sample_tiles(const State& state, int index) {
  const uint64_t samples = round_up<uint32_t>(count_samples(state, index), kRunLength);
  return uint32_t(ceil_div<uint64_t>(samples * state.schedule.rotations[index].bundle_size, kHashThreads));
}

// Returns the bytes that this thread hashed.
template <bool kScan>
__device__ __forceinline__ uint32_t hash_samples(const State& state, const Call& call, int index,
                                                 uint32_t count, uint32_t tile) {
  const Rotation& rotation = state.schedule.rotations[index];
  const uint32_t run = tile * (kHashThreads / kRunLength) + threadIdx.x / kRunLength;
  const uint32_t nth = run / rotation.bundle_size * kRunLength + threadIdx.x % kRunLength;
  const Sample sample = Sample::unpack(nth < count ? rotation.samples[nth] : 0);
  const int source = nth < count ? rotation.source_in(sample.bundle, run % rotation.bundle_size) : -1;
  const Layout& layout = state.sources.items[max(source, 0)];
  const uint64_t stored = state.digests.stored(sample.slot, max(source, 0));
  const RowDigest found = digest_any_row<false>(staged_rows() + threadIdx.x / kWarp * kWarp, layout,
                                                source < 0 ? -1 : sample.slot, !rotation.staggered);
  const bool failed =
      source >= 0 && !check_sampled_row(state, rotation, sample, source, stored, found.digest);
  if (__syncthreads_or(failed)) hash_suspects<kScan>(state, call, sample, failed);
  return source < 0 ? 0 : layout.bytes;
}

template <bool kScan>
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    hash_kernel(const __grid_constant__ State state) {
  Progress& progress = state.control->progress;
  const auto take_tile = [&] { return threadIdx.x == 0 ? atomic_add(&progress.tiles_taken, 1) : 0; };
  uint32_t next = take_tile();
  if (threadIdx.x < state.sources.count) prefetch(state.sources.items + threadIdx.x);
  const uint32_t queued = progress.queued, first_samples = count_samples(state, 0),
                 second_samples = count_samples(state, 1);
  const uint32_t queue_end = ceil_div<uint32_t>(queued, state.tile_slots);
  const uint32_t first_end = queue_end + count_sample_tiles(state, 0);
  // At least one, so that some block closes the call.
  const uint32_t tiles = max(first_end + count_sample_tiles(state, 1), 1u);
  const Call& call = block_call(state.control->call);

  uint32_t done = 0;
  uint64_t bytes = 0;
  for (uint32_t tile; (tile = broadcast(threadIdx.x == 0, next)) < tiles; ++done) {
    // Asking early hides the wait for the answer, but would keep a tile from a block that is idle.
    const bool asks_early = tile + gridDim.x < tiles;
    if (asks_early) next = take_tile();
    if (tile < queue_end) {
      hash_whole<kScan>(state, call, subject_in_tile(state, call, HashQueued{}, tile, queued));
    } else if (state.schedule.scrubs && first_samples + second_samples > 0) {
      const bool second = tile >= first_end;
      bytes += hash_samples<kScan>(state, call, second, second ? second_samples : first_samples,
                                   tile - (second ? first_end : queue_end));
    }
    if (!asks_early) next = take_tile();
  }
  if (done == 0) return;
  for (int apart = 1; apart < kWarp; apart *= 2) bytes += __shfl_xor_sync(kAllLanes, bytes, apart);
  if (lane_id() == 0 && bytes > 0) atomic_add(&state.control->tally.bytes_sampled, bytes);
  if (finishes_last(&progress.tiles_done, done, tiles)) close_call(state, call);
}

}  // namespace

Kernel hash_kernel_for(Cuda cuda, const State& state, bool has_new_tokens, int64_t max_slots) {
  const int64_t tiles = ceil_div<int64_t>(max_slots, state.tile_slots);
  return {has_new_tokens ? hash_kernel<true> : hash_kernel<false>,
          rounded_blocks(cuda, tiles, kHashBlocksPerMultiprocessor), kHashThreads, kHashSharedBytes};
}

void allow_hash_kernels_their_memory() {
  for (auto kernel : {hash_kernel<true>, hash_kernel<false>})
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kHashSharedBytes));
}

}  // namespace kvcanary::guard
