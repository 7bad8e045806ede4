// A step's life on the host: it begins, ends, is done, gives its verdict, and is kept for reuse.
#include <algorithm>
#include <bit>
#include <cinttypes>

#include "engine/calls.h"
#include "guard/calls.h"
#include "guard/handle.h"

namespace kvcanary {
namespace {

using namespace guard;
using Stage = Step::Stage;

// Room for a verdict that names everything. A graph's step has more, since its verdicts may wait unread.
uint64_t mailbox_entries(const State& state, const Batch& batch, bool captured) {
  const uint64_t most =
      1 + batch.num_requests * (batch.num_tokens ? 1 : 2) + ceil_div<int64_t>(state.num_pages(), 64);
  return captured ? 2 * most + 4096 : most;
}

template <class Backend>
Step& take_step(Backend backend, Guard& guard, const Batch& batch) {
  const bool captured = is_capturing(backend);
  const uint64_t entries = mailbox_entries(guard.state, batch, captured);
  auto& spares = guard.spare_steps;
  const auto fits = [&](const Step* spare) { return !captured && spare->call.mailbox.capacity >= entries; };
  const auto spare = std::find_if(spares.rbegin(), spares.rend(), fits);
  if (spare == spares.rend()) return *guard.steps.emplace_back(new_step(backend, guard, entries, captured));
  Step& step = **spare;
  spares.erase(std::next(spare).base());
  return step;
}

// A graph may write to its step's mailbox for as long as the Guard lives.
void keep_for_reuse(Step& step) {
  if (!step.is_captured()) step.guard->spare_steps.push_back(&step);
}

// Calls `start(step, backend)` on the step's stream, and hands the step to the caller unless that fails.
template <class Start>
Status start_step(Guard* guard, const Batch& given, bool needs_tokens, const Device& device, Step** result,
                  Start&& start) {
  return at_boundary([&] {
    KVC_REQUIRE(guard && result, "guard and step: expected a Guard and a result pointer, got null");
    expect_own_device(*guard, device);
    const Batch batch = validated(guard->state, given, needs_tokens);
    const CallLock lock(*guard);
    follow_last_step(*guard, device);
    dispatch(device, [&](auto backend) {
      Step& step = take_step(backend, *guard, batch);
      step.guard = guard;
      step.device = device;
      step.call = {.batch = batch, .mailbox = step.call.mailbox};
      try {
        start(step, forked(step, backend));
      } catch (...) {
        keep_for_reuse(step);
        throw;
      }
      *result = guard->unjoined = &step;
    });
  });
}

void end_step(Step& step, bool forward_ran, const Device& device) {
  Guard& guard = *step.guard;
  dispatch(device, [&](auto callers) {
    if (is_capturing(callers) != step.is_captured())
      fail(Status::kOutOfOrder, "a step must begin and end in the same graph capture, or outside any");
    const SlotCalls<decltype(callers)> calls = {forked(step, callers), guard.state};
    step.go_first(device.stream);
    forward_ran ? run_batch(calls.backend, guard, step.call, kBytesAfter) : calls.abandon_step();
    // An engine audits a request as it ends, and may then idle with no further call to bring the counts.
    if (device.kind == DeviceKind::kCpu || step.call.only_audits()) calls.publish_stats();
    step.seal();
  });
  step.stage = forward_ran ? Stage::kEnded : Stage::kForwardFailed;
}

// A replay may be writing it.
FinishedCall read_finished(const MailboxHeader& header) {
  for (;;) {
    const uint64_t number = __atomic_load_n(&header.finished.number, __ATOMIC_ACQUIRE);
    const int64_t step = __atomic_load_n(&header.finished.step, __ATOMIC_ACQUIRE);
    if (number == __atomic_load_n(&header.finished.number, __ATOMIC_ACQUIRE)) return {number, step};
  }
}

void add_entry(Step& step, const MailboxEntry& entry) {
  step.ok = false;
  if (entry.position >= 0) step.requests.push_back({entry.id, entry.position, entry.value});
  if (entry.position == MailboxEntry::kByteDate) step.byte_dates.push_back({entry.id, -1, entry.value});
  if (entry.position != MailboxEntry::kPages) return;
  for (auto bits = uint64_t(entry.value); bits; bits &= bits - 1)
    step.pages.push_back(entry.id + std::countr_zero(bits));
}

// One entry for each page, and for each request id with the earliest of its values.
void merge_repeats(Step& step) {
  std::sort(step.pages.begin(), step.pages.end());
  step.pages.erase(std::unique(step.pages.begin(), step.pages.end()), step.pages.end());
  std::ranges::sort(step.requests, {}, &DamagedRequest::request);
  size_t kept = 0;
  for (const DamagedRequest next : step.requests) {
    if (kept == 0 || step.requests[kept - 1].request != next.request) step.requests[kept++] = next;
    DamagedRequest& merged = step.requests[kept - 1];
    merged.position = std::min(merged.position, next.position);
    merged.last_good_step = std::min(merged.last_good_step, next.last_good_step);
  }
  step.requests.resize(kept);
}

// Takes the entries of the calls up to `finished`. A reused mailbox may still hold those of an earlier step.
void read_mailbox(Step& step, uint64_t finished) {
  const Mailbox& mailbox = step.call.mailbox;
  MailboxHeader& header = *mailbox.header;
  if (const uint64_t lost = atomic_load(&header.overflowed_call); lost != step.last_overflow_read) {
    step.last_overflow_read = lost;
    fail(Status::kOutOfOrder,
         "so many replays went unread that a verdict was lost, and it was not ok. The next call gives the "
         "rest");
  }
  step.ok = true;
  step.requests.clear();
  step.byte_dates.clear();
  step.pages.clear();
  const uint64_t written = __atomic_load_n(&header.written, __ATOMIC_ACQUIRE);
  uint64_t next = mailbox.keeps_unread ? header.taken : 0;
  for (; next < written; ++next) {
    const MailboxEntry entry = mailbox.entry(next);
    if (mailbox.keeps_unread ? entry.call > finished : entry.call != finished) break;
    add_entry(step, entry);
  }
  __atomic_store_n(&header.taken, next, __ATOMIC_RELEASE);
  merge_repeats(step);
  step.last_call_read = finished;
}

}  // namespace

Status guard_step_begin(Guard* guard, const Batch& batch, const uint8_t* audit, const Device& device,
                        Step** result) {
  return start_step(guard, batch, true, device, result, [&](Step& step, auto backend) {
    step.stage = Stage::kOpen;
    step.call.purpose = Purpose::kStep;
    step.call.audited = audit;
    run_batch(backend, *guard, step.call, kRecords);
  });
}

Status guard_affected(Guard* guard, const Batch& batch, const Reported& given, const Device& device,
                      Step** result) {
  return start_step(guard, batch, false, device, result, [&](Step& step, auto backend) {
    const Reported reported = upgraded(given);
    KVC_REQUIRE(in_range(reported.num_slots, int64_t{1} << 31),
                "num_slots: expected under 2^31, got %" PRId64, reported.num_slots);
    validate("slots", reported.slots, reported.num_slots > 0);
    validate("positions", reported.positions, false);
    SlotCalls<decltype(backend)>{backend, guard->state}.affected(step.call, reported);
    step.seal();
    step.stage = Stage::kEnded;
  });
}

Status guard_step_end(Step* step, bool forward_ran, const Device& device) {
  return at_boundary([&] {
    KVC_REQUIRE(step, "step: expected a Step, got null");
    expect_own_device(*step->guard, device);
    const CallLock lock(*step->guard);
    if (step->stage != Stage::kOpen) fail(Status::kOutOfOrder, "this step has ended already");
    end_step(*step, forward_ran, device);
  });
}

Status guard_step_done(Step* step, const Device& device) {
  return at_boundary([&] {
    KVC_REQUIRE(step, "step: expected a Step, got null");
    Guard& guard = *step->guard;
    expect_own_device(guard, device);
    const CallLock lock(guard);
    if (step->stage == Stage::kOpen)
      fail(Status::kOutOfOrder, "this step has not ended, so it cannot be done");
    join(*step, device);
    if (guard.unjoined == step) guard.unjoined = nullptr;
  });
}

Status guard_step_verdict(Step* step, Verdict* verdict) {
  return at_boundary([&] {
    KVC_REQUIRE(step && verdict, "step and verdict: expected a Step and a result pointer, got null");
    check_struct_size(*verdict);
    if (step->stage == Stage::kOpen)
      fail(Status::kOutOfOrder, "this step has not ended, so it has no verdict");
    if (step->stage == Stage::kForwardFailed)
      fail(Status::kOutOfOrder, "this step's forward failed, so it has no verdict");
    step->wait();
    const FinishedCall finished = read_finished(*step->call.mailbox.header);
    if (finished.number == 0)
      fail(Status::kOutOfOrder, "this step's graph has not been replayed, so it has no verdict");
    if (finished.number != step->last_call_read) read_mailbox(*step, finished.number);
    if (step->call.purpose != Purpose::kStep) {
      for (DamagedRequest& request : step->requests) request.last_good_step = 0;
    }
    deliver(Verdict{.step = finished.step,
                    .ok = step->ok,
                    .requests = step->requests.data(),
                    .num_requests = int64_t(step->requests.size()),
                    .pages = step->pages.data(),
                    .num_pages = int64_t(step->pages.size()),
                    .captured = step->is_captured()},
            verdict);
  });
}

std::span<const DamagedRequest> engine::byte_dates(const Step* step) { return step->byte_dates; }

void guard_step_release(Step* step) {
  if (!step) return;
  Guard& guard = *step->guard;
  const CallLock lock(guard);
  if (guard.unjoined == step) {
    guard.unjoined = nullptr;
    // If CUDA fails here, the next call says so.
    (void)at_boundary([&] {
      if (step->stage == Stage::kOpen) end_step(*step, false, step->device);
      join(*step, step->device);
    });
  }
  (void)at_boundary([&] { keep_for_reuse(*step); });
}

}  // namespace kvcanary
