// The kernel that checks every record that a batch reads, and chooses the bytes to hash.
#include "guard/gpu.cuh"
#include "guard/passes.cuh"
#include "guard/read_rules.h"
#include "guard/scrub.h"

namespace kvcanary::guard {
namespace {

constexpr int kReadThreads = 128, kReadWarps = kReadThreads / kWarp;
constexpr int kPerLane = ReadPlan::kStretch / kWarp;
constexpr int blocks_per_multiprocessor(bool hashes) { return hashes ? 4 : 6; }

// A lane's share of a stretch. Lanes outside the span repeat its nearest position.
struct Stretch {
  int32_t base, first;
  int32_t slot[kPerLane + 1];  // the last is that of the position before `base`
  int64_t token[kPerLane];
  // It lies inside the span, and all its records are sound. A request with the same slots need only compare
  // tokens.
  bool reusable;

  __device__ int32_t position(int i) const { return base + i * kWarp + lane_id(); }
};

// The words that the scrub needs of a stretch's slots.
struct ScrubWords {
  Read reads[kPerLane];
  uint64_t visits[kPerLane];
};

// The warp takes one place in the list for all its samples.
__device__ __forceinline__ void list_samples(const State& state, int index, int32_t request,
                                             const Read* reads, const bool* took_turn) {
  unsigned lanes[kPerLane], count = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    lanes[i] = __ballot_sync(kAllLanes, took_turn[i] && reads[i].turn.bundles[index] != kNoBundle);
    count += __popc(lanes[i]);
  }
  if (count == 0) return;
  uint32_t place = lane_id() == 0 ? atomic_add(&state.control->progress.sampled[index], count) : 0;
  place = __shfl_sync(kAllLanes, place, 0);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (lanes[i] >> lane_id() & 1) {
      put_sample(state, state.schedule.rotations[index], place + rank_in(lanes[i]),
                 {reads[i].slot, request, reads[i].turn.bundles[index], false});
    }
    place += __popc(lanes[i]);
  }
}

__device__ __forceinline__ void choose_bytes(const State& state, const Call& call, int32_t request,
                                             bool audited, const SlotRecord* records, ScrubWords& words) {
  static_assert(2 * kRunLength == kWarp);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    Read& read = words.reads[i];
    const unsigned run = __ballot_sync(kAllLanes, read.slot >= 0) & 0xFFFFu << (lane_id() & kRunLength);
    const uint32_t turn = turn_in(state, call, ScrubState::unpack(read.before), read.slot);
    start_read(state, call, read, records[i].position, words.visits[i],
               __shfl_sync(kAllLanes, turn, __ffs(run) - 1), audited);
  }
  bool took_turn[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    took_turn[i] = finish_read(state, call, words.reads[i], request, audited);
#pragma unroll
  for (int index = 0; index < kRotations; ++index)
    list_samples(state, index, request, words.reads, took_turn);
}

// Loads the records of a stretch whose slots are known. Returns a bit for each of the lane's positions that
// needs all the rules.
template <bool kHashes>
__device__ __forceinline__ unsigned read_records(const State& state, const Call& call, const Span& span,
                                                 bool audited, const int64_t* believed, Stretch& stretch) {
  SlotRecord records[kPerLane + 1];
  bool written[kPerLane];
  ScrubWords words;
#pragma unroll
  for (int i = 0; i <= kPerLane; ++i) {
    const int32_t safe = max(stretch.slot[i], 0);
    records[i] = state.record(safe);
    if (!kHashes || i == kPerLane) continue;
    words.reads[i].before = __ldcg(state.scrub + safe);
    words.visits[i] = state.visits ? __ldcg(state.visits + state.page_of(safe)) : 0;
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) written[i] = false;
  if (call.replaces_records) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) written[i] = writer_of(state, call, stretch.slot[i]) >= 0;
  }

  unsigned doubtful = 0;
  uint64_t carried = records[kPerLane].next();
  bool wild = stretch.slot[kPerLane] < 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int32_t position = stretch.position(i);
    const uint64_t next = records[i].next();
    const uint64_t prev =
        __shfl_sync(kAllLanes, lane_id() == kWarp - 1 ? carried : next, lane_id() + kWarp - 1);
    carried = next;
    stretch.token[i] = records[i].token;
    wild |= stretch.slot[i] < 0;
    doubtful |= (written[i] | !continues_chain(records[i], position, believed[i], prev)) << i;
    const bool hashed = span.first <= position && position < span.end && stretch.slot[i] >= 0 &&
                        records[i].exists() && !(written[i] && call.purpose == Purpose::kStep);
    words.reads[i].slot = hashed ? stretch.slot[i] : -1;
  }
  if constexpr (kHashes) choose_bytes(state, call, span.request, audited, records, words);
  return __any_sync(kAllLanes, wild) ? (1 << kPerLane) - 1 : doubtful;
}

// One warp. `stretch` is that of the request before, and becomes this one's.
template <bool kHashes>
__device__ __forceinline__ void read_stretch(const State& state, const Call& call, const Span& span,
                                             bool audited, int32_t base, Stretch& stretch) {
  const Batch& batch = call.batch;
  bool same = stretch.reusable && stretch.base == base && stretch.first == span.first && !audited;
  stretch.base = base, stretch.first = span.first;
  const auto nearest = [&](int i) {
    return clamped(i < kPerLane ? stretch.position(i) : base - 1, span.first, span.end - 1);
  };

  int64_t believed[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) believed[i] = kUnknownToken;
  if (batch.history_width > 0) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) believed[i] = believed_token(batch, span, nearest(i));
  }
  const auto find_slots = [&](auto plain) {
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) {
      const int32_t slot = locate<plain.value>(state, batch, span, nearest(i)).slot;
      same &= slot == stretch.slot[i];
      stretch.slot[i] = slot;
    }
  };
  is_plain(batch) ? find_slots(std::true_type()) : find_slots(std::false_type());

  const bool inside = span.first <= base && base + ReadPlan::kStretch <= span.end;
  const bool reuses = __all_sync(kAllLanes, same && inside);
  unsigned doubtful = 0;
  if (reuses) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) doubtful |= !is_believed(stretch.token[i], believed[i]) << i;
  } else {
    doubtful = read_records<kHashes>(state, call, span, audited, believed, stretch);
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    // check_span has the first position.
    if (stretch.position(i) <= span.first || stretch.position(i) >= span.end) doubtful &= ~(1 << i);
  }
  if (!reuses) stretch.reusable = inside && !__any_sync(kAllLanes, doubtful);
  for (; doubtful; doubtful &= doubtful - 1)
    check_position(state, call, span.request, stretch.position(__ffs(doubtful) - 1));
}

// One warp takes the `nth` stretch of the requests [begin, end).
template <bool kHashes>
__device__ __forceinline__ void read_group(const State& state, const Call& call, int32_t begin, int32_t end,
                                           int32_t nth) {
  Stretch stretch = {};
  for (int32_t first = begin; first < end; first += kWarp) {
    const int32_t request = min(first + lane_id(), end - 1);
    const Span mine = span_of(state, call.batch, request);
    const int32_t my_base = mine.first / kRunLength * kRunLength + nth * ReadPlan::kStretch;
    const unsigned audited = __ballot_sync(kAllLanes, kHashes && call.audits(request));
    unsigned lanes =
        __ballot_sync(kAllLanes, first + lane_id() < end && mine.first < mine.end && my_base < mine.end);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const auto of_lane = [&](int32_t value) { return __shfl_sync(kAllLanes, value, lane); };
      const Span span = {first + lane, of_lane(mine.row), of_lane(mine.first), of_lane(mine.end),
                         of_lane(mine.ring_start)};
      read_stretch<kHashes>(state, call, span, audited >> lane & 1, of_lane(my_base), stretch);
    }
  }
}

__device__ __noinline__ void read_request(const State& state, const Call& call, int64_t request) {
  const Span span = span_of(state, call.batch, request);
  check_span(state, call, span);
  sample_ends(state, call, span);
}

// A warp's task is what 32 requests need once each or, after those, a stretch of the ReadPlan.
template <bool kHashes>
__global__ void __launch_bounds__(kReadThreads, blocks_per_multiprocessor(kHashes))
    read_kernel(const __grid_constant__ State state) {
  __shared__ uint32_t ends[ReadPlan::kGroups];
  const ReadPlan& plan = state.control->read_plan;
  for (int group = threadIdx.x; group < ReadPlan::kGroups; group += kReadThreads)
    ends[group] = plan.ends[group];
  const uint32_t group_size = plan.group_size;
  const Call& call = block_call(state.control->call);
  const auto requests = uint32_t(call.batch.num_requests);
  const uint32_t request_tasks = ceil_div<uint32_t>(requests, kWarp),
                 tasks = request_tasks + ends[ReadPlan::kGroups - 1];
  for (auto task = uint32_t(grid_thread() / kWarp); task < tasks; task += gridDim.x * kReadWarps) {
    if (task < request_tasks) {
      if (task * kWarp + lane_id() < requests) read_request(state, call, task * kWarp + lane_id());
      continue;
    }
    const uint32_t nth = task - request_tasks;
    uint32_t group = 0;
    for (int half = ReadPlan::kGroups / 2; half > 0; half /= 2)
      group += ends[group + half - 1] <= nth ? half : 0;
    read_group<kHashes>(state, call, group * group_size, min((group + 1) * group_size, requests),
                        nth - (group ? ends[group - 1] : 0));
  }
}

}  // namespace

Kernel read_kernel_for(Cuda cuda, const State& state, const Call& call) {
  const bool hashes = hashes_reads(state, call);
  const int64_t stretches =
      ceil_div<int64_t>(longest_span(state, call.batch) + kRunLength, ReadPlan::kStretch);
  const int64_t tasks =
      call.batch.num_requests * stretches + ceil_div<int64_t>(call.batch.num_requests, kWarp);
  return {hashes ? read_kernel<true> : read_kernel<false>,
          rounded_blocks(cuda, ceil_div<int64_t>(tasks, kReadWarps), blocks_per_multiprocessor(hashes)),
          kReadThreads};
}

}  // namespace kvcanary::guard
