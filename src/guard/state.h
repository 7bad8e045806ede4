// A Guard's tables, as its kernels take them.
//
// A call is an opening pass and one or more closing passes, in stream order. The opening pass stamps slots
// and queues work, and never reports; the closing passes read the stamps. Stamps carry the call's number,
// which lives on the device, so nothing is ever cleared and a replayed graph moves on like an eager call.
#pragma once

#include "common/divisor.h"
#include "digest/layout.h"
#include "guard/log.h"

namespace kvcanary::guard {

// A slot with no record says why in its position, so that checking a slot reads nothing else.
constexpr int64_t kLowestPosition = -1;  // an engine's negative positions are stored as this
constexpr int64_t kUnwrittenMark = -2;
constexpr int64_t kFreedMark = -3;
constexpr int64_t kReservedMark = -4;

// A stamp is the call's number above this many bits of payload.
constexpr int kStampBits = 24;
constexpr uint32_t kStampMask = (1u << kStampBits) - 1;
constexpr int64_t kMaxBatchSize = (1 << (kStampBits - 1)) - 1;  // requests, and tokens
constexpr int64_t kNoRequest = kStampMask;

struct Counters {
  int64_t steps, slots_recorded, slots_seen, slots_skipped, slots_without_history, slots_hashed,
      slots_not_hashed, slots_recorded_blank;
};

struct Control {
  uint64_t next_call;       // read while a call opens, written while it closes
  uint64_t call;            // the other way round
  uint64_t suspect_call;    // the latest in which the GPU's screen saw something wrong
  uint32_t queued[2];       // by the call's parity: a call zeroes the next one's
  uint32_t opened, closed;  // blocks, while a GPU runs both passes of a record in one kernel
  Counters counters;
  LogCursor log;
};

// The start of the log's block, in host memory.
struct HostHeader {
  uint64_t taken;
  Counters counters;
  LogCursor log;
};

// A pass's place in its call.
enum class Role { kOpen, kClose, kAlone };

struct State {
  Control* control;
  HostHeader* host;
  Log log;
  Layouts sources;
  int64_t num_slots;
  Divisor page_size;
  uint32_t scrub_period;  // 0: no scrub
  int32_t window;         // 0: none
  int32_t ring_size;
  bool check_stale_bytes;
  const int64_t* reserved_pages;
  int64_t num_reserved_pages;

  // By slot:
  Record* records;
  uint64_t* digests;  // [num_slots, sources.count]
  int64_t* identities;
  uint64_t* writers;  // stamp: the token that this call's batch stores here
  uint64_t* claims;   // stamp: the first request of those for which this call hashes it
  uint32_t* due;      // its page's count of visits at which the scrub next hashes it
  uint32_t* queue;    // the slots that this call hashes, each once, so it cannot overflow
  // By page: the low half of the latest verify's call number, above the count of verifies that included it.
  uint64_t* clocks;

  KVC_HD uint64_t* digests_of(int64_t slot) const { return digests + slot * sources.count; }
  KVC_HD uint64_t* clock_of(int64_t slot) const { return clocks + page_size.quotient(uint32_t(slot)); }

  // One thread of the opening pass.
  KVC_HD void begin_call() const {
    const uint64_t call = control->next_call;
    control->call = call;
    control->queued[(call + 1) % 2] = 0;
    // Not every time: a kernel's end waits for its writes to the host.
    if (call % 31 == 0 || log.outstanding()) publish_stats();
    log.refresh();
  }

  // One thread of a closing pass.
  KVC_HD void end_call() const { control->next_call = control->call + 1; }

  template <Role role>
  KVC_HD void take_role() const {
    if constexpr (role == Role::kOpen) begin_call();
    if constexpr (role == Role::kClose) end_call();
  }

  KVC_HD void publish_stats() const {
    host->counters = control->counters;
    host->log = control->log;
  }

  KVC_HD void report(const Place& place, const Finding& finding,
                     const uint64_t* source_bits = nullptr) const {
    if (finding.reasons) log.report(control->counters.steps, place, finding, source_bits);
  }

  KVC_HD void skip_slot() const { atomic_add(&control->counters.slots_skipped, 1); }
};

KVC_HD Finding finding(Reason reason, int64_t expected, int64_t found) { return {reason, expected, found}; }

}  // namespace kvcanary::guard
