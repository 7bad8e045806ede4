// Which of a call's new tokens goes to which slot. As the call opens, each token stamps its slot with the
// call's number and its own index. The stamps of earlier calls mean nothing, so the table is never cleared.
#pragma once

#include "guard/batch.h"
#include "guard/scrub_state.h"

namespace kvcanary::guard {

// A stamp's low bits. Above them is the token's index, and above that the call's number.
constexpr uint64_t kHeldAnotherToken = 1;  // later passes see only the new record
constexpr uint64_t kLinked = 2;            // chain.h
constexpr uint64_t kHeldDamage = 4;        // in a ring, bytes that were known to be damaged
constexpr int kStampTokenShift = 3, kStampCallShift = kStampTokenShift + kBatchIndexBits;

// Of two tokens with one slot, the later wins. If the call stores its tokens, each slot joins the queue, of
// which `queued` is the length.
KVC_HD void stamp_writer(const State& state, const Call& call, int64_t token, ReplacedFilter& replaced,
                         uint32_t& queued) {
  const int64_t slot = slot_of_token(call.batch, token), value = at(call.batch.tokens, token);
  if (!in_range(slot, state.num_slots)) return;
  const SlotRecord old = state.record(slot);
  if (request_of_token(call, token) == kNoRequest || old.position == kReservedMark) return;
  const bool held_another = old.position != kUnwrittenMark && old.token != value;
  const bool held_damage =
      call.batch.ring_starts.data && old.exists() && (ScrubState::unpack(state.scrub[slot]).flags & kDamaged);
  const uint64_t before =
      atomic_max(state.writers + slot, call.number << kStampCallShift | token << kStampTokenShift |
                                           (held_damage ? kHeldDamage : 0) | held_another);
  if (old.exists()) replaced.add(int32_t(slot));
  if (!call.writes() || before >> kStampCallShift == call.number) return;
  state.reported[slot] = 0;
  state.queue[atomic_add(&queued, 1)] = {int32_t(slot), kNoRequest};
}

// The token that this call's batch stores in `slot`, or -1. Any slot may be asked about.
KVC_HD int64_t writer_of(const State& state, const Call& call, int64_t slot) {
  const bool valid = in_range(slot, state.num_slots);
  const uint64_t stamp = state.writers[valid ? slot : 0];
  const bool current = valid && stamp >> kStampCallShift == call.number;
  return current ? int64_t(stamp >> kStampTokenShift & kMaxBatchSize) : -1;
}

// For a slot that has a record.
KVC_HD bool is_replaced(const State& state, const Call& call, int32_t slot) {
  return state.control->replaced.may_have(slot) && writer_of(state, call, slot) >= 0;
}

struct NewToken {
  bool live;     // neither padding, nor dumped in a reserved page, nor out of range
  int32_t slot;  // -1 unless it is live and no later token takes its slot
  int32_t position;
  int64_t token;
};

KVC_HD NewToken new_token(const State& state, const Call& call, int64_t index) {
  const int64_t slot = slot_of_token(call.batch, index), writer = writer_of(state, call, slot);
  return {writer >= 0, writer == index ? int32_t(slot) : -1,
          int32_t(clamped<int64_t>(at(call.batch.positions, index), kLowestPosition, INT32_MAX)),
          at(call.batch.tokens, index)};
}

// A slot whose record and bytes are yet to come: a request computes, in this step, a prefix that others
// share.
struct Pending {
  int64_t token = -1, request = kNoRequest;
  int64_t position = kMaxPosition;  // no request reads this one, so it means that nothing is pending
};

KVC_HD Pending pending_in(const State& state, const Call& call, int64_t slot) {
  const int64_t token = writer_of(state, call, slot);
  if (token < 0) return {};
  const int64_t request = request_of_token(call, token), position = at(call.batch.positions, token);
  if (request == kNoRequest) return {};  // the caller has changed the batch since it was stamped
  return position >= span_of(state, call.batch, request).end ? Pending{token, request, position} : Pending{};
}

}  // namespace kvcanary::guard
