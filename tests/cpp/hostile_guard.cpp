#include "hostile.h"

using namespace kvcanary;

namespace {

// Elements `stride` apart, which may be backwards, in rows of `width`.
template <class Honest>
Indices indices(Hostile& input, int64_t count, Honest honest, int64_t width = 0) {
  const int64_t gap = 1 + input.below(3), length = count ? (count - 1) * gap + 1 : 0;
  const int64_t first = input.below(4) == 3 && count ? length - 1 : 0, stride = first ? -gap : gap;
  const auto spread = [&](int64_t at) { return honest(std::abs(at - first) / gap); };
  if (input.below(2)) return {input.values<int32_t>(length, spread) + first, 4, stride, width * stride};
  return {input.values<int64_t>(length, spread) + first, 8, stride, width * stride};
}

// Close to a healthy step, so that it gets past the first checks. Rows may overlap, and so share prefixes.
Batch make_batch(Hostile& input, int64_t page_size, int64_t window) {
  const int64_t requests = input.below(4), length = input.size(7, 1400), tokens = requests * length;
  const int64_t width = input.below(6), apart = input.below(2) * width, first = input.below(3) * length,
                stagger = input.below(2) * length;
  const auto prefix = [=](int64_t row) { return first + row * stagger; };
  const auto position = [=](int64_t token) { return prefix(token / length) + token % length; };
  const auto same = [](int64_t i) { return i; };
  Batch batch = {
      .num_requests = requests,
      .num_tokens = tokens,
      .table_width = width,
      .block_table = indices(
          input, requests * width, [=](int64_t i) { return i / width * apart + i % width; }, width),
      .prefix_lens = indices(input, requests, prefix),
      .query_starts = indices(input, requests + 1, [=](int64_t row) { return row * length; }),
      .tokens = indices(input, tokens, position),
      .positions = indices(input, tokens, position),
      .slots = indices(input, tokens,
                       [=](int64_t token) { return token / length * apart * page_size + position(token); })};
  if (input.below(2)) batch.request_ids = indices(input, requests, same);
  if (input.below(2)) batch.identities = indices(input, requests, [](int64_t) { return 0; });
  if (input.below(3) == 0) batch.rows = indices(input, batch.num_rows = requests, same);
  if (input.below(3) == 0)
    batch.parents = indices(
        input, tokens, [=, fan = 1 + input.below(2)](int64_t token) { return token % length / fan - 1; });
  if (window && input.below(2))
    batch.ring_starts = indices(
        input, requests, [=](int64_t row) { return std::max<int64_t>(prefix(row) - window, 0) % window; });
  if (input.below(3) == 0)
    batch.window_map = indices(input, batch.window_map_size = 1 + input.below(60), same);
  if (const int64_t history = batch.history_width = input.below(20))
    batch.history = indices(input, requests * history, [=](int64_t i) { return i % history; }, history);
  return batch;
}

SlotList make_list(Hostile& input, int64_t count, int64_t page_size) {
  const bool are_pages = input.below(2);
  return {.indices = indices(input, are_pages ? (count + page_size - 1) / page_size : count,
                             [](int64_t i) { return i; }),
          .count = count,
          .are_pages = are_pages,
          .same_guard = input.below(2)};
}

void check_verdict(Step* step, const GuardConfig& config) {
  Verdict verdict;
  CHECK_OK(guard_step_verdict(step, &verdict));
  CHECK(!verdict.ok || verdict.num_pages + verdict.num_requests == 0);
  for (int64_t i = 0; i < verdict.num_pages; ++i)
    CHECK(0 <= verdict.pages[i] && verdict.pages[i] < config.sources->num_pages);
  for (int64_t i = 0; i < verdict.num_requests; ++i)
    CHECK(verdict.requests[i].position >= 0 && verdict.requests[i].last_good_step <= verdict.step);
}

Status take_step(Hostile& input, Guard* guard, const GuardConfig& config, const Batch& batch,
                 const Device& cpu) {
  const uint8_t audit[3] = {uint8_t(input.below(2)), 0, 255};
  Step* step;
  const Status status = guard_step_begin(guard, batch, input.below(2) ? audit : nullptr, cpu, &step);
  if (status != Status::kOk) return status;
  if (input.below(8) > 0) {
    CHECK_OK(guard_step_end(step, true, cpu));
    check_verdict(step, config);
  }
  guard_step_release(step);
  return status;
}

Status find_affected(Hostile& input, Guard* guard, const GuardConfig& config, Batch batch,
                     const Device& cpu) {
  const auto same = [](int64_t i) { return i; };
  if (input.below(2)) batch.slots = {};
  Step* step;
  const Status status = guard_affected(
      guard, batch, {.slots = indices(input, 2, same), .num_slots = 2, .positions = indices(input, 3, same)},
      cpu, &step);
  if (status != Status::kOk) return status;
  check_verdict(step, config);
  guard_step_release(step);
  return status;
}

void make_call(Hostile& input, Guard* guard, const GuardConfig& config) {
  const int64_t page_size = config.sources->page_size, count = input.size(20, 4100);
  const Device cpu = input.cpu();
  const auto with_batch = [&](auto call) {
    Batch batch = make_batch(input, page_size, config.window);
    const bool broken = input.break_one(batch, {&Batch::num_requests, &Batch::num_tokens, &Batch::table_width,
                                                &Batch::history_width, &Batch::window_map_size});
    CHECK_REFUSED_IF(broken, call(guard, batch, cpu));
  };
  const auto with_list = [&](auto call, auto... arguments) {
    SlotList list = make_list(input, count, page_size);
    const bool broken = input.break_one(list, {&SlotList::count});
    CHECK_REFUSED_IF(broken, call(guard, list, arguments..., cpu));
  };
  switch (input.below(13)) {
    case 0:
      return with_batch(guard_verify);
    case 1:
      return with_batch(guard_audit);
    case 2: {
      VerifyParams plan = input.verify_plan();
      const bool broken = input.break_one(plan, {&VerifyParams::capacity});
      CHECK_REFUSED_IF(broken, guard_sweep(guard, plan, cpu));
      return;
    }
    case 3:
      return with_list(guard_audit_slots, count % 2 == 1);
    case 4:
      return with_list(guard_free_slots);
    case 5: {
      uint64_t* rows = input.counting<uint64_t>(count * (kGuardRowHeadWords + config.num_sources));
      if (input.below(2)) with_list(guard_gather, rows);
      return with_list(guard_scatter, rows);
    }
    case 6:
      CHECK_SURVIVES(guard_publish_stats(
          guard, {.kind = DeviceKind(input.spoil(0)), .threads = int32_t(input.spoil(1))}));
      return;
    case 7:
    case 8:
      return with_batch(guard_record);
    case 9:
      return with_batch([&](Guard*, const Batch& batch, const Device&) {
        return find_affected(input, guard, config, batch, cpu);
      });
    default:
      return with_batch([&](Guard*, const Batch& batch, const Device&) {
        return take_step(input, guard, config, batch, cpu);
      });
  }
}

}  // namespace

void guard_session(Hostile& input) {
  const bool keeps_tags = input.below(50) == 49;
  const int64_t pages = keeps_tags ? 4096 : 1 + input.below(16), page_size = 1 + input.below(5);
  const int64_t reserved = input.below(2);
  std::vector<Source> sources(keeps_tags ? 1 : 1 + input.below(3));
  for (Source& source : sources) source = input.source(pages, page_size);
  if (keeps_tags) sources.assign(40, Source(sources[0]));
  const GuardConfig config = {.sources = sources.data(),
                              .num_sources = int64_t(sources.size()),
                              .reserved_pages = input.counting(reserved),
                              .num_reserved_pages = reserved,
                              .scrub_period = input.spoil(keeps_tags ? 16 : input.below(4)),
                              .window = input.spoil(input.below(2) * (keeps_tags ? 18 : 6)),
                              .ring_size = input.spoil(0),
                              .log_capacity = input.spoil(8),
                              .check_padding = input.below(2),
                              .check_stale_bytes = input.below(2)};
  int64_t state_bytes, log_bytes;
  if (guard_sizes(config, &state_bytes, &log_bytes) != Status::kOk) return;
  Guard* guard;
  CHECK_OK(guard_create(config, input.buffer<char>(state_bytes), input.buffer<char>(log_bytes), input.cpu(),
                        &guard));

  int64_t taken = 0;
  const auto take_all = [&] {
    uint64_t bits;
    for (Violation next; guard_next_violation(guard, &next, &bits) == Status::kOk && next.reasons;
         taken += next.count) {
      CHECK(-1 <= next.slot && next.slot < pages * page_size && bits >> sources.size() == 0);
    }
  };
  for (int calls = 0; calls < 8; ++calls) {
    make_call(input, guard, config);
    if (input.below(2)) take_all();
  }
  take_all();
  GuardStats stats;
  CHECK_OK(guard_stats(guard, &stats));
  CHECK(stats.violations_found == taken + stats.violations_dropped && stats.slots_checked >= 0);
  guard_destroy(guard);
}
