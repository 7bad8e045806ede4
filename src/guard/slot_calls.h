// The calls that take lists of slots. Include passes_cpu.h or passes.cuh first, then instantiate SlotCalls.
#pragma once

#include "common/verify_plan.h"
#include "guard/calls.h"
#include "guard/open.h"
#include "guard/transfer.h"
#include "guard/verdict.h"
#include "guard/write_rules.h"

namespace kvcanary::guard {

struct MarkUnwritten {
  KVC_HD void operator()(const State& state, int64_t slot) const { state.positions[slot] = kUnwrittenMark; }
};

struct MarkReserved {
  KVC_HD void operator()(const State& state, int64_t item) const {
    const int64_t page_size = state.page_size.value;
    state.positions[state.reserved_pages[item / page_size] * page_size + item % page_size] = kReservedMark;
  }
};

struct PublishTotals {
  KVC_HD void operator()(const State& state, int64_t) const {
    publish_totals(state);
    state.log.refresh();
  }
};

// A step whose forward failed hashes nothing. Its new tokens' slots are left without a record, and the slots
// that it had chosen are hashed whole by the next step that reads them.
struct AbandonStep {
  KVC_HD void operator()(const State& state) const {
    Progress& progress = state.control->progress;
    const auto postpone = [&](int32_t slot) {
      if (writer_of(state, state.control->call, slot) >= 0) state.positions[slot] = kUnwrittenMark;
      ScrubState scrub = ScrubState::unpack(atomic_load(state.scrub + slot));
      scrub.flags = (scrub.flags & kDamaged) | kUnread | kMoved;
      atomic_store(state.scrub + slot, scrub.pack());
    };
    for (uint32_t nth = Team::member(); nth < progress.queued; nth += Team::size())
      postpone(state.queue[nth].slot);
    for (int index = 0; index < kRotations; ++index) {
      for (uint32_t nth = Team::member(); nth < count_samples(state, index); nth += Team::size())
        postpone(Sample::unpack(state.schedule.rotations[index].samples[nth]).slot);
    }
    Team::sync();
    if (Team::member() != 0) return;
    progress.queued = progress.sampled[0] = progress.sampled[1] = 0;
    state.control->call.batch.num_requests = 0;  // its memory may be gone
  }
};

// How a plan names a slot that has been evicted, and how a window's map does.
constexpr int64_t kEvicted = 0;

struct CheckEntry {
  VerifyParams plan;

  KVC_HD void operator()(const State& state, int64_t entry) const {
    const Call& call = state.control->call;
    const int64_t count = entries_to_verify(plan);
    if (entry == 0) {
      const int64_t listed = clamped<int64_t>(*plan.num_valid, 0, plan.capacity);
      atomic_add(&state.control->tally.slots_seen, listed);
      atomic_add(&state.control->tally.slots_skipped, listed - count);  // all, if the plan is disabled
    }
    if (entry >= count) return;
    const int64_t slot = plan.slots[entry], position = plan.expected_positions[entry],
                  previous = plan.previous_slots[entry];
    if (!in_range(slot, state.num_slots)) {
      state.skip_slot();
      return state.report(call, {false, 0, position, -1}, finding(kRange, state.num_slots, slot));
    }
    if (state.has_record(slot)) enqueue(state, slot, kNoRequest);
    if (state.window && (slot == kEvicted || state.positions[slot] == kReservedMark))
      return state.skip_slot();
    // Slot 0 is a real predecessor only if it holds the position before.
    const bool evicted =
        previous == kEvicted && (state.window || next_position(state.positions[kEvicted]) != position);
    Finding result =
        check_record(state, slot,
                     {position, plan.expected_tokens ? plan.expected_tokens[entry] : kUnknownToken,
                      evicted ? -1 : previous, nullptr});
    if (previous >= state.num_slots) result.add(kRange, state.num_slots, previous);
    state.report(call, {false, 0, position, slot}, result);
  }
};

struct CheckListed {
  SlotList list;
  bool part_full;

  KVC_HD void operator()(const State& state, int64_t item) const {
    if (item == 0) atomic_add(&state.control->tally.slots_seen, list.count);
    const int32_t slot = checked_slot(state, list, item);
    if (state.has_record(slot)) return enqueue(state, slot, kNoRequest);
    state.skip_slot();
    // A page may be part full, but one with no record at all would pass with nothing checked.
    if (slot >= 0 && (!part_full || state.page_size.remainder(slot) == 0))
      state.report(state.control->call, {false, 0, -1, slot}, missing_record(state.positions[slot]));
  }
};

struct Free {
  SlotList list;

  KVC_HD void operator()(const State& state, int64_t item) const {
    const int32_t slot = checked_slot(state, list, item);
    if (slot >= 0 && atomic_load(state.positions + slot) >= kLowestPosition)
      atomic_store(state.positions + slot, kFreedMark);
  }
};

template <class Backend>
void SlotCalls<Backend>::initialise() const {
  run_pass(backend, state, state.num_slots, MarkUnwritten{});
  run_pass(backend, state, state.num_reserved_pages * state.page_size.value, MarkReserved{});
}

template <class Backend>
void SlotCalls<Backend>::publish_stats() const {
  run_pass(backend, state, 1, PublishTotals{});
}

template <class Backend>
void SlotCalls<Backend>::abandon_step() const {
  run_team(backend, state, AbandonStep{});
  hash_and_close(backend, state, 0);
}

template <class Backend>
void SlotCalls<Backend>::sweep(const VerifyParams& plan) const {
  open_call(backend, state, {});
  run_pass(backend, state, plan.capacity, CheckEntry{plan});
  hash_and_close(backend, state, plan.capacity);
}

template <class Backend>
void SlotCalls<Backend>::audit(const SlotList& list, bool part_full) const {
  open_call(backend, state, {});
  run_pass(backend, state, list.count, CheckListed{list, part_full});
  hash_and_close(backend, state, list.count);
}

template <class Backend>
void SlotCalls<Backend>::free(const SlotList& list) const {
  open_call(backend, state, {});
  run_pass(backend, state, list.count, Free{list});
}

template <class Backend>
void SlotCalls<Backend>::gather(const SlotList& list, uint64_t* rows) const {
  open_call(backend, state, {});
  run_pass(backend, state, list.count * row_words(state), GatherWord{list, rows});
  if (state.digests.are_tags() && !list.same_guard)
    run_job(backend, state, list.count, ExportDigests{list, rows});
}

template <class Backend>
void SlotCalls<Backend>::scatter(const SlotList& list, const uint64_t* rows) const {
  open_call(backend, state, {});
  run_pass(backend, state, list.count * row_words(state), ScatterWord{list, rows});
}

template <class Backend>
void SlotCalls<Backend>::affected(const Call& call, const Reported& reported) const {
  open_call(backend, state, call);
  run_pass(backend, state, reported.num_slots + state.num_slots, MarkReported{reported});
  run_team(backend, state, PostAffected{reported.positions});
}

}  // namespace kvcanary::guard
