// The violation log: a ring in host memory that kernels append to and the host takes from, with no launch and
// no wait. A table on the device turns a repeat into a count.
#pragma once

#include "common/atomics.h"
#include "digest/record.h"
#include "kvcanary/guard.h"

namespace kvcanary::guard {

struct Finding {
  uint32_t reasons = 0;
  int64_t expected = 0, found = 0;  // of the first reason

  KVC_HD void add(Reason reason, int64_t expected_value, int64_t found_value) {
    if (!reasons) expected = expected_value, found = found_value;
    reasons |= reason;
  }
};

KVC_HD Finding finding(Reason reason, int64_t expected, int64_t found) { return {reason, expected, found}; }

struct Place {
  bool has_request;
  int64_t request, position, slot;
};

// In the ring, an entry's source bits follow it.
struct LogEntry {
  uint64_t ready;  // its sequence number + 1, stored last
  Place place;
  Finding finding;
  int64_t step, last_good_step;
  uint64_t key;
  int64_t count;
  int64_t count_taken;  // what the host saw of `count` when it took the entry
};

struct LogCell {
  uint64_t key;    // 0: free
  uint64_t entry;  // a sequence number + 1, 0 until its finder has one, or kDropped
};

// The ring has two shares of `capacity` entries each. The first takes violations as they come. Once that is
// full, the second takes one for each request and set of reasons, so that one long bad request hides no
// other.
enum Share { kBySlot, kByRequest, kShares };

// On the device.
struct LogCursor {
  uint64_t written;
  uint64_t taken;  // the host's, as it stood when this call began
  uint64_t used[kShares];
  int64_t found, dropped;
  int64_t last_drop_step;
};

// The one rule for "the same violation": its slot, reasons and sources. Without a slot, the request, position
// and bad value tell violations apart.
KVC_HD uint64_t violation_key(const Place& place, const Finding& finding, const uint64_t* sources,
                              uint32_t source_words) {
  uint64_t key = mix(mix(finding.reasons) ^ place.slot);
  if (place.slot < 0) key = mix(link(key, place.request, place.position) ^ finding.found);
  for (uint32_t word = 0; sources && word < source_words; ++word) key = mix(key ^ sources[word]);
  return key | 1;
}

struct Log {
  LogCursor* cursor;
  LogCell* cells;   // [kShares, cells_per_share()], for the entries from `cursor->taken` on
  uint64_t* taken;  // host memory
  char* entries;    // host memory
  uint32_t capacity;
  uint32_t source_words;

  KVC_HD uint32_t cells_per_share() const { return 2 * capacity; }
  KVC_HD uint32_t ring_size() const { return kShares * capacity; }
  KVC_HD uint64_t entry_bytes() const { return sizeof(LogEntry) + source_words * sizeof(uint64_t); }
  KVC_HD LogEntry* entry(uint64_t sequence) const {
    return reinterpret_cast<LogEntry*>(entries + sequence % ring_size() * entry_bytes());
  }
  KVC_HD static uint64_t* source_bits(LogEntry* entry) { return reinterpret_cast<uint64_t*>(entry + 1); }
  KVC_HD bool outstanding() const { return cursor->written != cursor->taken; }

  // Catches up with what the host has taken. One thread, while nothing reports. It reads host memory only
  // while entries are outstanding.
  KVC_HD_COLD void refresh() const {
    if (!outstanding()) return;
    const uint64_t before = cursor->taken, now = atomic_load(taken);
    if (now == before) return;
    system_fence();
    for (uint64_t sequence = before; sequence < now; ++sequence) log_late_repeats(entry(sequence));
    for (uint32_t i = 0; i < kShares * cells_per_share(); ++i) cells[i] = {};
    cursor->used[kBySlot] = 0;
    for (uint64_t sequence = now; sequence < cursor->written; ++sequence) {
      if (LogCell* cell = find_or_insert(kBySlot, entry(sequence)->key).cell) cell->entry = sequence + 1;
    }
    const uint64_t left = cursor->written - now;
    cursor->taken = now;
    cursor->used[kBySlot] = left < capacity ? left : capacity;
    cursor->used[kByRequest] = left - cursor->used[kBySlot];
  }

  // An entry for kBytes stays hidden from the host until `release`, since its last good step depends on what
  // the call finds in the rest of its page.
  KVC_HD_COLD void report(int64_t step, Place place, Finding finding, const uint64_t* sources) const {
    atomic_add(&cursor->found, 1);
    const LogEntry value = {0, place, finding, step, -1, violation_key(place, finding, sources, source_words),
                            1, 0};
    for (Share share = kBySlot; share != kShares; share = Share(share + 1)) {
      const Lookup lookup = find_or_insert(
          share, share == kBySlot ? value.key : link(finding.reasons, place.request, place.has_request) | 1);
      if (lookup.inserted && append(share, *lookup.cell, value, sources)) return;
      if (!lookup.inserted && lookup.cell && share == kBySlot && repeat(*lookup.cell)) return;
    }
    atomic_add(&cursor->dropped, 1);
    atomic_store(&cursor->last_drop_step, step);
  }

  KVC_HD void release(uint64_t sequence) const {
    system_fence();
    atomic_store(&entry(sequence)->ready, sequence + 1);
  }

 private:
  static constexpr uint64_t kDropped = ~uint64_t{0};
  static constexpr int kMaxProbes = 128;

  struct Lookup {
    LogCell* cell;  // null: the key is new, and there is no room for it
    bool inserted;
  };

  // The host may take an entry while a call is still raising its count. The rest becomes a new entry, whose
  // place in the ring is this one's or that of one before it.
  KVC_HD void log_late_repeats(LogEntry* old) const {
    LogEntry late = *old;
    late.count -= late.count_taken;
    if (late.count == 0) return;
    late.ready = 0;
    store(cursor->written, late, source_bits(old));
    release(cursor->written++);
  }

  KVC_HD void store(uint64_t sequence, const LogEntry& value, const uint64_t* sources) const {
    LogEntry* target = entry(sequence);
    *target = value;
    for (uint32_t word = 0; word < source_words; ++word)
      source_bits(target)[word] = sources ? sources[word] : 0;
  }

  KVC_HD Lookup find_or_insert(Share share, uint64_t key) const {
    for (int probe = 0; probe < kMaxProbes; ++probe) {
      LogCell& cell = cells[share * cells_per_share() + (uint32_t(key >> 33) + probe) % cells_per_share()];
      uint64_t owner = atomic_load(&cell.key);
      if (owner == 0) {
        // A thread with this key may have taken the last entry between these reads, so look once more.
        const bool full = atomic_load(&cursor->used[share]) >= capacity;
        owner = full ? atomic_load(&cell.key) : atomic_cas(&cell.key, 0, key);
        if (owner == 0) return {full ? nullptr : &cell, !full};
      }
      if (owner == key) return {&cell, false};
    }
    return {nullptr, false};
  }

  // This and `repeat` return false if the share filled up first.
  KVC_HD bool append(Share share, LogCell& cell, const LogEntry& value, const uint64_t* sources) const {
    if (atomic_add(&cursor->used[share], 1) >= capacity) {
      atomic_store(&cell.entry, kDropped);
      return false;
    }
    const uint64_t sequence = atomic_add(&cursor->written, 1);
    store(sequence, value, sources);
    value.finding.reasons == kBytes ? system_fence() : release(sequence);
    atomic_store(&cell.entry, sequence + 1);
    return true;
  }

  KVC_HD bool repeat(const LogCell& cell) const {
    uint64_t ready;
    do ready = atomic_load(&cell.entry);  // the finder waits for nothing, so this ends
    while (ready == 0);
    if (ready == kDropped) return false;
    system_fence();
    atomic_add(&entry(ready - 1)->count, 1);
    return true;
  }
};

}  // namespace kvcanary::guard
