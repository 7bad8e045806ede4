// The kernel that checks every record that a batch reads, and chooses the bytes to hash.
#include "guard/gpu.cuh"
#include "guard/passes.cuh"
#include "guard/read_rules.h"
#include "guard/scrub.h"

namespace kvcanary::guard {
namespace {

constexpr int kReadThreads = 128, kReadWarps = kReadThreads / kWarp;
constexpr int kPerLane = ReadPlan::kStretch / kWarp;
constexpr int blocks_per_multiprocessor(bool hashes) { return reading_warps(hashes) / kReadWarps; }

// A lane's share of a stretch. Lanes outside the span repeat its nearest position.
struct Stretch {
  int32_t base;
  int64_t token[kPerLane];
  bool sound;  // every lane's records passed at a glance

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
                                                 bool audited, const int32_t* slots, const int64_t* believed,
                                                 Stretch& stretch) {
  SlotRecord records[kPerLane + 1];
  bool written[kPerLane];
  ScrubWords words;
#pragma unroll
  for (int i = 0; i <= kPerLane; ++i) {
    const int32_t safe = max(slots[i], 0);
    records[i] = state.record(safe);
    if (!kHashes || i == kPerLane) continue;
    words.reads[i].before = __ldcg(state.scrub + safe);
    words.visits[i] = state.visits ? __ldcg(state.visits + state.page_of(safe)) : 0;
  }
  bool some_written = false;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) some_written |= written[i] = state.control->replaced.may_have(slots[i]);
  if (some_written) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) written[i] = writer_of(state, call, slots[i]) >= 0;
  }

  unsigned doubtful = 0;
  uint64_t carried = records[kPerLane].next();
  bool wild = slots[kPerLane] < 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int32_t position = stretch.position(i);
    const uint64_t next = records[i].next();
    const uint64_t prev =
        __shfl_sync(kAllLanes, lane_id() == kWarp - 1 ? carried : next, lane_id() + kWarp - 1);
    carried = next;
    stretch.token[i] = records[i].token;
    wild |= slots[i] < 0;
    doubtful |= (written[i] | !continues_chain(records[i], position, believed[i], prev)) << i;
    const bool hashed = span.first <= position && position < span.end && slots[i] >= 0 &&
                        records[i].exists() && !(written[i] && call.purpose == Purpose::kStep);
    words.reads[i].slot = hashed ? slots[i] : -1;
  }
  if constexpr (kHashes) choose_bytes(state, call, span.request, audited, records, words);
  return __any_sync(kAllLanes, wild) ? (1 << kPerLane) - 1 : doubtful;
}

// One warp, which has found a whole stretch sound for the request in row `row`. Each lane has another
// request's row. Returns those of the `candidates` that name the same pages and expect the same tokens, and
// so need no more checks.
__device__ __forceinline__ unsigned find_repeats(const State& state, const Batch& batch,
                                                 const Stretch& stretch, int32_t row, int32_t my_row,
                                                 unsigned candidates) {
  constexpr int kAtOnce = 4;
  const Indices &table = batch.block_table, &history = batch.history;
  // The position before the stretch counts too. A lane takes every 32nd column.
  const uint32_t last_column = state.page_size.quotient(stretch.base + ReadPlan::kStretch - 1);
  const uint32_t column = min(state.page_size.quotient(max(stretch.base - 1, 0)) + lane_id(), last_column);
  const int64_t page = at(table, column, row);
  // Past the history's end, a harmless address.
  const bool has_history = stretch.base < batch.history_width;
  const char* const believed = address_in(history, has_history ? stretch.position(0) : 0, 0);
  const int64_t apart = has_history ? kWarp * history.stride * history.element_bytes : 0;

  unsigned differ = 0;
  for (unsigned left = candidates; left;) {
    int lanes[kAtOnce];
    int32_t rows[kAtOnce];
    int64_t pages[kAtOnce], tokens[kAtOnce][kPerLane];
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth, left &= left - 1) {
      lanes[nth] = __ffs(left ? left : candidates) - 1;
      rows[nth] = __shfl_sync(kAllLanes, my_row, lanes[nth]);
      pages[nth] = at(table, column, rows[nth]);
      const char* const first = believed + rows[nth] * (history.row_stride * history.element_bytes);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) tokens[nth][i] = load_index(history, first + i * apart);
    }
#pragma unroll
    for (int nth = 0; nth < kAtOnce; ++nth) {
      bool same = pages[nth] == page;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) same &= !has_history | is_believed(stretch.token[i], tokens[nth][i]);
      differ |= unsigned{!same} << lanes[nth];
    }
    for (uint32_t other = column + kWarp; other <= last_column; other += kWarp) {
#pragma unroll
      for (int nth = 0; nth < kAtOnce; ++nth)
        differ |= unsigned{at(table, other, rows[nth]) != at(table, other, row)} << lanes[nth];
    }
  }
  return candidates & ~__reduce_or_sync(kAllLanes, differ);
}

// One warp.
template <bool kHashes>
__device__ __forceinline__ Stretch read_stretch(const State& state, const Call& call, const Span& span,
                                                bool audited, int32_t base) {
  const Batch& batch = call.batch;
  Stretch stretch = {base};
  // After the lane's own positions, the one before the stretch.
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
  int32_t slots[kPerLane + 1];
  if (is_plain(batch)) {
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) slots[i] = locate<true>(state, batch, span, nearest(i)).slot;
  } else {
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) slots[i] = locate(state, batch, span, nearest(i)).slot;
  }

  unsigned doubtful = read_records<kHashes>(state, call, span, audited, slots, believed, stretch);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    // check_span has the first position.
    if (stretch.position(i) <= span.first || stretch.position(i) >= span.end) doubtful &= ~(1 << i);
  }
  stretch.sound = !__any_sync(kAllLanes, doubtful);
  for (; doubtful; doubtful &= doubtful - 1)
    check_position(state, call, span.request, stretch.position(__ffs(doubtful) - 1));
  return stretch;
}

// One warp takes the `nth` stretch of the requests [begin, end).
template <bool kHashes>
__device__ __forceinline__ void read_group(const State& state, const Call& call, int32_t begin, int32_t end,
                                           int32_t nth) {
  constexpr int kPrefetchedRequests = 8;
  const Batch& batch = call.batch;
  for (int32_t first = begin; first < end; first += kWarp) {
    const int32_t request = min(first + lane_id(), end - 1);
    const Span mine = span_of(state, call.batch, request);
    const int32_t my_base = mine.first / kRunLength * kRunLength + nth * ReadPlan::kStretch;
    const unsigned audited = __ballot_sync(kAllLanes, kHashes && call.audits(request));
    unsigned lanes =
        __ballot_sync(kAllLanes, first + lane_id() < end && mine.first < mine.end && my_base < mine.end);
    // Only a whole stretch can be repeated. Most requests share nothing, which their first pages show.
    const int32_t my_end = my_base + ReadPlan::kStretch;
    const bool whole = mine.first <= my_base && my_end <= mine.end && !batch.ring_starts.data &&
                       (my_end <= batch.history_width || my_base >= batch.history_width);
    const int32_t my_slot = whole && (lanes & (lanes - 1)) ? locate(state, batch, mine, my_base).slot : -1;
    // The first request's checks leave the memory idle, so the next few that may repeat it fetch their
    // tokens.
    if ((my_slot == __shfl_sync(kAllLanes, my_slot, 0)) & (my_slot >= 0) &
        (lane_id() <= kPrefetchedRequests)) {
      for (int32_t position = my_base; position < min(int64_t{my_end}, batch.history_width);
           position += kRunLength)
        prefetch(address_in(batch.history, position, mine.row));
    }
    while (lanes) {
      const int lane = __ffs(lanes) - 1;
      const auto of_lane = [&](int32_t value) { return __shfl_sync(kAllLanes, value, lane); };
      const Span span = {first + lane, of_lane(mine.row), of_lane(mine.first), of_lane(mine.end),
                         of_lane(mine.ring_start)};
      const Stretch stretch = read_stretch<kHashes>(state, call, span, audited >> lane & 1, of_lane(my_base));
      lanes &= lanes - 1;
      const bool alike = (my_slot == of_lane(my_slot)) & (my_slot >= 0) & (mine.first == span.first);
      if (const unsigned candidates = __ballot_sync(kAllLanes, alike) & lanes & ~audited;
          candidates && stretch.sound)
        lanes &= ~find_repeats(state, batch, stretch, span.row, mine.row, candidates);
    }
  }
}

// What each request needs once: check_span, and a sample at either end. A warp does one of them for 32
// requests.
constexpr int kChores = 3;

__device__ __noinline__ void do_chore(const State& state, const Call& call, uint32_t task) {
  const int64_t request = task / kChores * kWarp + lane_id();
  if (request >= call.batch.num_requests) return;
  const Span span = span_of(state, call.batch, request);
  task % kChores == 0 ? check_span(state, call, span) : sample_end(state, call, span, task % kChores == 1);
}

// A warp's task is a chore or, after those, a stretch of the ReadPlan.
template <bool kHashes>
__global__ void __launch_bounds__(kReadThreads, blocks_per_multiprocessor(kHashes))
    read_kernel(const __grid_constant__ State state) {
  __shared__ uint32_t ends[ReadPlan::kGroups];
  const ReadPlan& plan = state.control->read_plan;
  static_assert(ReadPlan::kGroups == 2 * kReadThreads);
  const uint32_t low = plan.ends[threadIdx.x], high = plan.ends[kReadThreads + threadIdx.x];
  const uint32_t group_size = plan.group_size;
  const Context& context = block_context(state.control);
  const Call& call = context.call;
  ends[threadIdx.x] = low, ends[kReadThreads + threadIdx.x] = high;
  __syncthreads();
  const auto requests = uint32_t(call.batch.num_requests);
  const uint32_t request_tasks = kChores * ceil_div<uint32_t>(requests, kWarp),
                 tasks = request_tasks + ends[ReadPlan::kGroups - 1];
  // Unless there is much to read, a step leaves half of each multiprocessor to the model's kernel.
  const bool modest = call.purpose == Purpose::kStep && group_size == 1;
  const uint32_t blocks =
      min(gridDim.x, modest ? most_multiprocessors() * blocks_per_multiprocessor(true) / 2 : ~0u);
  if (blockIdx.x >= blocks) return;
  for (auto task = uint32_t(grid_thread() / kWarp); task < tasks; task += blocks * kReadWarps) {
    if (task < request_tasks) {
      do_chore(context.state, call, task);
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
      call.batch.num_requests * stretches + kChores * ceil_div<int64_t>(call.batch.num_requests, kWarp);
  return {reinterpret_cast<void*>(hashes ? read_kernel<true> : read_kernel<false>),
          rounded_blocks(cuda, ceil_div<int64_t>(tasks, kReadWarps), blocks_per_multiprocessor(hashes)),
          kReadThreads};
}

}  // namespace kvcanary::guard
