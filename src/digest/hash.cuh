// Digests on the GPU. One digest is a serial chain of multiplies, so a lane takes one source of one slot, and
// a block takes a tile of slots with all their sources.
#pragma once

#include "digest/record.h"
#include "digest/staging.cuh"

namespace kvcanary {

constexpr int kHashThreads = 128;
constexpr int kHashWarps = kHashThreads / kWarp;
constexpr int kHashSharedBytes = kHashThreads * sizeof(StagedRow);
// As many as fit on Hopper.
constexpr int kHashBlocksPerMultiprocessor = (228 << 10) / (kHashSharedBytes + (4 << 10));

// The slots whose rows fill a block once.
KVC_HD int slots_per_tile(int num_sources) {
  return num_sources < kHashThreads ? kHashThreads / num_sources : 1;
}

template <bool kScan>
__device__ __forceinline__ RowDigest digest_row(StagedRow* warp_rows, const Layout& layout, int64_t slot) {
  RowStager stager(warp_rows, layout, slot);
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) stager.fetch(stage);

  constexpr int kBlocksPerStage = kStageBytes / kDigestBlock;
  const NonFiniteTest test = non_finite_test(kScan ? layout.format : FloatFormat::kNone);
  uint64_t digest = 0, seen = 0;
  const auto absorb = [&](ulonglong2 block) {
    digest = mix(mix(digest ^ block.x) ^ block.y);
    if constexpr (kScan) {
      test.scan<uint64_t>(block.x, seen);
      test.scan<uint64_t>(block.y, seen);
    }
  };
  int blocks_left = slot < 0 ? 0 : ceil_div(layout.bytes, kDigestBlock);
  for (int stage = 0; stage < stager.stages(); ++stage, blocks_left -= kBlocksPerStage) {
    const ulonglong2* blocks = stager.wait(stage);
    if (blocks_left >= kBlocksPerStage) {
#pragma unroll
      for (int i = 0; i < kBlocksPerStage; ++i) absorb(blocks[i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < blocks_left; ++i) absorb(blocks[i]);
    }
    __syncwarp();
    stager.fetch(stage + kStages);
  }
  return {digest, test.found(seen)};
}

struct SlotDigest {
  uint64_t kv;
  int index;  // among the tile's slots
};

struct IgnoreDigests {
  __device__ bool operator()(int, int64_t, int, RowDigest) const { return true; }
};

// Every thread of a block calls this with a valid slot to hash, or a negative one, and gets that slot's `kv`.
// `visit(index, slot, source, row_digest)` runs once per source of each slot, on any thread, and its writes
// are visible to the block on return. It returns whether `kv` is wanted: that fold is serial too, and is
// skipped if no visit wants it. The launch needs kHashThreads and kHashSharedBytes.
template <bool kScan = false, class Visit = IgnoreDigests>
__device__ __forceinline__ SlotDigest hash_tile(Layouts sources, int64_t slot, Visit visit = {}) {
  extern __shared__ StagedRow rows[];
  __shared__ int64_t slots[kHashThreads];
  __shared__ int warp_counts[kHashWarps];
  const int warp = threadIdx.x / kWarp;

  const unsigned wanted = __ballot_sync(kAllLanes, slot >= 0);
  if (lane_id() == 0) warp_counts[warp] = __popc(wanted);
  __syncthreads();
  int index = rank_in(wanted), count = 0;
  for (int other = 0; other < kHashWarps; ++other) {
    index += other < warp ? warp_counts[other] : 0;
    count += warp_counts[other];
  }
  if (slot >= 0) slots[index] = slot;
  __syncthreads();

  uint64_t kv = 0;
  bool kv_wanted = false;
  const int num_rows = count * sources.count;
  for (int first = 0; first < num_rows; first += kHashThreads) {
    const int row = first + threadIdx.x;
    const int owner = row / sources.count, source = row % sources.count;
    const int64_t row_slot = row < num_rows ? slots[owner] : -1;
    const RowDigest found = digest_row<kScan>(rows + warp * kWarp, sources.items[source], row_slot);
    rows[threadIdx.x].digest = found.digest;
    kv_wanted |= __syncthreads_or(row_slot >= 0 && visit(owner, row_slot, source, found));
    if (slot >= 0 && (kv_wanted || first + kHashThreads < num_rows)) {
      const int begin = index * sources.count - first, end = min(begin + sources.count, kHashThreads);
#pragma unroll 4
      for (int i = max(begin, 0); i < end; ++i) kv = mix(kv ^ rows[i].digest);
    }
    __syncthreads();
  }
  return {kv, index};
}

}  // namespace kvcanary
