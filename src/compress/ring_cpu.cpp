// The ring plans on the host. Every row comes from the same functions as on a GPU.
#include <cinttypes>
#include <optional>

#include "compress/ring.h"

namespace kvcanary::compress {
namespace {

// Raises for the bad index that left this token's row unused: its own, or else its earlier group's.
[[noreturn]] void refuse(const Ring& ring, int64_t request, uint32_t position) {
  if (ring.locate(request, position) >= 0) position = ring.earlier(position);
  const RingParams& params = ring.params;
  const int32_t bad = ring.locate(request, position);
  KVC_REQUIRE(bad != kBadRid,
              "rid: expected one of the first %" PRId64 " rows of req_to_token, got %" PRId64
              " for request %" PRId64,
              ring.rids(), params.rid[request], request);
  KVC_REQUIRE(bad != kBadPosition,
              "req_to_token: expected a column for position %u of request %" PRId64 ", got %" PRId64
              " columns",
              position, request, params.req_to_token.columns);
  KVC_REQUIRE(bad != kBadSlot,
              "req_to_token: expected a slot among the %" PRId64
              " of full_to_state, got one outside them for position %u of request %" PRId64,
              params.num_slots, position, request);
  fail(Status::kInvalidArgument,
       "full_to_state: expected a state from 0 to %d, got one outside that for position %u of request "
       "%" PRId64,
       INT32_MAX, position, request);
}

}  // namespace

PlanCounts run_ring_prefill(Cpu, const PlanPrefillParams& batch, const RingRules& rules) {
  expect_good_lengths(batch);
  void* const plans[2] = {batch.compress_plan, batch.write_plan};
  int64_t used[2] = {}, tokens = 0;
  std::optional<PlanRow> first_bad;
  for (int64_t i = 0; i < batch.batch_size; ++i) {
    const int64_t extend = batch.extend_lens[i], seq = batch.seq_lens[i];
    // Pinned memory may be under a copy, and that must not overrun the plans.
    KVC_REQUIRE(!length_fault(extend, seq) && tokens + extend <= batch.capacity,
                "extend_lens: expected lengths that hold still, got some that changed during the call");
    const Request request = {uint32_t(i), uint32_t(tokens), uint32_t(seq - extend)};
    const RingRuns runs = rules.runs(uint32_t(extend), uint32_t(seq));
#pragma GCC unroll 2
    for (const Plan plan : {kCompress, kWrite}) {
      const uint32_t count = plan == kCompress ? runs.compress.count : runs.write.count;
      for (uint32_t nth = 0; nth < count; ++nth) {
        const PlanRow row = rules.row(request, rules.token(plan, runs, nth));
        if (!rules.store(plan, plans[plan], used[plan]++, row) && !first_bad) first_bad = row;
      }
    }
    tokens += extend;
  }
  for (const Plan plan : {kCompress, kWrite}) {
    for (; batch.pad && used[plan] < batch.capacity; ++used[plan])
      rules.store_unused(plan, plans[plan], used[plan]);
  }
  if (first_bad) refuse(rules.ring, first_bad->batch_id, first_bad->position);
  if (batch.status) *batch.status = 0;
  return {used[kCompress], used[kWrite]};
}

void run_ring_decode(Cpu, const Ring& ring, RingDecodeRow* plan) {
  const RingParams& params = ring.params;
  std::optional<int64_t> first_bad;
  for (int64_t request = 0; request < params.batch_size; ++request) {
    if (ring.decode(request, plan) && !first_bad) first_bad = request;
  }
  if (first_bad) {
    const int64_t seq = params.seq_lens[*first_bad];
    KVC_REQUIRE(!length_fault(0, seq),
                "seq_lens: expected 0 to %" PRId64 ", got %" PRId64 " for request %" PRId64, kMaxLength, seq,
                *first_bad);
    refuse(ring, *first_bad, uint32_t(seq - 1));
  }
  if (params.status) *params.status = 0;
}

}  // namespace kvcanary::compress
