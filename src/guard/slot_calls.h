// The calls that take lists of slots. Include passes_cpu.h or passes.cuh first, then instantiate SlotCalls.
#pragma once

#include "common/verify_plan.h"
#include "guard/calls.h"
#include "guard/read_rules.h"

namespace kvcanary::guard {

constexpr int64_t kPositionWord = offsetof(Record, position) / 8;
constexpr int64_t kRecordWords = sizeof(Record) / 8;

// Item `item` of a list. An index outside the cache gives slot -1.
KVC_HD Located listed(const State& state, const SlotList& list, int64_t item) {
  const int64_t unit = list.are_pages ? state.page_size.value : 1, limit = state.num_slots / unit;
  const int64_t index = at(list.indices, item / unit);
  return {in_range(index, limit) ? int32_t(index * unit + item % unit) : -1, index, limit};
}

// The same, reporting an index outside the cache once. In a list of slots, -1 is padding.
KVC_HD int32_t checked_slot(const State& state, const SlotList& list, int64_t item) {
  const Located here = listed(state, list, item);
  const bool reports = list.are_pages ? item % state.page_size.value == 0 : here.index != -1;
  if (here.slot < 0 && reports) state.report({false, 0, -1, -1}, finding(kRange, here.limit, here.index));
  return here.slot;
}

KVC_HD int64_t row_words(const State& state) { return kGuardRowHeadWords + state.sources.count; }

// Where a word of a slot's row lives.
KVC_HD uint64_t& row_word(const State& state, int64_t slot, int64_t word) {
  if (word < kRecordWords) return reinterpret_cast<uint64_t*>(state.records + slot)[word];
  if (word == kRecordWords) return reinterpret_cast<uint64_t&>(state.identities[slot]);
  return state.digests_of(slot)[word - kGuardRowHeadWords];
}

// Being reserved belongs to a page, and does not travel with a row.
KVC_HD uint64_t portable_word(int64_t word, uint64_t value) {
  return word == kPositionWord && int64_t(value) < kFreedMark ? uint64_t(kUnwrittenMark) : value;
}

KVC_HD void claim_if_recorded(const State& state, int64_t slot) {
  if (in_range(slot, state.num_slots) && state.records[slot].position >= kLowestPosition) {
    claim(state, state.control->next_call, slot, kNoRequest);
  }
}

struct Nothing {
  KVC_HD void operator()(const State&, int64_t) const {}
};

struct MarkUnwritten {
  KVC_HD void operator()(const State& state, int64_t slot) const {
    state.records[slot].position = kUnwrittenMark;
    if (slot == 0) state.control->next_call = 1;  // the zeroed stamps are call 0's
  }
};

struct MarkReserved {
  KVC_HD void operator()(const State& state, int64_t item) const {
    const int64_t page_size = state.page_size.value;
    state.records[state.reserved_pages[item / page_size] * page_size + item % page_size].position =
        kReservedMark;
  }
};

struct PublishStats {
  KVC_HD void operator()(const State& state, int64_t) const { state.publish_stats(); }
};

// How a plan names a slot that has been evicted.
constexpr int64_t kEvicted = 0;

struct ClaimEntry {
  VerifyParams plan;
  KVC_HD void operator()(const State& state, int64_t entry) const {
    const int64_t count = entries_to_verify(plan);
    if (entry == 0) {
      const int64_t listed = clamped<int64_t>(*plan.num_valid, 0, plan.capacity);
      atomic_add(&state.control->counters.slots_seen, listed);
      atomic_add(&state.control->counters.slots_skipped, listed - count);  // all, if the plan is disabled
    }
    if (entry < count) claim_if_recorded(state, plan.slots[entry]);
  }
};

struct CheckEntry {
  VerifyParams plan;
  KVC_HD void operator()(const State& state, int64_t entry) const {
    if (entry >= entries_to_verify(plan)) return;
    const int64_t slot = plan.slots[entry], position = plan.expected_positions[entry],
                  previous = plan.previous_slots[entry];
    if (!in_range(slot, state.num_slots)) {
      state.skip_slot();
      return state.report({false, 0, position, -1}, finding(kRange, state.num_slots, slot));
    }
    // A window's map sends evicted slots to slot 0 or a reserved page, and an evicted predecessor to slot 0.
    if (state.window && (slot == kEvicted || state.records[slot].position == kReservedMark))
      return state.skip_slot();
    Finding result =
        check_record(state, slot,
                     {position, plan.expected_tokens ? plan.expected_tokens[entry] : kUnknownToken,
                      previous == kEvicted ? -1 : previous, nullptr});
    if (previous >= state.num_slots) result.add(kRange, state.num_slots, previous);
    state.report({false, 0, position, slot}, result);
  }
};

struct ClaimListed {
  SlotList list;
  KVC_HD void operator()(const State& state, int64_t item) const {
    if (item == 0) atomic_add(&state.control->counters.slots_seen, list.count);
    claim_if_recorded(state, listed(state, list, item).slot);
  }
};

struct CheckListed {
  SlotList list;
  bool part_full;
  KVC_HD void operator()(const State& state, int64_t item) const {
    const int32_t slot = checked_slot(state, list, item);
    if (slot >= 0 && state.records[slot].position >= kLowestPosition) return;
    state.skip_slot();
    // A page may be part full, but one with no record at all would pass with nothing checked.
    if (slot >= 0 && (!part_full || state.page_size.remainder(slot) == 0))
      state.report({false, 0, -1, slot}, missing_record(state.records[slot]));
  }
};

struct Free {
  SlotList list;
  KVC_HD void operator()(const State& state, int64_t item) const {
    const int32_t slot = checked_slot(state, list, item);
    if (slot >= 0 && state.records[slot].position >= kLowestPosition)
      state.records[slot].position = kFreedMark;
  }
};

struct GatherWord {
  SlotList list;
  uint64_t* rows;
  KVC_HD void operator()(const State& state, int64_t index) const {
    const int64_t item = index / row_words(state), word = index % row_words(state);
    const int32_t slot = word == 0 ? checked_slot(state, list, item) : listed(state, list, item).slot;
    rows[index] = slot >= 0               ? portable_word(word, row_word(state, slot, word))
                  : word == kPositionWord ? kUnwrittenMark
                                          : 0;
  }
};

struct ScatterWord {
  SlotList list;
  const uint64_t* rows;
  KVC_HD void operator()(const State& state, int64_t index) const {
    const int64_t item = index / row_words(state), word = index % row_words(state);
    const int32_t slot = word == 0 ? checked_slot(state, list, item) : listed(state, list, item).slot;
    if (slot < 0 || atomic_load(&state.records[slot].position) == kReservedMark) return;
    atomic_store(&row_word(state, slot, word), portable_word(word, rows[index]));
    if (word == 0) make_due(state, slot);
  }
};

template <class Backend>
void SlotCalls<Backend>::initialise() const {
  run_pass<Role::kAlone>(backend, state, state.num_slots, MarkUnwritten{});
  run_pass<Role::kAlone>(backend, state, state.num_reserved_pages * state.page_size.value, MarkReserved{});
}

template <class Backend>
void SlotCalls<Backend>::publish_stats() const {
  run_pass<Role::kAlone>(backend, state, 1, PublishStats{});
}

template <class Backend>
void SlotCalls<Backend>::scan_padding(const Batch& batch) const {
  const ScanPadding job = {batch};
  run_job(backend, state, job.count(state), job);
}

template <class Backend>
void SlotCalls<Backend>::sweep(const VerifyParams& plan) const {
  run_pass<Role::kOpen>(backend, state, plan.capacity, ClaimEntry{plan});
  run_pass<Role::kClose>(backend, state, plan.capacity, CheckEntry{plan});
  run_job(backend, state, plan.capacity, CompareQueuedBytes{});
}

template <class Backend>
void SlotCalls<Backend>::audit(const SlotList& list, bool part_full) const {
  run_pass<Role::kOpen>(backend, state, list.count, ClaimListed{list});
  run_pass<Role::kClose>(backend, state, list.count, CheckListed{list, part_full});
  run_job(backend, state, list.count, CompareQueuedBytes{});
}

template <class Backend>
void SlotCalls<Backend>::free(const SlotList& list) const {
  run_pass<Role::kOpen>(backend, state, 0, Nothing{});
  run_pass<Role::kClose>(backend, state, list.count, Free{list});
}

template <class Backend>
void SlotCalls<Backend>::gather(const SlotList& list, uint64_t* rows) const {
  run_pass<Role::kOpen>(backend, state, 0, Nothing{});
  run_pass<Role::kClose>(backend, state, list.count * row_words(state), GatherWord{list, rows});
}

template <class Backend>
void SlotCalls<Backend>::scatter(const SlotList& list, const uint64_t* rows) const {
  run_pass<Role::kOpen>(backend, state, 0, Nothing{});
  run_pass<Role::kClose>(backend, state, list.count * row_words(state), ScatterWord{list, rows});
}

}  // namespace kvcanary::guard
