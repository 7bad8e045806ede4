// What a step, verify, audit and sweep ask of the records that are read.
#pragma once

#include "guard/writers.h"

namespace kvcanary::guard {

struct Expectation {
  int64_t position;
  int64_t token;
  int64_t previous_slot;    // outside the cache: there is none to chain to
  const int64_t* identity;  // null: unknown
};

KVC_HD bool is_believed(int64_t token, int64_t believed) {
  return (believed == kUnknownToken) | (token == believed);
}

KVC_HD Finding compare_token(const Expectation& expected, int64_t token, int64_t position) {
  Finding result;
  if (!is_believed(token, expected.token)) result.add(kToken, expected.token, token);
  if (position != expected.position) result.add(kPosition, expected.position, position);
  return result;
}

// The common case, which needs only values that are in registers: the record is the expected one, and it is
// linked to the one before. Whatever else a request reads goes to check_position.
KVC_HD bool continues_chain(const SlotRecord& record, int32_t position, int64_t token, uint64_t prev) {
  return !compare_token({position, token, -1, nullptr}, record.token, record.position).reasons &
         (record.prev == prev);
}

KVC_HD Finding missing_record(int32_t mark) {
  return finding(mark == kReservedMark ? kReservedPage : mark == kFreedMark ? kFreed : kUnwritten, -1, -1);
}

KVC_HD Finding check_record(const State& state, int64_t slot, const Expectation& expected) {
  const SlotRecord record = state.record(slot);
  if (!record.exists()) return missing_record(record.position);
  Finding result = compare_token(expected, record.token, record.position);

  // A link that holds passes the identity on, so only a slot without one needs its own compared.
  const int64_t identity = state.identities[slot];
  const bool chained = state.has_record(expected.previous_slot);
  const uint64_t prev = chained                  ? state.record(expected.previous_slot).next()
                        : expected.position == 0 ? anchor(identity)
                                                 : record.prev;
  if (expected.identity && (!chained || record.prev != prev) && identity != *expected.identity)
    result.add(kIdentity, *expected.identity, identity);
  if (record.prev != prev) result.add(kChain, prev, record.prev);
  return result;
}

// The same, of the token that this step is about to store in the slot.
KVC_HD Finding check_pending(const State& state, const Batch& batch, const Pending& pending,
                             const Expectation& expected) {
  Finding result = compare_token(expected, at(batch.tokens, pending.token), pending.position);
  const int64_t identity = identity_of(batch, span_of(state, batch, pending.request));
  if (identity != *expected.identity) result.add(kIdentity, *expected.identity, identity);
  return result;
}

KVC_HD int32_t slot_before(const State& state, const Batch& batch, const Span& span, int32_t position) {
  return position > span.first ? locate(state, batch, span, position - 1).slot : -1;
}

// All the rules, for one position that a request reads.
KVC_HD_COLD void check_position(const State& state, const Call& call, int32_t request, int32_t position) {
  const Batch& batch = call.batch;
  const Span span = span_of(state, batch, request);
  const Located here = locate(state, batch, span, position);
  const int32_t previous_slot = slot_before(state, batch, span, position);
  if (here.slot < 0) {
    state.skip_slot();
    // One report for a bad table entry, not one for each of its positions.
    const bool same_entry = position > span.first && previous_slot < 0 &&
                            state.page_size.remainder(cell_of(state, batch, span, position)) != 0;
    if (!same_entry)
      state.report(call, place_of(batch, request, position, -1), finding(kRange, here.limit, here.index));
    return;
  }

  const int64_t identity = identity_of(batch, span);
  Expectation expected = {position, believed_token(batch, span, position), previous_slot, &identity};
  Finding result = check_record(state, here.slot, expected);
  const Pending pending = pending_in(state, call, here.slot);
  const bool own_ring_wraps = pending.request == request && batch.ring_starts.data;
  // The forward reads these bytes and then replaces them, so a step cannot hash them again.
  if (own_ring_wraps && call.purpose == Purpose::kStep && (state.writers[here.slot] & kHeldDamage)) {
    state.blame(call, here.slot);
    atomic_store(&state.control->progress.read_known_damage, 1);
  }
  if (pending.token >= 0 && !own_ring_wraps) {
    const Finding incoming = check_pending(state, batch, pending, expected);
    if (incoming.reasons && !result.reasons) {
      result = finding(kCollision, request_id(batch, request), request_id(batch, pending.request));
    } else if (pending.position == position) {
      state.skip_slot();
      result = incoming;
    }
  } else if (result.reasons && pending_in(state, call, previous_slot).position == position - 1) {
    expected.previous_slot = -1;
    result = check_record(state, here.slot, expected);
  }
  state.report(call, place_of(batch, request, position, here.slot), result);
}

// Once per request: its counts, its lengths, and its first position, which has no link to go by.
KVC_HD void check_span(const State& state, const Call& call, const Span& span) {
  if (span.problem.reasons) state.report(call, place_of(call.batch, span.request, -1, -1), span.problem);
  const int64_t slots = span.end - span.first;
  if (slots == 0) return;
  Control& control = *state.control;
  const int64_t without_history = std::min(span.end - call.batch.history_width, slots);
  atomic_add(&control.tally.slots_seen, slots);
  if (call.is_step()) atomic_add(&control.tally.slots_read_by_step, slots);
  if (without_history > 0) atomic_add(&control.totals.slots_without_history, without_history);

  const int32_t slot = locate(state, call.batch, span, span.first).slot, safe = std::max(slot, 0);
  const int64_t identity = identity_of(call.batch, span),
                token = believed_token(call.batch, span, span.first);
  const SlotRecord record = state.record(safe);
  const bool same_identity = state.identities[safe] == identity;
  const bool sound =
      continues_chain(record, span.first, token, span.first == 0 ? anchor(identity) : record.prev);
  if (slot < 0 || !same_identity || !sound || is_replaced(state, call, slot))
    check_position(state, call, span.request, span.first);
}

}  // namespace kvcanary::guard
