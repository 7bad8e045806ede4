// verify and audit on the GPU. The opening kernel is a screen: it streams through the records, claims the
// slots to hash, and only notes whether anything looked wrong. The closing kernel hashes, and applies the
// full rules of read_rules.h if the screen asks for them. The screen may cry wolf, but must pass nothing that
// the rules refuse.
#include "guard/calls.h"
#include "guard/passes.cuh"
#include "guard/read_rules.h"

namespace kvcanary::guard {
namespace {

constexpr int kScreenThreads = 128;
constexpr int kPerLane = 4;  // records in flight
constexpr int kWarpStretch = kPerLane * kWarp;
constexpr int kBlockStretch = kPerLane * kScreenThreads;

// One warp takes kWarpStretch positions from `base`. Each lane compares its link with the next position's
// `prev`, so the stretch's edge costs one more word, not one more link. Lanes past the end repeat the last
// position.
template <Hashing hashing>
__device__ __forceinline__ bool screen_stretch(const State& state, const Batch& batch, const Span& span,
                                               uint64_t call, int32_t base) {
  const int32_t last = span.end - 1;
  const auto position = [&](int i) { return min(base + i * kWarp + lane_id(), last); };
  bool wrong = false;

  int32_t slot[kPerLane + 1];
  const auto find_slots = [&](auto plain) {
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i)
      slot[i] =
          locate<plain.value>(state, batch, span, i < kPerLane ? position(i) : min(base + kWarpStretch, last))
              .slot;
  };
  is_plain(batch) ? find_slots(std::true_type()) : find_slots(std::false_type());

  longlong2 head[kPerLane];  // token and position
  uint64_t prev[kPerLane + 1], clock[kPerLane];
  uint32_t due[kPerLane];
  int64_t believed[kPerLane];
#pragma unroll
  for (int i = 0; i <= kPerLane; ++i) {
    const int32_t safe = max(slot[i], 0);
    prev[i] = __ldg(&state.records[safe].prev);
    if (i == kPerLane) break;
    head[i] = __ldg(reinterpret_cast<const longlong2*>(state.records + safe));
    if constexpr (hashing == Hashing::kDue) {
      due[i] = __ldg(state.due + safe);
      clock[i] = __ldcg(state.clock_of(safe));
    }
  }
  if (batch.history_width > 0) {
    const auto width = int32_t(batch.history_width);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) believed[i] = at(batch.history, min(position(i), width - 1), span.row);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      wrong |= (position(i) < width) & (believed[i] != kUnknownToken) & (believed[i] != head[i].x);
  }

#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const uint64_t following = __shfl_sync(kAllLanes, lane_id() == 0 ? prev[i + 1] : prev[i], lane_id() + 1);
    wrong |= (slot[i] < 0) | (head[i].y != position(i));
    wrong |= (position(i) < last) & (link(prev[i], head[i].x, head[i].y) != following);
  }

  if constexpr (hashing != Hashing::kNone) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (slot[i] < 0 || base + i * kWarp + lane_id() > last) continue;
      const bool wanted =
          hashing == Hashing::kAll || is_due(state, due[i], visit_page(state, call, slot[i], clock[i]));
      if (wanted && head[i].y >= kLowestPosition) claim(state, call, slot[i], span.row);
    }
  }
  return wrong;
}

// What the stretches leave out: a span's problem, and its first slot's tie to the identity.
__device__ bool screen_request(const State& state, const Batch& batch, int64_t row, bool is_step) {
  const Span span = span_of(state, batch, row);
  count_request(state, batch, span, is_step);
  if (span.first == span.end) return span.problem.reasons;
  const int32_t slot = max(locate(state, batch, span, span.first).slot, 0);
  const int64_t identity = identity_of(batch, row);
  return (state.identities[slot] != identity) |
         (span.first == 0 && state.records[slot].prev != anchor(identity));
}

// One warp: stamps a new token, and looks for a request that reads the record which it is about to replace.
// That record's position says where in each table to look.
__device__ bool screen_token(const State& state, const Batch& batch, uint64_t call, int64_t token) {
  const int64_t slot = slot_of_token(batch, token);
  if (!in_range(slot, state.num_slots)) return false;
  const int64_t position = state.records[slot].position;
  if (lane_id() == 0) stamp_writer(state, batch, call, token);
  bool read = false;
  for (int64_t row = lane_id(); position >= 0 && row < batch.num_requests; row += kWarp) {
    const Span span = span_of(state, batch, row);
    if (position < span.first || position >= span.end ||
        locate(state, batch, span, int32_t(position)).slot != slot)
      continue;
    read |= !batch.ring_starts.data || row != row_of_token(batch, token);
  }
  return read;
}

// The first `chore_blocks` blocks open the call, then give a thread to each request's start and a warp to
// each new token. After them each request has `splits` blocks, which stride over its positions.
template <Hashing hashing>
__global__ void __launch_bounds__(kScreenThreads)
    screen_kernel(const __grid_constant__ State state, const __grid_constant__ Batch batch,
                  unsigned chore_blocks, Divisor splits) {
  constexpr bool kIsStep = hashing != Hashing::kAll;
  const uint64_t call = state.control->next_call;
  bool wrong = false;
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) state.begin_call();
    if (threadIdx.x == kWarp && kIsStep) atomic_add(&state.control->counters.steps, 1);
  } else if (blockIdx.x < chore_blocks) {
    const int64_t chore = grid_thread() - kScreenThreads,
                  token = chore / kWarp - ceil_div<int64_t>(batch.num_requests, kWarp);
    if (chore < batch.num_requests) wrong = screen_request(state, batch, chore, kIsStep);
    if (in_range(token, batch.num_tokens)) wrong = screen_token(state, batch, call, token);
  } else {
    const uint32_t block = blockIdx.x - chore_blocks;
    const Span span = span_of(state, batch, splits.quotient(block));
    int32_t base = span.first + splits.remainder(block) * kBlockStretch + threadIdx.x / kWarp * kWarpStretch;
    for (; base < span.end; base += splits.value * kBlockStretch)
      wrong |= screen_stretch<hashing>(state, batch, span, call, base);
  }
  if (wrong) atomic_store(&state.control->suspect_call, call);
}

__device__ __noinline__ void apply_rules(const State& state, const Batch& batch) {
  const int64_t splits = ceil_div<int64_t>(4 * gridDim.x, batch.num_requests);
  for (int64_t part = blockIdx.x; part < batch.num_requests * splits; part += gridDim.x) {
    const Span span = span_of(state, batch, part / splits);
    const int64_t offset = part % splits * blockDim.x + threadIdx.x;
    if (offset == 0) check_span(state, batch, span);
    for (int64_t position = span.first + offset; position < span.end; position += splits * blockDim.x) {
      check_position(state, batch, span, int32_t(position),
                     slot_before(state, batch, span, int32_t(position)));
    }
  }
}

template <Hashing hashing>
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    resolve_kernel(const __grid_constant__ State state, const __grid_constant__ Batch batch) {
  const bool suspect = state.control->suspect_call == state.control->call;
  if (grid_thread() == 0) state.end_call();
  if constexpr (hashing != Hashing::kNone) {
    work_on_job(state, CompareQueuedBytes{&batch, hashing == Hashing::kDue}, blockIdx.x, gridDim.x);
  }
  if (suspect) apply_rules(state, batch);
}

template <Hashing hashing>
void verify_with(Cuda cuda, const State& state, const Batch& batch) {
  // A table may be far wider than its requests are long, so do not give every column a block.
  int64_t longest = std::min(batch.table_width * state.page_size.value, kMaxPosition);
  if (state.window) longest = std::min<int64_t>(longest, state.window);
  const int64_t affordable =
      ceil_div<int64_t>(32 * cuda.multiprocessors, std::max<int64_t>(batch.num_requests, 1));
  const int64_t splits = std::clamp<int64_t>(ceil_div<int64_t>(longest, kBlockStretch), 1, affordable);
  const auto chore_blocks =
      unsigned(1 + ceil_div<int64_t>(round_up<int64_t>(batch.num_requests, kWarp) + batch.num_tokens * kWarp,
                                     kScreenThreads));
  launch<screen_kernel<hashing>>(cuda, {chore_blocks + unsigned(batch.num_requests * splits), kScreenThreads},
                                 state, batch, chore_blocks, Divisor(uint32_t(splits)));

  const int64_t slots = batch.num_requests * longest;
  const Grid rules_only = {capped_blocks(cuda, ceil_div<int64_t>(slots, kHashThreads), 1), kHashThreads};
  launch<resolve_kernel<hashing>>(cuda, hashing == Hashing::kNone ? rules_only : job_grid(cuda, state, slots),
                                  state, batch);
}

}  // namespace

void verify(Cuda cuda, const State& state, const Batch& batch, Hashing hashing) {
  switch (hashing) {
    case Hashing::kNone:
      return verify_with<Hashing::kNone>(cuda, state, batch);
    case Hashing::kDue:
      return verify_with<Hashing::kDue>(cuda, state, batch);
    case Hashing::kAll:
      return verify_with<Hashing::kAll>(cuda, state, batch);
  }
}

}  // namespace kvcanary::guard
