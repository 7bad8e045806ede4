// The host's side of the log and the counters. Nothing here touches a device.
#include "common/error.h"
#include "guard/handle.h"

namespace kvcanary {

Status guard_next_violation(Guard* guard, Violation* violation, uint64_t* source_bits) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    const guard::Log& log = guard->state.log;
    const uint64_t sequence = *log.taken;
    guard::LogEntry* entry = log.entry(sequence);
    if (__atomic_load_n(&entry->ready, __ATOMIC_ACQUIRE) != sequence + 1)
      return deliver(Violation{}, violation);
    deliver(Violation{.reasons = entry->finding.reasons,
                      .has_request = entry->place.has_request,
                      .request = entry->place.request,
                      .position = entry->place.position,
                      .slot = entry->place.slot,
                      .step = entry->step,
                      .count = atomic_load(&entry->count),
                      .expected = entry->finding.expected,
                      .found = entry->finding.found},
            violation);
    if (source_bits) std::copy_n(log.source_bits(entry), log.source_words, source_bits);
    __atomic_store_n(log.taken, sequence + 1, __ATOMIC_RELEASE);
  });
}

Status guard_stats(const Guard* guard, GuardStats* stats) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    const guard::HostHeader host = *guard->state.host;
    deliver(GuardStats{.steps = host.counters.steps,
                       .slots_recorded = host.counters.slots_recorded,
                       .slots_checked = host.counters.slots_seen - host.counters.slots_skipped,
                       .slots_skipped = host.counters.slots_skipped,
                       .slots_without_history = host.counters.slots_without_history,
                       .slots_hashed = host.counters.slots_hashed,
                       .slots_not_hashed = host.counters.slots_not_hashed,
                       .bytes_per_slot = guard->bytes_per_slot,
                       .violations_found = host.log.found,
                       .violations_dropped = host.log.dropped,
                       .slots_recorded_blank = host.counters.slots_recorded_blank},
            stats);
  });
}

}  // namespace kvcanary
