// Which slots a call hashes, and the comparison of their bytes.
//
// A page counts the verifies that include it, and each of its slots has a deadline on that count. So a slot
// is hashed on time however its readers come and go, and bytes that no request reads are never hashed.
#pragma once

#include "guard/batch.h"

namespace kvcanary::guard {

enum class Hashing { kNone, kDue, kAll };

// Counts this call as a visit to the slot's page, once however many readers it has, and returns the count.
// `clock` may be from before or after another reader's store: both lead to the same value.
KVC_HD uint32_t visit_page(const State& state, uint64_t call, int64_t slot, uint64_t clock) {
  if (uint32_t(clock >> 32) == uint32_t(call)) return uint32_t(clock);
  const uint32_t visits = uint32_t(clock) + 1;
  atomic_store(state.clock_of(slot), call << 32 | visits);
  return visits;
}

// A deadline that is not within the coming period has passed, which also holds when the count wraps.
KVC_HD bool is_due(const State& state, uint32_t due, uint32_t visits) {
  return due - visits - 1 >= state.scrub_period;
}

// For a slot that was just hashed, in a closing pass. The phase changes from call to call and fits a window,
// so that a slot which is soon rewritten is not always missed.
KVC_HD void schedule_first_scrub(const State& state, int64_t slot) {
  const bool short_lived = state.window && uint32_t(state.window) < state.scrub_period;
  const uint32_t phase = uint32_t((mix(state.control->call << 28 | slot / 16) >> 32) *
                                      (short_lived ? state.window : state.scrub_period) >>
                                  32);
  state.due[slot] = uint32_t(*state.clock_of(slot)) + 1 + phase;
}

// For a slot whose bytes have moved, which is when they most often go wrong.
KVC_HD void make_due(const State& state, int64_t slot) { state.due[slot] = uint32_t(*state.clock_of(slot)); }

// After any hashing. A slot that was on time keeps its phase; the late ones, which may be many, are spread
// again.
KVC_HD void reschedule(const State& state, int64_t slot, bool scrubbing) {
  const uint32_t visits = uint32_t(*state.clock_of(slot)), due = state.due[slot];
  if (scrubbing && due == visits) {
    state.due[slot] = visits + state.scrub_period;
  } else if (is_due(state, due, visits)) {
    schedule_first_scrub(state, slot);
  }
}

// Opening pass: has the slot hashed in this call. Of all who ask, the lowest row is named if it differs.
KVC_HD void claim(const State& state, uint64_t call, int64_t slot, int64_t row) {
  const uint64_t old = atomic_max(state.claims + slot, call << kStampBits | (kStampMask - row));
  if (old >> kStampBits != call)
    state.queue[atomic_add(&state.control->queued[call % 2], 1)] = uint32_t(slot);
}

// Leaves only the lowest bit set, and returns its index; -1 if there is none.
KVC_HD int keep_lowest(uint64_t* bits, uint32_t words) {
  int lowest = -1;
  for (uint32_t word = 0; word < words; ++word) {
    bits[word] = lowest < 0 ? bits[word] & -bits[word] : 0;
    if (bits[word] == 0) continue;
    for (lowest = word * 64; !(bits[word] >> lowest % 64 & 1);) ++lowest;
  }
  return lowest;
}

// A hashing job tells the back end how many items it has and each one's slot (negative: none), may `flag`
// each source by its digest, and then gets to `finish` the slot with a bit for each flagged source. Its `kv`
// is valid only if some source was flagged, or with kStoresKv.
struct CompareQueuedBytes {
  static constexpr bool kFindNonFinite = false, kStoresKv = false;
  const Batch* batch;  // null where no request asks
  bool scrubbing;

  KVC_HD int64_t count(const State& state) const { return state.control->queued[state.control->call % 2]; }
  KVC_HD int64_t slot(const State& state, int64_t item) const { return state.queue[item]; }
  KVC_HD bool flag(const State& state, int64_t slot, int source, RowDigest found) const {
    return found.digest != state.digests_of(slot)[source];
  }

  KVC_HD void finish(const State& state, int64_t item, int64_t slot, uint64_t kv, uint64_t* flagged) const {
    if (item == 0) {
      atomic_add(&state.control->counters.slots_hashed, count(state));
      if (scrubbing) atomic_add(&state.control->counters.slots_not_hashed, -count(state));
    }
    reschedule(state, slot, scrubbing);
    uint64_t differs = 0;
    for (uint32_t word = 0; word < state.log.source_words; ++word) differs |= flagged[word];
    if (differs)
      report(state, slot, state.records[slot].position, finding(kBytes, state.records[slot].kv, kv), flagged);
  }

  KVC_HD_COLD void report(const State& state, int64_t slot, int64_t position, Finding result,
                          const uint64_t* flagged) const {
    if (!batch) return state.report({false, 0, position, slot}, result, flagged);
    const int64_t row = kStampMask - (state.claims[slot] & kStampMask);
    if (pending_in(state, *batch, slot).position < span_of(state, *batch, row).end) return;
    state.report(place_of(*batch, row, position, slot), result, flagged);
  }
};

}  // namespace kvcanary::guard
