// A Guard's tables, as its passes take them. docs/guard_state.md specifies them, and defines the words.
#pragma once

#include "digest/layout.h"
#include "guard/digests.h"
#include "guard/log.h"
#include "guard/mailbox.h"
#include "guard/schedule.h"

namespace kvcanary::guard {

// A slot with no record says why in its position, so that checking a slot reads nothing else.
constexpr int32_t kLowestPosition = -1;  // an engine's negative positions are stored as this
constexpr int32_t kUnwrittenMark = -2;
constexpr int32_t kFreedMark = -3;
constexpr int32_t kReservedMark = -4;

constexpr int kBatchIndexBits = 23;
constexpr int64_t kMaxBatchSize = (1 << kBatchIndexBits) - 1;  // requests, and tokens
constexpr int64_t kNoRequest = kMaxBatchSize;

struct alignas(16) Link {
  int64_t token;
  uint64_t prev;
};

struct SlotRecord {
  int64_t token;
  uint64_t prev;
  int32_t position;

  KVC_HD bool exists() const { return position >= kLowestPosition; }
  // The `prev` of the token that follows.
  KVC_HD uint64_t next() const { return link(prev, token, position); }
};

// A slot to hash whole, and a request that reads it, if any.
struct QueuedSlot {
  int32_t slot, request;
};

enum class Purpose : uint8_t { kSlots, kVerify, kAudit, kRecord, kStep };

// The arguments of the call in progress. They live on the device, so that the kernels after the first have
// none that change, and can be launched together as one graph.
struct Call {
  Batch batch;
  Purpose purpose = Purpose::kSlots;
  const uint8_t* audited = nullptr;  // by request
  Mailbox mailbox = {};

  // The rest is filled in as the call opens.
  uint64_t number = 0;
  int64_t step = 0;
  int64_t forward_step = 0;      // the last step whose forward has run by the time that this call hashes
  int64_t last_verify_step = 0;  // the last step whose bytes were checked before its forward
  int64_t found_before = 0;      // the log's count
  uint64_t logged_before = 0;    // and its next sequence number
  bool offsets_in_order = false;

  KVC_HD bool is_step() const { return purpose == Purpose::kVerify || purpose == Purpose::kStep; }
  KVC_HD bool reads() const { return is_step() || purpose == Purpose::kAudit; }
  KVC_HD bool only_audits() const { return audited && batch.num_tokens == 0; }
  KVC_HD bool writes() const { return purpose == Purpose::kRecord || purpose == Purpose::kStep; }
  KVC_HD bool audits(int64_t request) const {
    return purpose == Purpose::kAudit || (audited && audited[request]);
  }
};

// How a GPU divides a batch's cached positions between warps. The requests are cut into groups of
// `group_size`, and a warp takes one stretch of positions in all the requests of one group.
struct ReadPlan {
  static constexpr int kGroups = 256, kStretch = 128;
  uint32_t ends[kGroups];  // the running total of the groups' stretches
  uint32_t group_size, unused;
};

// Has a bit for each slot whose record a new token is to replace. Other slots share those bits. It spares
// nearly every read a look at `writers`.
struct ReplacedFilter {
  static constexpr int kWords = 1024;
  uint32_t words[kWords];

  KVC_HD static uint32_t bit_of(int32_t slot) { return uint32_t(slot) / kRunLength % (32 * kWords); }
  KVC_HD bool may_have(int32_t slot) const { return words[bit_of(slot) / 32] >> bit_of(slot) % 32 & 1; }
  KVC_HD void add(int32_t slot) { atomic_or(words + bit_of(slot) / 32, 1u << bit_of(slot) % 32); }
};

// Zeroed as each call opens.
struct Progress {
  uint32_t queued, sampled[kRotations];
  uint32_t tiles_taken, tiles_done;
  uint32_t has_followers;  // some request's chain starts from a token of this very batch
  uint32_t chain_blocks_done;
  uint32_t read_known_damage;  // in a slot that it overwrites, and so does not report again
  uint64_t mailed, mail_start, mail_room;
};

// Each only ever rises, so the host may read them while they change.
struct Totals {
  int64_t steps, slots_recorded, slots_recorded_blank, slots_checked, slots_skipped, slots_without_history,
      slots_hashed, slots_not_hashed, violations_found, violations_dropped;
};

// What calls add to while they run, for the totals that are differences or quotients.
struct Tally {
  int64_t slots_seen = 0, slots_skipped = 0, slots_read_by_step = 0, slots_queued = 0, bytes_sampled = 0;
  int64_t spare_bytes = 0;  // hashed, and too few to count as a slot yet
};

struct Control;

// The start of the log's block, in host memory.
struct HostHeader {
  uint64_t taken;
  Totals totals;
};

// In `reported`, the low bits are a mark for the step of a slot's latest finding, or 0.
constexpr uint16_t kReportMarks = 0x7FFF, kReportedEarlierToo = 0x8000;
KVC_HD uint16_t report_mark(int64_t step) { return uint16_t(step % kReportMarks + 1); }

struct PageSet {
  uint64_t* words;

  // Returns whether the page is new to the set.
  KVC_HD bool add(int64_t page) const {
    return !has(page) && !(atomic_or(words + page / 64, uint64_t{1} << page % 64) >> page % 64 & 1);
  }
  KVC_HD bool has(int64_t page) const { return atomic_load(words + page / 64) >> page % 64 & 1; }
};

struct State {
  Control* control;
  HostHeader* host;
  Log log;
  Layouts sources;
  Schedule schedule;
  Digests digests;
  int64_t num_slots, bytes_per_slot;
  Divisor page_size;
  int32_t window;  // 0: none
  int32_t ring_size;
  int32_t tile_slots;  // the most slots that a GPU's block hashes at once
  bool interleaved;    // some source interleaves its slots
  bool check_stale_bytes;
  const int64_t* reserved_pages;
  int64_t num_reserved_pages;

  // By slot:
  Link* links;
  int32_t* positions;
  int64_t* identities;
  uint64_t* writers;    // writers.h
  uint64_t* scrub;      // a packed ScrubState
  uint32_t* intact_at;  // the low half of a step after whose forward all its bytes were right
  uint16_t* reported;   // the report_mark of its latest finding
  QueuedSlot* queue;    // this call's. It holds a slot at most once, so it cannot overflow
  // By page:
  uint64_t* visits;     // the low halves of the last two steps that read it. Null if a page is one slot
  PageSet bad_pages;    // those with a finding. Both sets are empty between steps
  PageSet later_pages;  // those computed after one

  KVC_HD SlotRecord record(int64_t slot) const {
    const Link stored = links[slot];
    return {stored.token, stored.prev, positions[slot]};
  }
  KVC_HD bool has_record(int64_t slot) const {
    return in_range(slot, num_slots) && positions[slot] >= kLowestPosition;
  }
  KVC_HD int64_t page_of(int64_t slot) const { return page_size.quotient(uint32_t(slot)); }
  KVC_HD int64_t num_pages() const { return page_of(num_slots); }

  // Any request may write to a reserved page, so none is ever bad. Returns whether the page is new to the
  // set.
  KVC_HD bool add_page_of(int64_t slot, const PageSet& pages) const {
    return in_range(slot, num_slots) && positions[slot] != kReservedMark && pages.add(page_of(slot));
  }

  KVC_HD bool was_reported_in(int64_t slot, int64_t step) const {
    return (reported[slot] & kReportMarks) == report_mark(step);
  }

  // Leaves the marks that a verdict is drawn up from.
  KVC_HD void blame(const Call& call, int64_t slot) const {
    const uint16_t old = atomic_load(reported + slot), mark = report_mark(call.step);
    atomic_store(reported + slot, old && old != mark ? mark | kReportedEarlierToo : mark);
    if (call.purpose == Purpose::kStep) add_page_of(slot, bad_pages);
  }

  KVC_HD void report(const Call& call, const Place& place, const Finding& finding,
                     const uint64_t* source_bits = nullptr) const {
    if (!finding.reasons) return;
    if (place.slot >= 0) blame(call, place.slot);
    log.report(call.step, place, finding, source_bits);
  }

  KVC_HD void skip_slot() const;
};

// What every rule reads, side by side, so that a GPU's block copies it in one load.
struct alignas(16) Context {
  State state;
  Call call;
};

struct Control : Context {
  alignas(Context) ReadPlan read_plan;  // or it would start in the padding that is copied with the Context
  Progress progress;
  Totals totals;
  Tally tally;
  LogCursor log;
  ReplacedFilter replaced;
};

KVC_HD void State::skip_slot() const { atomic_add(&control->tally.slots_skipped, 1); }

}  // namespace kvcanary::guard
