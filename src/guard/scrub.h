// Chooses the bytes that a call hashes: a sample of rows from the slots that a step reads, and a queue of
// slots to hash whole.
//
// A slot moves one turn through its cycle at each step that reads it. So it is hashed on time however its
// readers come and go, and bytes that no request reads are never hashed.
#pragma once

#include "guard/writers.h"

namespace kvcanary::guard {

// For a slot that has just got a new record.
KVC_HD void restart_scrub(const State& state, const Call& call, int64_t slot, bool moved, int64_t intact_at) {
  state.scrub[slot] = ScrubState{kUnread | (moved ? kMoved : 0u), uint32_t(call.step), 0, 0, 0}.pack();
  state.intact_at[slot] = uint32_t(intact_at);
}

KVC_HD void append_to_queue(const State& state, int64_t slot, int64_t request) {
  state.queue[atomic_add(&state.control->progress.queued, 1)] = {int32_t(slot), int32_t(request)};
}

// Has the slot hashed whole in this call. If it differs, the first request that asked is named.
KVC_HD void enqueue(const State& state, int64_t slot, int64_t request) {
  if (atomic_or(state.scrub + slot, kQueued | kHashedWhole) & kQueued) return;
  append_to_queue(state, slot, request);
  atomic_add(&state.control->tally.slots_queued, 1);
}

// One bundle of one slot. Packed, samples sort by bundle.
struct Sample {
  int32_t slot, request, bundle;
  bool extra;  // outside the schedule, and so no part of a running checksum

  KVC_HD static Sample unpack(uint64_t word) {
    return {int32_t(word >> 24 & 0x3FFFFFFF), int32_t(word >> 1 & kMaxBatchSize), int32_t(word >> 54),
            bool(word & 1)};
  }
  KVC_HD uint64_t pack() const {
    return uint64_t(bundle) << 54 | uint64_t(slot) << 24 | uint32_t(request) << 1 | extra;
  }
  static_assert(kBatchIndexBits == 23 && kBundleBits == 10);
};

// Needs a place that Progress::sampled has given out. The list has room for more than the mean share of the
// whole cache; past that, a slot is hashed whole.
KVC_HD void put_sample(const State& state, const Rotation& rotation, uint32_t place, const Sample& sample) {
  if (place >= rotation.sample_capacity) return enqueue(state, sample.slot, sample.request);
  rotation.samples[place] = sample.pack();
}

KVC_HD uint32_t count_samples(const State& state, int rotation) {
  return std::min(state.control->progress.sampled[rotation],
                  +state.schedule.rotations[rotation].sample_capacity);
}

// Notes that this step reads the slot's page, and returns the last step before it that did. `seen` is the
// page's word in `visits`, from before or after another reader's store: both lead to the same result.
KVC_HD uint32_t visit_page(const State& state, const Call& call, int64_t slot, uint64_t seen) {
  if (uint32_t(seen) == uint32_t(call.step)) return uint32_t(seen >> 32);
  atomic_store(state.visits + state.page_of(slot), seen << 32 | uint32_t(call.step));
  return uint32_t(seen);
}

// Whether a step read the slot's page, at `last_visit`, and left the slot out. The scrub's promise counts
// such steps too.
KVC_HD bool missed_a_turn(const ScrubState& scrub, uint32_t last_visit) {
  return scrub.steps_before(last_visit) - 1 < ScrubState::kStepMask / 2;
}

// The turn that a slot is at in this step, whether or not it has been moved on yet. One that has none starts
// at a random turn, so that runs which were written together do not all hash the same source at once.
KVC_HD uint32_t turn_in(const State& state, const Call& call, const ScrubState& scrub, int32_t slot) {
  const uint32_t cycle = state.schedule.cycle.value;
  if (scrub.flags & kUnread)
    return uint32_t(uint64_t{(uint32_t(slot) + scrub.step) * 0x9E3779B9u} * cycle >> 32);
  return scrub.was_read_in(call.step) ? scrub.turn : scrub.turn + 1 == cycle ? 0 : scrub.turn + 1;
}

// What a step's read does to a slot.
struct Turn {
  ScrubState next;
  bool whole;
  int bundles[kRotations];
};

KVC_HD bool starts_group(const State& state, const Rotation& rotation, int bundle) {
  return state.digests.are_tags() && bundle != kNoBundle && rotation.bundles_per_group.remainder(bundle) == 0;
}

// `run_turn` is that of the first slot in its run, which a slot joins whenever it has no cycle to complete.
KVC_HD Turn plan_turn(const State& state, const Call& call, const ScrubState& old, int32_t position,
                      uint32_t run_turn, bool missed, bool audited) {
  const bool restarts = missed || (old.flags & kUnread);
  const uint32_t gap = old.flags & kUnread ? 0 : old.steps_before(call.step);
  Turn turn;
  turn.whole = audited || missed || (old.flags & kMoved);
  turn.next.flags = old.flags & (turn.whole ? kDamaged : kDamaged | kSumming | kSumming << 1);
  turn.next.step = uint32_t(call.step);
  turn.next.turn = restarts ? run_turn : turn_in(state, call, old, 0);
  turn.next.gap = std::min(gap, +ScrubState::kMaxGap);
  turn.next.regular = restarts || gap > ScrubState::kMaxGap ? 0
                      : gap == old.gap ? std::min(old.regular + 1, +ScrubState::kMaxRegular)
                                       : 1;
  for (int index = 0; index < kRotations; ++index) {
    const Rotation& rotation = state.schedule.rotations[index];
    turn.bundles[index] = kNoBundle;
    if (rotation.num_bundles == 0) continue;
    if (!turn.whole) turn.bundles[index] = state.schedule.bundle_at(rotation, turn.next.turn, position);
    if (starts_group(state, rotation, turn.bundles[index])) turn.next.flags |= kSumming << index;
  }
  return turn;
}

// For the reader that took the turn. A tag misses one change in 65,536, so as a slot starts a group, the rows
// of the group before are held to their checksum. Returns false if they fail.
KVC_HD bool close_groups(const State& state, int32_t slot, const ScrubState& old, const Turn& turn) {
  bool intact = true;
  for (int index = 0; index < kRotations; ++index) {
    const Rotation& rotation = state.schedule.rotations[index];
    if (!starts_group(state, rotation, turn.bundles[index])) continue;
    const uint32_t started = rotation.bundles_per_group.quotient(turn.bundles[index]);
    const uint32_t ended = rotation.first_group + (started ? started : rotation.num_groups) - 1;
    if (old.flags & kSumming << index)
      intact &= state.digests.checksum_matches(slot, ended, rotation.running_checksums[slot]);
    rotation.running_checksums[slot] = 0;
  }
  return intact;
}

// One request's read of a slot, in two halves, so that a GPU can have several swaps in flight.
struct Read {
  int32_t slot = -1;                 // -1: its bytes are not to be hashed
  uint64_t before = 0, swapped = 0;  // its word in `scrub`. They are equal for the reader that took the turn
  Turn turn = {};
};

KVC_HD bool takes_turns(const State& state, const Call& call) {
  return call.is_step() && state.schedule.scrubs;
}

// False for a verify with no scrub, which reads nothing but records.
KVC_HD bool hashes_reads(const State& state, const Call& call) {
  return call.purpose != Purpose::kVerify || state.schedule.scrubs;
}

// `visits` is the page's word, and `position` the record's.
KVC_HD void start_read(const State& state, const Call& call, Read& read, int32_t position, uint64_t visits,
                       uint32_t run_turn, bool audited) {
  read.swapped = ~read.before;
  const ScrubState old = ScrubState::unpack(read.before);
  if (read.slot < 0 || !takes_turns(state, call) || old.was_read_in(call.step)) return;
  const bool missed = state.visits && missed_a_turn(old, visit_page(state, call, read.slot, visits));
  read.turn = plan_turn(state, call, old, position, run_turn, missed, audited);
  read.swapped = atomic_cas(state.scrub + read.slot, read.before, read.turn.next.pack());
}

// Returns whether this reader is to list the turn's samples.
KVC_HD bool finish_read(const State& state, const Call& call, const Read& read, int32_t request,
                        bool audited) {
  if (read.slot < 0) return false;
  const ScrubState old = ScrubState::unpack(read.before);
  const bool took_turn = read.swapped == read.before;
  // A verdict must not call a step clean that read bytes which are known to be damaged.
  const bool known_damaged = call.purpose == Purpose::kStep && (old.flags & kDamaged);
  const bool due = took_turn && (!close_groups(state, read.slot, old, read.turn) || read.turn.whole);
  if (audited || known_damaged || due) enqueue(state, read.slot, request);
  return took_turn;
}

// A step hashes after the forward, when the bytes that a request read in this slot are gone.
KVC_HD bool is_overwritten(const State& state, const Call& call, int64_t slot) {
  return call.purpose == Purpose::kStep && writer_of(state, call, slot) >= 0;
}

// Once for each end of a request's span. The schedule may pass over a run that the request reads only part
// of, so a step takes one more sample there.
KVC_HD void sample_end(const State& state, const Call& call, const Span& span, bool at_start) {
  if (call.purpose != Purpose::kStep || !state.schedule.samples_every_run() || span.first == span.end ||
      (at_start ? span.first : span.end) % kRunLength == 0 || call.audits(span.request))
    return;
  const int32_t slot = locate(state, call.batch, span, at_start ? span.first : span.end - 1).slot;
  if (!state.has_record(slot) || is_replaced(state, call, slot)) return;
  const Rotation& rotation = state.schedule.rotations[0];
  put_sample(state, rotation, atomic_add(&state.control->progress.sampled[0], 1),
             {slot, span.request, int32_t(uint32_t(call.step) % rotation.num_bundles), true});
}

}  // namespace kvcanary::guard
