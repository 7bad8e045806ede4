// Validates the arguments of the calls that run on a device, and sends them to its back end.
#include <cinttypes>

#include "common/verify_plan.h"
#include "guard/calls.h"
#include "guard/compare.h"
#include "guard/handle.h"
#include "guard/open.h"
#include "guard/setup.h"

namespace kvcanary::guard {

void validate(const char* name, const Indices& indices, bool required) {
  KVC_REQUIRE(indices.data || !required, "%s: expected memory, got null", name);
  KVC_REQUIRE(indices.element_bytes == 4 || indices.element_bytes == 8,
              "%s: expected elements of 4 or 8 bytes, got %" PRId64, name, indices.element_bytes);
  KVC_REQUIRE((reinterpret_cast<uintptr_t>(indices.data) & (indices.element_bytes - 1)) == 0,
              "%s: expected aligned elements", name);
}

Batch validated(const State& state, const Batch& given, bool needs_tokens) {
  return validated(given, state.control, state.window != 0, needs_tokens);
}

Batch validated(const Batch& given, const void* readable, bool has_window, bool needs_tokens) {
  Batch batch = upgraded(given);
  KVC_REQUIRE(
      in_range(batch.num_requests, kMaxBatchSize + 1) && in_range(batch.num_tokens, kMaxBatchSize + 1),
      "batch: expected at most %" PRId64 " requests and as many tokens, got %" PRId64 " and %" PRId64,
      kMaxBatchSize, batch.num_requests, batch.num_tokens);
  KVC_REQUIRE(in_range(batch.table_width, kMaxPosition + 1) &&
                  in_range(batch.history_width, kMaxPosition + 1) &&
                  in_range(batch.window_map_size, kMaxPosition + 1),
              "block_table, history and window_map: expected at most 2^30 columns");
  if (!batch.rows.data) batch.num_rows = batch.num_requests;
  KVC_REQUIRE(in_range(batch.num_rows, kMaxPosition + 1), "num_rows: expected at most 2^30, got %" PRId64,
              batch.num_rows);
  const bool requests = batch.num_requests > 0, rows = requests && batch.num_rows > 0;
  const bool tokens = batch.num_tokens > 0 && (needs_tokens || batch.slots.data);
  validate("rows", batch.rows, false);
  validate("block_table", batch.block_table, rows && batch.table_width > 0);
  validate("prefix_lens", batch.prefix_lens, requests);
  validate("query_starts", batch.query_starts, tokens);
  validate("tokens", batch.tokens, tokens);
  validate("positions", batch.positions, tokens);
  validate("slots", batch.slots, tokens);
  validate("request_ids", batch.request_ids, false);
  validate("history", batch.history, rows && batch.history_width > 0);
  validate("identities", batch.identities, false);
  validate("parents", batch.parents, false);
  validate("ring_starts", batch.ring_starts, false);
  validate("window_map", batch.window_map, batch.window_map_size > 0);
  KVC_REQUIRE(has_window || !batch.ring_starts.data,
              "ring_starts: expected none, as this Guard has no window");
  // An entry of these is loaded before its column is known to be valid.
  if (batch.history_width == 0) batch.history = {readable, 8, 0, 0};
  if (batch.table_width == 0) batch.block_table = {readable, 8, 0, 0};
  return batch;
}

}  // namespace kvcanary::guard

namespace kvcanary {
namespace {

using namespace guard;

SlotList validated(const SlotList& given) {
  const SlotList list = upgraded(given);
  KVC_REQUIRE(in_range(list.count, int64_t{1} << 31), "count: expected under 2^31 slots, got %" PRId64,
              list.count);
  validate("indices", list.indices, list.count > 0);
  return list;
}

bool is_in_a_step(const Guard& guard) {
  return guard.unjoined && guard.unjoined->stage == Step::Stage::kOpen;
}

// Calls `body(calls)`, with the back end's SlotCalls.
template <class Body>
Status run(Guard* guard, const Device& device, Body&& body, bool skip_during_step = false) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    expect_own_device(*guard, device);
    const CallLock lock(*guard);
    if (skip_during_step && is_in_a_step(*guard)) return;
    follow_last_step(*guard, device);
    dispatch(device, [&](auto backend) { body(SlotCalls<decltype(backend)>{backend, guard->state}); });
    if (device.kind == DeviceKind::kCpu) publish_totals(guard->state);
  });
}

Status run_inline(Guard* guard, const Batch& batch, Purpose purpose, const Device& device) {
  return run(guard, device, [&](auto calls) {
    run_batch(calls.backend, *guard, {guard::validated(calls.state, batch), purpose}, kBothHalves);
  });
}

}  // namespace

Status guard_verify(Guard* guard, const Batch& batch, const Device& device) {
  return run_inline(guard, batch, Purpose::kVerify, device);
}

Status guard_audit(Guard* guard, const Batch& batch, const Device& device) {
  return run_inline(guard, batch, Purpose::kAudit, device);
}

Status guard_record(Guard* guard, const Batch& batch, const Device& device) {
  return run_inline(guard, batch, Purpose::kRecord, device);
}

Status guard_sweep(Guard* guard, const VerifyParams& given, const Device& device) {
  return run(guard, device, [&](auto calls) { calls.sweep(validated_plan(given)); });
}

Status guard_audit_slots(Guard* guard, const SlotList& slots, bool part_full, const Device& device) {
  return run(guard, device, [&](auto calls) { calls.audit(validated(slots), part_full); });
}

Status guard_free_slots(Guard* guard, const SlotList& slots, const Device& device) {
  return run(guard, device, [&](auto calls) { calls.free(validated(slots)); });
}

Status guard_compare_slots(Guard* guard, const SlotList& slots, int64_t first_source, int64_t num_sources,
                           uint8_t* differs, const Device& device) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    expect_own_device(*guard, device);
    require_between("first_source", first_source, 0, guard->state.sources.count - 1);
    require_between("num_sources", num_sources, 1, guard->state.sources.count - first_source);
    const Comparison comparison = {validated(slots), int32_t(first_source), int32_t(num_sources), differs};
    KVC_REQUIRE(differs || comparison.list.count == 0, "differs: expected memory, got null");
    const CallLock lock(*guard);
    if (!is_in_a_step(*guard)) follow_last_step(*guard, device);
    dispatch(device, [&](auto backend) { compare(backend, guard->state, comparison); });
  });
}

Status guard_gather(Guard* guard, const SlotList& slots, uint64_t* rows, const Device& device) {
  return run(guard, device, [&](auto calls) {
    validate("rows", {rows}, slots.count > 0);
    calls.gather(validated(slots), rows);
  });
}

Status guard_scatter(Guard* guard, const SlotList& slots, const uint64_t* rows, const Device& device) {
  return run(guard, device, [&](auto calls) {
    validate("rows", {rows}, slots.count > 0);
    calls.scatter(validated(slots), rows);
  });
}

Status guard_publish_stats(Guard* guard, const Device& device) {
  return run(guard, device, [](auto calls) { calls.publish_stats(); }, true);
}

}  // namespace kvcanary
