// Draws up a verdict from the bad pages: who holds them, since when, and what was computed after them. It
// reads nothing from the log, which may have been full. One team runs it, and only after a finding.
#pragma once

#include "common/team.h"
#include "guard/last_good.h"
#include "guard/read_rules.h"

namespace kvcanary::guard {

constexpr int64_t kNowhere = INT64_MAX;

enum class Use { kRead, kWritten };

// Calls `visit(position, slot, use)` for this lane's share of the slots that a request reads or writes. A
// slot of -1 stands for a wild index.
template <class Visit>
KVC_HD void for_each_slot_held(const State& state, const Batch& batch, const Span& span, Visit&& visit) {
  for (int32_t position = span.first + Team::lane(); position < span.end; position += Team::kLanes)
    visit(position, locate(state, batch, span, position).slot, Use::kRead);

  const Query query = query_of(batch, span.request);
  for (int32_t index = query.begin + Team::lane(); index < query.end; index += Team::kLanes) {
    int32_t position = span.end + (index - query.begin);
    if (batch.slots.data) {
      const int64_t slot = slot_of_token(batch, index);
      const bool valid = in_range(slot, state.num_slots);
      if (slot == kPaddingToken || (valid && state.positions[slot] == kReservedMark)) continue;
      position = int32_t(clamped<int64_t>(at(batch.positions, index), span.end, position));
      visit(position, valid ? int32_t(slot) : -1, Use::kWritten);
    }
    // The table's slot is the one that the prefix cache will hand out, wherever the token went.
    const int32_t listed =
        span.problem.reasons || batch.parents.data ? -1 : locate(state, batch, span, position).slot;
    if (listed >= 0) visit(position, listed, Use::kWritten);
  }
}

// How a request stands to the bad pages.
struct Exposure {
  int64_t first_bad = kNowhere;       // its first position in one
  int64_t first_reported = kNowhere;  // and in a slot that has been reported
  int64_t first_suspect = kNowhere;   // its pages from here on are not to be kept
  int64_t last_good_step;
  int64_t bytes_good_until = INT64_MAX;  // the same, for the changed bytes alone that it reads
};

// Whether a step before this one has checked the slot's record, and none has found fault with it.
KVC_HD bool passed_before(const State& state, int32_t slot) {
  if (!state.has_record(slot) || (state.reported[slot] & kReportedEarlierToo)) return false;
  const ScrubState scrub = ScrubState::unpack(state.scrub[slot]);
  return !(scrub.flags & kUnread) && scrub.gap > 0;
}

// For a position that the request reads in a bad page, a reserved page or none.
KVC_HD_COLD void weigh_read(const State& state, const Call& call, const Span& span, int32_t position,
                            int32_t slot, Exposure& exposure) {
  if (is_overwritten(state, call, slot)) {
    if (state.writers[slot] & kHeldDamage) exposure.bytes_good_until = 0;
    return;
  }
  int32_t previous = slot_before(state, call.batch, span, position);
  if (is_overwritten(state, call, previous)) previous = -1;  // its record is the new token's by now
  const int64_t identity = identity_of(call.batch, span);
  const Expectation expected = {position, believed_token(call.batch, span, position), previous, &identity};
  const uint32_t reasons = slot < 0 ? kRange : check_record(state, slot, expected).reasons;
  // A broken link may be the fault of the slot before it, and without history of all before that.
  if (reasons == kChain) exposure.first_suspect = 0;
  // Every step checks every record, so a wrong one was right a step ago, unless this is its first check.
  const bool checked_before = position < span.end - 1 && passed_before(state, slot) &&
                              (previous < 0 || passed_before(state, previous));
  if (reasons && !checked_before) exposure.last_good_step = 0;

  if (slot < 0 || (previous >= 0 && neighbours_of(state, previous).begin == neighbours_of(state, slot).begin))
    return;
  const PageDamage damage = damage_around(state, call, slot);
  exposure.bytes_good_until = std::min(exposure.bytes_good_until, std::min(damage.fresh, damage.known));
}

// One squad. `named` is Reported::positions, if there are any.
KVC_HD_COLD Exposure exposure_of(const State& state, const Call& call, const Span& span,
                                 const Indices& named) {
  Exposure mine = {.last_good_step = call.step - 1};
  if (span.problem.reasons) mine.first_bad = 0;
  if (query_of(call.batch, span.request).problem.reasons)
    mine.first_bad = std::min<int64_t>(mine.first_bad, span.end);
  if (named.data && at(named, span.request) >= 0)
    mine.first_bad = std::min(mine.first_bad, at(named, span.request));
  for_each_slot_held(state, call.batch, span, [&](int32_t position, int32_t slot, Use use) {
    const bool unreadable = slot < 0 || (use == Use::kRead && state.positions[slot] == kReservedMark);
    if (!unreadable && !state.bad_pages.has(state.page_of(slot))) return;
    mine.first_bad = std::min<int64_t>(mine.first_bad, position);
    if (unreadable || state.was_reported_in(slot, call.step))
      mine.first_reported = std::min<int64_t>(mine.first_reported, position);
    if (use == Use::kRead) weigh_read(state, call, span, position, slot, mine);
  });
  // Under a window, all that a request still holds may follow a fault.
  if (mine.first_bad != kNowhere)
    mine.first_suspect = std::min(mine.first_suspect, state.window ? 0 : mine.first_bad);
  return {Team::least(mine.first_bad), Team::least(mine.first_reported), Team::least(mine.first_suspect),
          Team::least(std::min(mine.last_good_step, mine.bytes_good_until)),
          Team::least(mine.bytes_good_until)};
}

// What an exposed request writes in this step is bad for the followers that read it. Rounds go up and down
// the batch in turn, so that one settles followers that come in either order.
KVC_HD_COLD void spread_to_followers(const State& state, const Call& call, const Indices& named) {
  const int64_t count = call.batch.num_requests;
  for (bool spread = true, upwards = true; spread; upwards = !upwards) {
    bool added = false;
    for (int64_t nth = squad(); nth < count; nth += num_squads()) {
      const Span span = span_of(state, call.batch, upwards ? nth : count - 1 - nth);
      const int64_t first_bad = exposure_of(state, call, span, named).first_bad;
      if (first_bad == kNowhere) continue;
      for_each_slot_held(state, call.batch, span, [&](int32_t position, int32_t slot, Use use) {
        if (use == Use::kWritten && position >= first_bad) added |= state.add_page_of(slot, state.bad_pages);
      });
    }
    spread = Team::any(added);
  }
}

KVC_HD void post(const State& state, const Call& call, int64_t position, int64_t id, int64_t value) {
  Progress& progress = state.control->progress;
  const uint64_t nth = atomic_add(&progress.mailed, 1);
  if (nth < progress.mail_room)
    call.mailbox.entry(progress.mail_start + nth) = {call.number, position, id, value};
}

KVC_HD_COLD void post_verdict(const State& state, const Call& call, const Indices& named,
                              bool may_have_followers) {
  Progress& progress = state.control->progress;
  MailboxHeader& header = *call.mailbox.header;
  if (Team::member() == 0) {
    const bool keeps = call.mailbox.keeps_unread;
    progress.mail_start = keeps ? header.written : 0;
    progress.mail_room = call.mailbox.capacity - (keeps ? header.written - atomic_load(&header.taken) : 0);
    post(state, call, MailboxEntry::kNotOk, 0, 0);
  }
  Team::sync();
  if (may_have_followers) spread_to_followers(state, call, named);

  for (int64_t request = squad(); request < call.batch.num_requests; request += num_squads()) {
    const Span span = span_of(state, call.batch, request);
    const Exposure exposure = exposure_of(state, call, span, named);
    if (exposure.first_bad == kNowhere) continue;
    for_each_slot_held(state, call.batch, span, [&](int32_t position, int32_t slot, Use) {
      if (position >= exposure.first_suspect) state.add_page_of(slot, state.later_pages);
    });
    const bool in_first_page = exposure.first_reported - exposure.first_bad < state.page_size.value;
    if (Team::lane() == 0) {
      post(state, call, in_first_page ? exposure.first_reported : exposure.first_bad,
           request_id(call.batch, request), exposure.last_good_step);
      if (call.only_audits() && exposure.bytes_good_until != INT64_MAX)
        post(state, call, MailboxEntry::kByteDate, request_id(call.batch, request),
             exposure.bytes_good_until);
    }
  }
  Team::sync();

  for (int64_t word = Team::member(); word * 64 < state.num_pages(); word += Team::size()) {
    const uint64_t bad = atomic_load(state.bad_pages.words + word);
    const uint64_t pages = bad | atomic_load(state.later_pages.words + word);
    if (!pages) continue;
    for (int bit = 0; bit < 64 && call.purpose == Purpose::kStep; ++bit) {
      if (bad >> bit & 1) keep_dates_of_page(state, call, word * 64 + bit);
    }
    post(state, call, MailboxEntry::kPages, word * 64, int64_t(pages));
    state.bad_pages.words[word] = state.later_pages.words[word] = 0;
  }
  system_fence();
  Team::sync();
  if (Team::member() != 0) return;
  const uint64_t mailed = atomic_load(&progress.mailed);
  mailed <= progress.mail_room ? header.written = progress.mail_start + mailed
                               : header.overflowed_call = call.number;
  system_fence();
}

KVC_HD void post_finished(const Call& call) {
  if (Team::member() == 0) call.mailbox.header->finished = {call.number, call.step};
}

KVC_HD_COLD void release_findings(const State& state, const Call& call) {
  const uint64_t written = atomic_load(&state.control->log.written);
  for (uint64_t sequence = call.logged_before + Team::member(); sequence < written;
       sequence += Team::size()) {
    LogEntry& entry = *state.log.entry(sequence);
    if (entry.finding.reasons != kBytes) continue;
    entry.last_good_step = last_good_step_of(state, call, int32_t(entry.place.slot));
    state.log.release(sequence);
  }
}

// One team, once all the call's bytes are hashed.
KVC_HD void close_call(const State& state, const Call& call) {
  const Progress& progress = state.control->progress;
  const bool read_known_damage = atomic_load(&progress.read_known_damage);
  const bool found = atomic_load(&state.control->log.found) != call.found_before;
  if (found) release_findings(state, call);
  if (call.purpose != Purpose::kStep) return;
  if (found || read_known_damage) post_verdict(state, call, {}, progress.has_followers);
  post_finished(call);
}

// For guard_affected, a pass over the listed slots and then over all.
struct MarkReported {
  Reported reported;

  KVC_HD void operator()(const State& state, int64_t item) const {
    if (item < reported.num_slots) return void(state.add_page_of(at(reported.slots, item), state.bad_pages));
    const LogCursor& cursor = state.control->log;
    const int64_t slot = item - reported.num_slots, step = state.control->call.step;
    if (cursor.dropped == 0 || cursor.last_drop_step < reported.first_step || state.reported[slot] == 0)
      return;
    const int64_t age =
        (report_mark(step) + kReportMarks - (state.reported[slot] & kReportMarks)) % kReportMarks;
    if (step - age >= reported.first_step) state.add_page_of(slot, state.bad_pages);
  }
};

struct PostAffected {
  Indices named;

  KVC_HD void operator()(const State& state) const {
    const Call& call = state.control->call;
    post_verdict(state, call, named, call.batch.slots.data);
    post_finished(call);
  }
};

}  // namespace kvcanary::guard
