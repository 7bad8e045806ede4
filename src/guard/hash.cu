// The kernel that hashes a call's bytes: the queue's slots, then the samples' rows. The block that finishes
// last closes the call.
#include "guard/byte_rules.h"
#include "guard/gpu.cuh"
#include "guard/passes.cuh"
#include "guard/verdict.h"
#include "guard/write.cuh"

namespace kvcanary::guard {
namespace {

// A block's progress. In registers, it would be spilled to memory by every thread, for the sake of the rare
// calls.
struct Tiles {
  // Where each kind of tile ends. The slow kinds come first: chains, whole slots, then the second rotation.
  uint32_t write_end, queue_end, samples_end[kRotations];
  uint32_t queued, slots_each, samples[kRotations];
  uint32_t current, done;
  unsigned long long bytes_sampled;

  // At least one, so that some block closes the call.
  __device__ uint32_t count() const { return max(samples_end[0], 1u); }
};

// A rotation's rows go a run's worth of samples at a time, source by source, so that neighbouring lanes read
// neighbouring slots where those share cache lines.
__device__ __forceinline__ Tiles plan_tiles(const State& state, const Call& call) {
  Tiles tiles = {.queued = state.control->progress.queued, .current = blockIdx.x};
#pragma unroll
  for (int index = 0; index < kRotations; ++index) tiles.samples[index] = count_samples(state, index);
  tiles.write_end = count_write_tiles(call);
  // Neighbours share their reads where slots interleave, but a few large tiles would leave most blocks idle.
  const int share = 1 << (32 - __clz(min(tiles.queued / gridDim.x, kRunLength)));
  tiles.slots_each = state.interleaved ? min(share, state.tile_slots) : state.tile_slots;
  uint32_t end = tiles.queue_end = tiles.write_end + ceil_div<uint32_t>(tiles.queued, tiles.slots_each);
#pragma unroll
  for (int index = kRotations - 1; index >= 0; --index) {
    const uint64_t samples = round_up<uint32_t>(tiles.samples[index], kRunLength);
    end += uint32_t(ceil_div<uint64_t>(samples * state.schedule.rotations[index].bundle_size, kHashThreads));
    tiles.samples_end[index] = end;
  }
  return tiles;
}

// Out of line, so that the queue and the suspects share its code and its shared memory.
template <bool kScan>
__device__ __noinline__ void hash_whole(const State& state, const Call& call, Subject subject) {
  hash_subjects<kScan>(state, call, HashQueued{}, subject);
}

// All of a block calls this after a tile of samples.
template <bool kScan>
__device__ __noinline__ void hash_suspects(const State& state, const Call& call, uint64_t packed,
                                           bool failed) {
  __shared__ Sample sample;
  __shared__ Neighbours suspects;
  for (int thread = 0; thread < kHashThreads; ++thread) {
    if (!__syncthreads_or(thread == threadIdx.x && failed)) continue;
    if (thread == threadIdx.x) sample = Sample::unpack(packed), suspects = suspects_of(state, call, sample);
    __syncthreads();
    for (int32_t first = suspects.begin; first < suspects.end; first += state.tile_slots) {
      const int32_t slot = first + threadIdx.x;
      const bool claimed =
          threadIdx.x < state.tile_slots && slot < suspects.end && claim_suspect(state, call, sample, slot);
      if (__syncthreads_or(claimed)) hash_whole<kScan>(state, call, {claimed ? slot : -1, sample.request});
    }
  }
}

template <bool kScan>
__device__ __forceinline__ void hash_samples(const State& state, const Call& call, Tiles& tiles) {
  const bool second = tiles.current < tiles.samples_end[1];
  const Rotation& rotation = state.schedule.rotations[second];
  const uint32_t tile = tiles.current - (second ? tiles.queue_end : tiles.samples_end[1]);
  const uint32_t run = tile * (kHashThreads / kRunLength) + threadIdx.x / kRunLength;
  const uint32_t nth = run / rotation.bundle_size * kRunLength + threadIdx.x % kRunLength;
  const bool exists = nth < tiles.samples[second];
  const uint64_t packed = exists ? rotation.samples[nth] : 0;
  const Sample sample = Sample::unpack(packed);
  const int source = exists ? rotation.source_in(sample.bundle, run % rotation.bundle_size) : -1;
  const Layout& layout = state.sources.items[max(source, 0)];
  const uint64_t stored = state.digests.stored(sample.slot, max(source, 0));
  const RowDigest found = digest_any_row<false>(staged_rows() + threadIdx.x / kWarp * kWarp, layout,
                                                source < 0 ? -1 : sample.slot, !rotation.staggered);
  const bool failed =
      source >= 0 && !check_sampled_row(state, rotation, sample, source, stored, found.digest);
  uint64_t bytes = source < 0 ? 0 : layout.bytes;
  for (int apart = 1; apart < kWarp; apart *= 2) bytes += __shfl_xor_sync(kAllLanes, bytes, apart);
  if (lane_id() == 0) atomicAdd(&tiles.bytes_sampled, bytes);
  if (__syncthreads_or(failed)) hash_suspects<kScan>(state, call, packed, failed);
}

// kScan is for the calls that store new tokens.
template <bool kScan>
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    hash_kernel(const __grid_constant__ State given) {
  static_assert(kWriteThreads == kHashThreads);
  __shared__ Tiles tiles;
  constexpr int kKeeper = kHashThreads - 1;
  Progress& progress = given.control->progress;
  if (threadIdx.x == kKeeper) prefetch_near(&progress);
  const auto& [state, call] = block_context(given.control);
  for (int source = threadIdx.x; source < state.sources.count; source += kHashThreads) {
    prefetch_near(state.sources.items + source);
    prefetch_near(state.schedule.rotations[0].sources + source);
  }
  if (threadIdx.x == kKeeper) tiles = plan_tiles(state, call);
  __syncthreads();
  if (tiles.current >= tiles.count()) return;

  do {
    if (tiles.current < tiles.write_end) {
      if constexpr (kScan) write_tile(state, call, tiles.current);
    } else if (tiles.current < tiles.queue_end) {
      hash_whole<kScan>(state, call,
                        subject_in_tile(state, call, HashQueued{}, tiles.current - tiles.write_end,
                                        tiles.slots_each, tiles.queued));
    } else if (tiles.current < tiles.samples_end[0]) {
      hash_samples<kScan>(state, call, tiles);
    }
    // After its first, a block takes tiles as they come: they differ in size, and some blocks start late.
    const bool draws = threadIdx.x == kKeeper && tiles.count() > gridDim.x;
    const uint32_t next = gridDim.x + (draws ? atomic_add(&progress.tiles_taken, 1) : 0);
    __syncthreads();
    if (threadIdx.x == kKeeper) tiles.current = next, ++tiles.done;
    __syncthreads();
  } while (tiles.current < tiles.count());

  if (threadIdx.x == 0 && tiles.bytes_sampled > 0)
    atomic_add(&state.control->tally.bytes_sampled, tiles.bytes_sampled);
  if (!finishes_last(&progress.tiles_done, tiles.done, tiles.count())) return;
  if (kScan && tiles.write_end > 0 && atomic_load(&progress.has_followers)) link_followers(state, call);
  close_call(state, call);
}

}  // namespace

Kernel hash_kernel_for(Cuda cuda, const State& state, bool has_new_tokens, int64_t max_slots,
                       int64_t other_tiles) {
  const int64_t tiles = ceil_div<int64_t>(max_slots, state.interleaved ? 1 : state.tile_slots) + other_tiles;
  return {reinterpret_cast<void*>(has_new_tokens ? hash_kernel<true> : hash_kernel<false>),
          rounded_blocks(cuda, tiles, kHashBlocksPerMultiprocessor), kHashThreads, kHashSharedBytes};
}

}  // namespace kvcanary::guard
