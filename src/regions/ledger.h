// How findings and counters reach the host. The log is the Guard's.
#pragma once

#include "common/team.h"
#include "guard/log.h"

namespace kvcanary::regions {

// Each only ever rises, so the host may read them while they change.
struct Counters {
  int64_t steps, slots_recorded, slots_checked, slots_skipped, slots_without_history, bytes_checked,
      bytes_skipped, violations_found, violations_dropped;
};

struct Ledger {
  struct OnDevice {
    guard::LogCursor cursor;
    Counters counters;
    int64_t bytes_due;  // those that were to be vouched for, whether hashed or left to another turn
    uint64_t logged_before;
  };
  struct OnHost {
    uint64_t taken;
    Counters counters;
  };

  guard::Log log;
  OnDevice* device;
  OnHost* host;

  KVC_HD Counters& counters() const { return device->counters; }

  // One team calls this before it reports anything, and `close` afterwards.
  KVC_HD void open(bool is_step) const {
    if (Team::member() == 0) {
      log.refresh();
      device->logged_before = log.cursor->written;
      counters().steps += is_step;
    }
    Team::sync();
  }

  // `last_good_step(slot)` dates a finding of changed bytes, which the log has held back until now.
  template <class Date>
  KVC_HD void close(Date&& last_good_step) const {
    Team::sync();
    const uint64_t end = atomic_load(&log.cursor->written);
    for (uint64_t sequence = device->logged_before + Team::member(); sequence < end;
         sequence += Team::size()) {
      guard::LogEntry* const entry = log.entry(sequence);
      if (entry->finding.reasons != kBytes) continue;
      entry->last_good_step = last_good_step(entry->place.slot);
      log.release(sequence);
    }
    if (Team::member() != 0) return;
    Counters totals = counters();
    totals.bytes_skipped = device->bytes_due - totals.bytes_checked;
    totals.violations_found = log.cursor->found;
    totals.violations_dropped = log.cursor->dropped;
    host->counters = totals;
  }
};

}  // namespace kvcanary::regions
