// The host's side of the log and the counters. Nothing here touches a device.
#include "common/error.h"
#include "guard/handle.h"

namespace kvcanary {

void guard::take_violation(const Log& log, Violation* violation, uint64_t* source_bits) {
  const uint64_t sequence = *log.taken;
  LogEntry* entry = log.entry(sequence);
  if (__atomic_load_n(&entry->ready, __ATOMIC_ACQUIRE) != sequence + 1)
    return deliver(Violation{}, violation);
  const int64_t count = atomic_load(&entry->count);
  deliver(Violation{.reasons = entry->finding.reasons,
                    .has_request = entry->place.has_request,
                    .request = entry->place.request,
                    .position = entry->place.position,
                    .slot = entry->place.slot,
                    .step = entry->step,
                    .count = count,
                    .expected = entry->finding.expected,
                    .found = entry->finding.found,
                    .last_good_step = entry->last_good_step,
                    .key = entry->key},
          violation);
  if (source_bits) std::copy_n(log.source_bits(entry), log.source_words, source_bits);
  entry->count_taken = count;
  __atomic_store_n(log.taken, sequence + 1, __ATOMIC_RELEASE);
}

Status guard_next_violation(Guard* guard, Violation* violation, uint64_t* source_bits) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    guard::take_violation(guard->state.log, violation, source_bits);
  });
}

Status guard_stats(const Guard* guard, GuardStats* stats) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    const guard::Totals totals = guard->state.host->totals;
    deliver(GuardStats{.steps = totals.steps,
                       .slots_recorded = totals.slots_recorded,
                       .slots_checked = totals.slots_checked,
                       .slots_skipped = totals.slots_skipped,
                       .slots_without_history = totals.slots_without_history,
                       .slots_hashed = totals.slots_hashed,
                       .slots_not_hashed = totals.slots_not_hashed,
                       .bytes_per_slot = guard->state.bytes_per_slot,
                       .violations_found = totals.violations_found,
                       .violations_dropped = totals.violations_dropped,
                       .slots_recorded_blank = totals.slots_recorded_blank,
                       .keeps_tags = guard->state.digests.are_tags()},
            stats);
  });
}

}  // namespace kvcanary
