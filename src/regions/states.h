// A StateGuard's tables. Every call is three passes: one team reads its arguments and queues slots
// (states_open.h), many squads hash them (states_hash.h), and one team reports (states_close.h).
#pragma once

#include "guard/batch.h"
#include "regions/ledger.h"
#include "regions/view.h"

namespace kvcanary::regions {

using guard::at;
using guard::Finding;
using guard::finding;

constexpr int64_t kMaxStateRequests = 1 << 14;

// How a slot is hashed.
enum Hashing : uint8_t {
  kSample,  // every period-th piece of each source
  kWhole,
  kBlank,  // whole, to see that it is all zeros
  kHashings,
  kNotHashed = kHashings
};

enum class Holds : uint8_t { kNothing, kFreed, kReserved, kLiveState, kCheckpoint };

// The prefix that a slot's state stands for.
struct StateRecord {
  int64_t length;
  uint64_t chain;  // the sum of its tokens' terms. Unlike a Guard's chain, many lanes can share it
  int64_t identity;
  int64_t last_good_step;  // if it is tainted
  uint32_t turn;  // chooses the sample. It counts this state's own steps, however requests take turns
  Holds holds;
  bool tainted;  // it was found damaged, or computed from a state that was

  KVC_HD bool exists() const { return holds >= Holds::kLiveState; }
  KVC_HD Hashing hashing() const { return holds == Holds::kCheckpoint ? kWhole : kSample; }

  KVC_HD Finding missing() const {
    return finding(holds == Holds::kReserved ? kReservedPage
                   : holds == Holds::kFreed  ? kFreed
                                             : kUnwritten,
                   -1, -1);
  }

  KVC_HD void taint(int64_t step) {
    if (!tainted) last_good_step = step;
    tainted = true;
  }
};

KVC_HD uint64_t token_term(int64_t token, int64_t position) { return link(anchor(), token, position); }

// What verify learns of one request, and record goes on from.
struct Reader {
  StateRecord seed;
  Finding finding;
  int64_t row;        // in the batch's tables
  uint64_t believed;  // the chain of its history
  uint32_t has_history, has_unknown_token;
  int32_t slot;  // -1: none
  Hashing hashing;
};

// Who won a slot that this call writes.
struct Writer {
  int32_t item, request;
};

struct StateControl {
  uint64_t call;
  uint32_t queued[kHashings];
  int64_t num_readers;
};

struct StateSource {
  View view;  // of slot 0
  int64_t slot_stride;

  // A source of fewer pieces than the period gives one at each turn.
  KVC_HD Pieces sample(int64_t period, uint32_t turn) const {
    const auto stride = uint32_t(std::min(period, view.pieces())), first = turn % stride;
    return {first, stride, ceil_div(uint32_t(view.pieces()) - first, stride)};
  }
};

struct StateTables {
  Ledger ledger;
  StateControl* control;
  int64_t num_slots, num_sources, bytes_per_slot, period, chunks_per_sample, chunks_per_slot;
  const StateSource* sources;
  // By source, and one more for the total: where its chunks start among those of a sample, and of a slot.
  const int64_t *first_sample_chunks, *first_chunks;
  Reader* readers;

  // By slot:
  StateRecord *records, *staged;
  Writer* writers;
  uint64_t* digests;  // by source too: of its sample, or of all of a checkpoint
  // By Hashing, then by slot:
  uint64_t* queued_in;  // the latest call to queue it
  int32_t* queues;
  uint64_t* sums;       // by source too. Zero between calls
  uint64_t* differing;  // a bit for each source

  KVC_HD int64_t step() const { return ledger.counters().steps; }
  KVC_HD uint64_t* digests_of(int64_t slot) const { return digests + slot * num_sources; }
  KVC_HD uint64_t* sums_of(Hashing how, int64_t slot) const {
    return sums + (how * num_slots + slot) * num_sources;
  }
  KVC_HD uint64_t* differing_of(Hashing how, int64_t slot) const {
    return differing + (how * num_slots + slot) * ledger.log.source_words;
  }
  KVC_HD int32_t& queued(Hashing how, int64_t nth) const { return queues[how * num_slots + nth]; }

  // Returns false if this call has queued it so already.
  KVC_HD bool enqueue(Hashing how, int64_t slot) const {
    if (atomic_max(queued_in + how * num_slots + slot, control->call) == control->call) return false;
    queued(how, atomic_add(control->queued + how, 1)) = int32_t(slot);
    return true;
  }

  KVC_HD void report(const guard::Place& place, const Finding& found, const uint64_t* bits = nullptr) const {
    if (found.reasons) ledger.log.report(step(), place, found, bits);
  }
};

enum class StateCall : int32_t { kVerify, kRecord, kCheckpoint, kAudit, kFree, kCopy };

// A list of slots, or with a table, of the cells in which that has them. -1 is none in both.
struct Slots {
  Indices list = {}, table = {};
  int64_t table_size = 0;
};

KVC_HD int64_t at(const Slots& slots, int64_t index) {
  const int64_t listed = at(slots.list, index);
  if (!slots.table.data || listed == -1) return listed;
  return in_range(listed, slots.table_size) ? at(slots.table, listed) : INT64_MAX;
}

// The arguments of all three passes.
struct StatePass {
  StateTables states;
  StateCall call;
  Batch batch;
  Slots slots;     // by request for verify, by token for record, and else a list
  Slots targets;   // of a copy
  int64_t length;  // of the lists
  // Verify answers in one of these, by request: whether it is damaged; or its length if so, and else -1.
  uint8_t* damaged;
  int64_t* damaged_lengths;

  // Whether a hash of this slot becomes its digests, and is not compared with them.
  KVC_HD bool adopts(Hashing how, int64_t slot) const {
    return call == StateCall::kRecord || (how == kWhole && states.records[slot].holds == Holds::kLiveState);
  }
};

}  // namespace kvcanary::regions
