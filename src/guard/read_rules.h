// What verify, audit and sweep ask of the records that a step reads.
#pragma once

#include "guard/scrub.h"

namespace kvcanary::guard {

struct Expectation {
  int64_t position;
  int64_t token;
  int64_t previous_slot;    // outside the cache: there is none to chain to
  const int64_t* identity;  // null: unknown
};

KVC_HD Finding missing_record(const Record& record) {
  return finding(record.position == kReservedMark ? kReservedPage
                 : record.position == kFreedMark  ? kFreed
                                                  : kUnwritten,
                 -1, -1);
}

KVC_HD Finding check_record(const State& state, int64_t slot, const Expectation& expected) {
  const Record record = state.records[slot];
  if (record.position < kLowestPosition) return missing_record(record);
  Finding result;
  if (expected.token != kUnknownToken && record.token != expected.token)
    result.add(kToken, expected.token, record.token);
  if (record.position != expected.position) result.add(kPosition, expected.position, record.position);

  // A link that holds passes the identity on, so only a slot without one needs its own compared.
  const bool chained = in_range(expected.previous_slot, state.num_slots) &&
                       state.records[expected.previous_slot].position >= kLowestPosition;
  const uint64_t prev = chained                  ? link(state.records[expected.previous_slot])
                        : expected.position == 0 ? anchor(state.identities[slot])
                                                 : record.prev;
  if (expected.identity && (!chained || record.prev != prev) &&
      state.identities[slot] != *expected.identity) {
    result.add(kIdentity, *expected.identity, state.identities[slot]);
  }
  if (record.prev != prev) result.add(kChain, prev, record.prev);
  return result;
}

// The same, of the token that this step is about to store in the slot.
KVC_HD Finding check_pending(const Batch& batch, const Pending& pending, const Expectation& expected) {
  const int64_t token = at(batch.tokens, pending.token), identity = identity_of(batch, pending.row);
  Finding result;
  if (expected.token != kUnknownToken && token != expected.token) result.add(kToken, expected.token, token);
  if (pending.position != expected.position) result.add(kPosition, expected.position, pending.position);
  if (identity != *expected.identity) result.add(kIdentity, *expected.identity, identity);
  return result;
}

// Opening pass, once per request.
KVC_HD void count_request(const State& state, const Batch& batch, const Span& span, bool is_step) {
  Counters& counters = state.control->counters;
  const int64_t slots = span.end - span.first;
  const int64_t without_history = std::min(span.end - batch.history_width, slots);
  if (slots > 0) atomic_add(&counters.slots_seen, slots);
  if (slots > 0 && is_step) atomic_add(&counters.slots_not_hashed, slots);
  if (without_history > 0) atomic_add(&counters.slots_without_history, without_history);
}

// Closing pass, once per request.
KVC_HD void check_span(const State& state, const Batch& batch, const Span& span) {
  if (span.problem.reasons) state.report(place_of(batch, span.row, -1, -1), span.problem);
}

// Closing pass. Returns the position's slot, or -1.
KVC_HD int32_t check_position(const State& state, const Batch& batch, const Span& span, int32_t position,
                              int32_t previous_slot) {
  const Located here = locate(state, batch, span, position);
  if (here.slot < 0) {
    state.skip_slot();
    // One report for a bad table entry, not one for each of its positions.
    const bool same_entry = position > span.first && previous_slot < 0 &&
                            state.page_size.remainder(cell_of(state, batch, span, position)) != 0;
    if (!same_entry)
      state.report(place_of(batch, span.row, position, -1), finding(kRange, here.limit, here.index));
    return -1;
  }

  const int64_t identity = identity_of(batch, span.row);
  Expectation expected = {position, believed_token(batch, span.row, position), previous_slot, &identity};
  Finding result = check_record(state, here.slot, expected);
  const Pending pending = pending_in(state, batch, here.slot);
  const bool own_ring_wraps = pending.row == span.row && batch.ring_starts.data;
  if (pending.token >= 0 && !own_ring_wraps) {
    const Finding incoming = check_pending(batch, pending, expected);
    if (incoming.reasons && !result.reasons) {
      result = finding(kCollision, place_of(batch, span.row, -1, -1).request,
                       place_of(batch, pending.row, -1, -1).request);
    } else if (pending.position == position) {
      state.skip_slot();
      result = incoming;
    }
  } else if (result.reasons && pending_in(state, batch, previous_slot).position == position - 1) {
    expected.previous_slot = -1;
    result = check_record(state, here.slot, expected);
  }
  state.report(place_of(batch, span.row, position, here.slot), result);
  return here.slot;
}

KVC_HD int32_t slot_before(const State& state, const Batch& batch, const Span& span, int32_t position) {
  return position > span.first ? locate(state, batch, span, position - 1).slot : -1;
}

// The opt-in job for NaN and Inf where attention multiplies by zero: item (r, offset) is that slot of request
// r's last page, if it is past the request's end. The reserved pages follow the requests.
struct ScanPadding {
  static constexpr bool kFindNonFinite = true, kStoresKv = false;
  Batch batch;

  KVC_HD int64_t count(const State& state) const {
    return (batch.num_requests + state.num_reserved_pages) * state.page_size.value;
  }
  KVC_HD int64_t slot(const State& state, int64_t item) const { return place(state, item).slot; }
  KVC_HD bool flag(const State&, int64_t, int, RowDigest found) const { return found.non_finite; }

  KVC_HD void finish(const State& state, int64_t item, int64_t, uint64_t, uint64_t* flagged) const {
    if (keep_lowest(flagged, state.log.source_words) >= 0)
      state.report(place(state, item), finding(kNonFinite, -1, -1), flagged);
  }

  KVC_HD Place place(const State& state, int64_t item) const {
    const int64_t page_size = state.page_size.value, row = item / page_size, offset = item % page_size;
    if (row >= batch.num_requests)
      return {false, 0, -1, state.reserved_pages[row - batch.num_requests] * page_size + offset};
    const Span span = span_of(state, batch, row);
    const Query query = query_of(batch, row);
    const int64_t end = span.end + (query.end - query.begin), position = end / page_size * page_size + offset;
    const bool wrapped = batch.ring_starts.data && position >= state.ring_size;
    const bool unused = !span.problem.reasons && end % page_size != 0 && position >= end && !wrapped;
    return place_of(batch, row, position, unused ? locate(state, batch, span, int32_t(position)).slot : -1);
  }
};

}  // namespace kvcanary::guard
