// Dates damage: the last step after whose forward the damaged bytes were seen intact.
#pragma once

#include "guard/evidence.h"
#include "guard/scrub.h"

namespace kvcanary::guard {

KVC_HD int64_t intact_step(const State& state, const Call& call, int64_t slot) {
  return std::max<int64_t>(call.step - uint32_t(uint32_t(call.step) - state.intact_at[slot]), 0);
}

// The newest step that sampled one of the flagged rows, and so found it intact; or 0. No check is logged
// anywhere: it replays the schedule backwards, over the reads that came at regular gaps.
KVC_HD_COLD int64_t last_sample_of_flagged(const State& state, const Call& call, int64_t slot,
                                           const Evidence& evidence) {
  const ScrubState scrub = ScrubState::unpack(atomic_load(state.scrub + slot));
  const Schedule& schedule = state.schedule;
  if (!schedule.scrubs || (scrub.flags & kUnread)) return 0;
  const uint32_t cycle = schedule.cycle.value, first = call.is_step() && scrub.was_read_in(call.step);
  for (uint32_t back = first; back <= std::min(scrub.regular, cycle); ++back) {
    const int64_t step = call.step - scrub.steps_before(call.step) - int64_t{back} * scrub.gap;
    for (const Rotation& rotation : schedule.rotations) {
      const int bundle = schedule.bundle_at(rotation, schedule.cycle.remainder(scrub.turn + cycle - back),
                                            state.positions[slot]);
      for (uint32_t nth = 0; bundle != kNoBundle && nth < rotation.bundle_size; ++nth) {
        const int source = rotation.source_in(bundle, nth);
        if (source >= 0 && evidence.is_flagged(source)) return step - (step <= call.last_verify_step);
      }
    }
  }
  return 0;
}

// The slots that one event is taken to have damaged together: a page or, of a long one, an aligned part.
struct Neighbours {
  static constexpr uint32_t kMost = 256;
  int32_t begin, end;
};

KVC_HD Neighbours neighbours_of(const State& state, int32_t slot) {
  const uint32_t offset = state.page_size.remainder(slot), begin = offset - offset % Neighbours::kMost;
  const int32_t page_start = slot - int32_t(offset);
  return {page_start + int32_t(begin),
          page_start + int32_t(std::min(begin + Neighbours::kMost, +state.page_size.value))};
}

// Of the damage that this call has found among a slot's neighbours. Each is INT64_MAX if there is none.
struct PageDamage {
  int64_t fresh;  // found for the first time. It came in one event, so the newest check of any row dates it
  int64_t known;  // found before, and dated then
};

KVC_HD_COLD PageDamage damage_around(const State& state, const Call& call, int32_t slot) {
  int64_t fresh = -1, known = INT64_MAX;
  const Neighbours neighbours = neighbours_of(state, slot);
  for (int32_t other = neighbours.begin; other < neighbours.end; ++other) {
    const uint32_t flags = ScrubState::unpack(state.scrub[other]).flags;
    if (!(flags & kDamaged) || !state.was_reported_in(other, call.step)) continue;
    const int64_t step = intact_step(state, call, other);
    flags& kNewlyDamaged ? fresh = std::max(fresh, step) : known = std::min(known, step);
  }
  return {fresh < 0 ? INT64_MAX : fresh, known};
}

// Gives each newly damaged slot its event's date, so that later calls date the damage as this one has.
KVC_HD_COLD void keep_dates_of_page(const State& state, const Call& call, int64_t page) {
  const int64_t end = (page + 1) * state.page_size.value;
  for (int64_t slot = page * state.page_size.value; slot < end;) {
    const int64_t date = damage_around(state, call, int32_t(slot)).fresh;
    for (const int32_t last = neighbours_of(state, int32_t(slot)).end; slot < last; ++slot) {
      const uint32_t flags = ScrubState::unpack(state.scrub[slot]).flags;
      if ((flags & kDamaged) && (flags & kNewlyDamaged) && state.was_reported_in(int32_t(slot), call.step))
        state.intact_at[slot] = uint32_t(date);
    }
  }
}

// For a slot whose bytes this call has reported.
KVC_HD int64_t last_good_step_of(const State& state, const Call& call, int32_t slot) {
  const bool fresh = ScrubState::unpack(state.scrub[slot]).flags & kNewlyDamaged;
  return fresh ? damage_around(state, call, slot).fresh : intact_step(state, call, slot);
}

}  // namespace kvcanary::guard
