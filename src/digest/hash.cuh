// Digests on the GPU. One digest is a serial chain of multiplies, so a lane takes one source of one slot, and
// a block takes a tile of slots with all their sources.
#pragma once

#include "digest/record.h"
#include "digest/staging.cuh"

namespace kvcanary {

constexpr int kHashThreads = 128;
constexpr int kHashWarps = kHashThreads / kWarp;
constexpr int kHashSharedBytes = kHashThreads * sizeof(StagedRow);
// A fifth would fit on Hopper, and reads no faster for the registers that it costs the others.
constexpr int kHashBlocksPerMultiprocessor = 4;

// The slots whose rows fill a block once.
KVC_HD int slots_per_tile(int num_sources) {
  return num_sources < kHashThreads ? kHashThreads / num_sources : 1;
}

template <bool kScan, class Stager>
__device__ __forceinline__ RowDigest digest_stages(StagedRow* warp_rows, Stager stager,
                                                   const NonFiniteTest& test, int blocks_left) {
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) stager.fetch(stage);
  uint64_t digest = 0, seen = 0;
#pragma unroll 1
  for (int stage = 0; stage < stager.stages(); ++stage, blocks_left -= kBlocksPerStage) {
    // Into registers, so that the next fetch need not wait for the hashing.
    const ulonglong2* staged = wait_for_stage(warp_rows, stage);
    ulonglong2 blocks[kBlocksPerStage];
#pragma unroll
    for (int i = 0; i < kBlocksPerStage; ++i) blocks[i] = staged[i];
    __syncwarp();
    stager.fetch(stage + kStages);
    // Past a row's end the chain runs on, and the result that counts is set aside, off its path.
    uint64_t running = digest, running_seen = seen;
#pragma unroll
    for (int i = 0; i < kBlocksPerStage; ++i) {
      running = mix(mix(running ^ blocks[i].x) ^ blocks[i].y);
      digest = i < blocks_left ? running : digest;
      if constexpr (kScan) {
        test.scan<uint64_t>(blocks[i].x, running_seen);
        test.scan<uint64_t>(blocks[i].y, running_seen);
        seen = i < blocks_left ? running_seen : seen;
      }
    }
  }
  return {digest, test.found(seen)};
}

template <bool kScan>
__device__ __forceinline__ RowDigest digest_row(StagedRow* warp_rows, const Layout& layout, int64_t slot) {
  const NonFiniteTest test = non_finite_test(kScan ? layout.format : FloatFormat::kNone);
  const int blocks = slot < 0 ? 0 : ceil_div(layout.bytes, kDigestBlock);
  if (const int model = AlikeRowStager::model_lane(layout, slot); model >= 0)
    return digest_stages<kScan>(warp_rows, AlikeRowStager(warp_rows, layout, slot, model), test, blocks);
  return digest_stages<kScan>(warp_rows, RowStager(warp_rows, layout, slot), test, blocks);
}

// For a row of single elements a fixed stride apart. The lanes of neighbouring slots then read neighbouring
// addresses, so each reads its own row straight from memory.
template <bool kScan, class Element>
__device__ __noinline__ RowDigest digest_strided_row(const Layout& layout, int64_t slot) {
  constexpr int kInFlight = 64, kPerWord = sizeof(uint64_t) / sizeof(Element);
  const NonFiniteTest test = non_finite_test(kScan ? layout.format : FloatFormat::kNone);
  const int64_t stride = layout.ndim > 0 ? layout.strides[0] : sizeof(Element);
  const char* next = layout.slot_start(slot);
  uint64_t digest = 0, seen = 0;
  for (int left = layout.bytes / sizeof(Element); left > 0; left -= kInFlight) {
    Element elements[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, next += stride)
      elements[i] = i < left ? __ldg(reinterpret_cast<const Element*>(next)) : Element{0};
#pragma unroll
    for (int first = 0; first < kInFlight; first += kPerWord) {
      if (first / (2 * kPerWord) * (2 * kPerWord) >= left) break;  // a digest takes whole pairs of words
      uint64_t word = 0;
#pragma unroll
      for (int i = 0; i < kPerWord; ++i) word |= uint64_t{elements[first + i]} << 8 * sizeof(Element) * i;
      digest = mix(digest ^ word);
      if constexpr (kScan) test.scan(word, seen);
    }
  }
  return {digest, test.found(seen)};
}

// As digest_row, but a lane reads by itself a row that would slow its warp's staging: a token's scale or, if
// some layouts may interleave their slots, a row of single elements.
template <bool kScan>
__device__ __forceinline__ RowDigest digest_any_row(StagedRow* warp_rows, const Layout& layout, int64_t slot,
                                                    bool may_interleave) {
  const bool strided = may_interleave && layout.interleaves_slots() && layout.ndim == 1 &&
                       layout.run_bytes <= 2 && layout.run_bytes == layout.granule;
  const bool alone = slot >= 0 && (strided || (layout.ndim == 0 && layout.bytes < kDigestBlock));
  if (alone && !strided) prefetch(layout.slot_start(slot));
  const RowDigest staged = digest_row<kScan>(warp_rows, layout, alone ? -1 : slot);
  if (!alone) return staged;
  return strided && layout.run_bytes == 2 ? digest_strided_row<kScan, uint16_t>(layout, slot)
                                          : digest_strided_row<kScan, uint8_t>(layout, slot);
}

// The block's dynamic shared memory, a row for each thread.
__device__ __forceinline__ StagedRow* staged_rows() {
  extern __shared__ StagedRow rows[];
  return rows;
}

struct IgnoreDigests {
  __device__ bool operator()(int, int64_t, int, RowDigest) const { return true; }
};

struct TileOptions {
  bool folds = true;         // false: no `kv` is wanted
  bool interleaved = false;  // some layout interleaves its slots, so neighbouring lanes take the same source
  // With `interleaved` and no fold: the sources, sorted so that a warp's are read in one way, not two in
  // turn.
  const uint16_t* order = nullptr;
};

// Every thread of a block calls this with a valid slot to hash, or a negative one, and gets that slot's `kv`.
// `visit(thread, slot, source, row_digest)` runs once per source of each thread's slot, on any thread, and
// its writes are visible to the block on return. It returns whether `kv` is wanted: that fold is serial too,
// and is skipped if no visit wants it. The launch needs kHashThreads and kHashSharedBytes.
template <bool kScan = false, class Visit = IgnoreDigests>
__device__ __forceinline__ uint64_t hash_tile(Layouts sources, int64_t slot, Visit visit = {},
                                              TileOptions options = {}) {
  __shared__ int64_t slots[kHashThreads];
  __shared__ uint8_t threads[kHashThreads];
  __shared__ int warp_counts[kHashWarps];
  StagedRow* const rows = staged_rows();
  const int warp = threadIdx.x / kWarp;

  const unsigned wanted = __ballot_sync(kAllLanes, slot >= 0);
  if (lane_id() == 0) warp_counts[warp] = __popc(wanted);
  __syncthreads();
  int index = rank_in(wanted), count = 0;
  for (int other = 0; other < kHashWarps; ++other) {
    index += other < warp ? warp_counts[other] : 0;
    count += warp_counts[other];
  }
  if (slot >= 0) slots[index] = slot, threads[index] = uint8_t(threadIdx.x);
  __syncthreads();

  uint64_t kv = 0;
  bool kv_wanted = false;
  const int num_rows = count * sources.count;
  // This thread's slot has the rows `next`, `next + apart` and so on, up to `last`.
  const int apart = options.interleaved ? count : 1;
  int next = options.interleaved ? index : index * sources.count;
  const int last = next + (sources.count - 1) * apart;
  for (int first = 0; first < num_rows; first += kHashThreads) {
    const int row = first + threadIdx.x, period = options.interleaved ? count : sources.count;
    const int owner = options.interleaved ? row % period : row / period;
    int source = options.interleaved ? min(row / period, sources.count - 1) : row % period;
    if (options.interleaved && !options.folds && options.order) source = options.order[source];
    const int64_t row_slot = row < num_rows ? slots[owner] : -1;
    const RowDigest found =
        digest_any_row<kScan>(rows + warp * kWarp, sources.items[source], row_slot, options.interleaved);
    const bool wants_kv = row_slot >= 0 && visit(threads[owner], row_slot, source, found);
    if (!options.folds) continue;
    rows[threadIdx.x].digest = found.digest;
    kv_wanted |= __syncthreads_or(wants_kv);
    if (slot >= 0 && (kv_wanted || first + kHashThreads < num_rows)) {
      const int end = min(last + 1, first + kHashThreads);
#pragma unroll 4
      for (; next < end; next += apart) kv = mix(kv ^ rows[next - first].digest);
    }
    __syncthreads();
  }
  if (!options.folds) __syncthreads();
  return kv;
}

}  // namespace kvcanary
