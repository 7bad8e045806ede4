// The first thing that every call does, and how its counts reach the host.
#pragma once

#include "guard/writers.h"

namespace kvcanary::guard {

// This and the rest run on one thread, while no other pass does.
KVC_HD void settle_tally(const State& state) {
  Totals totals = state.control->totals;
  const Tally tally = state.control->tally;
  const int64_t bytes = tally.spare_bytes + tally.bytes_sampled, sampled = bytes / state.bytes_per_slot;
  const int64_t hashed = tally.slots_queued + sampled;
  totals.slots_checked += tally.slots_seen - tally.slots_skipped;
  totals.slots_skipped += tally.slots_skipped;
  totals.slots_hashed += hashed;
  totals.slots_not_hashed += std::max<int64_t>(tally.slots_read_by_step - hashed, 0);
  totals.violations_found = state.control->log.found;
  totals.violations_dropped = state.control->log.dropped;
  state.control->totals = totals;
  state.control->tally = {.spare_bytes = bytes - sampled * state.bytes_per_slot};
}

KVC_HD void publish_totals(const State& state) {
  settle_tally(state);
  state.host->totals = state.control->totals;
}

// Fills in the call's numbers. They live on the device, so a replayed graph moves on as eager calls would.
KVC_HD void number_call(const State& state, Call& call) {
  Control& control = *state.control;
  const Call& last = control.call;
  const bool verifies = call.purpose == Purpose::kVerify;
  call.number = last.number + 1;
  call.step = last.step + call.is_step();
  call.forward_step = verifies ? call.step - 1 : call.writes() ? call.step : last.forward_step;
  call.last_verify_step = verifies ? call.step : last.last_verify_step;

  // Not at every call: a kernel's end waits for its writes to the host.
  const bool outstanding = state.log.outstanding();
  outstanding || call.number % 31 == 0 ? publish_totals(state) : settle_tally(state);
  if (outstanding) state.log.refresh();
  call.found_before = control.log.found;
  call.logged_before = control.log.written;
  control.totals.steps = call.step;
  control.progress = {};
}

KVC_HD int64_t tokens_to_stamp(const Call& call) {
  return call.purpose == Purpose::kSlots ? 0 : call.batch.num_tokens;
}

}  // namespace kvcanary::guard
