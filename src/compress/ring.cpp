#include "compress/ring.h"

#include "common/region.h"

namespace kvcanary {
namespace compress {
namespace {

void expect_multiple(int64_t value, const char* name, int64_t unit, const char* unit_name) {
  KVC_REQUIRE(value > 0 && value <= INT32_MAX && value % unit == 0,
              "%s: expected a positive multiple of %s = %" PRId64 " that fits in an int32, got %" PRId64,
              name, unit_name, unit, value);
}

void check_settings(const RingParams& ring) {
  KVC_REQUIRE(ring.compress_ratio == kOverlappingRatio || ring.compress_ratio == 128,
              "compress_ratio: expected 4 or 128, got %" PRId64, ring.compress_ratio);
  expect_multiple(ring.ring_size, "ring_size", ring.compress_ratio, "compress_ratio");
  if (has_page_rings(ring)) expect_multiple(ring.swa_page_size, "swa_page_size", ring.ring_size, "ring_size");
  KVC_REQUIRE(in_range(ring.batch_size, int64_t{1} << 31), "batch_size: expected 0 to %d, got %" PRId64,
              INT32_MAX, ring.batch_size);
}

// `inputs` and `plans` are the call's further arguments.
void check_memory(const RingParams& ring, std::initializer_list<Region> inputs,
                  std::initializer_list<Region> plans) {
  const auto& table = ring.req_to_token;
  const Region status("status", ring.status, sizeof(int32_t), ring.status ? 1 : 0);
  const std::initializer_list<Region> common = {
      {"seq_lens", ring.seq_lens, sizeof(int64_t), ring.batch_size},
      {"rid", ring.rid, sizeof(int64_t), ring.batch_size},
      {"req_to_token", table.data, sizeof(int32_t), table.columns, table.rows, table.row_stride},
      {"full_to_state", ring.full_to_state, sizeof(int64_t), ring.num_slots}};
  for (const auto& read : {common, inputs}) expect_apart(read, plans);
  for (const auto& others : {common, inputs, plans}) expect_apart(others, {status});
}

// A rejected draft takes a request back to as little as one token past its prefix, whose next group may reach
// span - 2 positions before that prefix. This is the most that can be written without the ring wrapping onto
// them. A ring of one span means that there is no speculation.
int64_t keep_last(const RingParams& ring, bool overlap) {
  const int64_t span = ring.compress_ratio << overlap;
  return ring.ring_size > span ? ring.ring_size - span + 2 : 0;
}

}  // namespace
}  // namespace compress

Status plan_ring_prefill(const RingParams& given_ring, const RingPrefillParams& given, PlanCounts* counts,
                         const Device& device) {
  return at_boundary([&] {
    const RingParams ring = upgraded(given_ring);
    const RingPrefillParams params = upgraded(given);
    compress::check_settings(ring);
    KVC_REQUIRE(in_range(params.capacity, compress::kMaxRingTokens + 1),
                "compress_plan: expected a capacity of 0 to %" PRId64 " rows, got %" PRId64,
                compress::kMaxRingTokens, params.capacity);
    compress::check_memory(ring, {{"extend_lens", params.extend_lens, sizeof(int64_t), ring.batch_size}},
                           {{"compress_plan", params.compress_plan, sizeof(RingCompressRow), params.capacity},
                            {"write_plan", params.write_plan, sizeof(RingWriteRow), params.capacity}});
    const bool overlap = ring.compress_ratio == compress::kOverlappingRatio;
    const PlanPrefillParams batch = {.batch_size = ring.batch_size,
                                     .extend_lens = params.extend_lens,
                                     .seq_lens = ring.seq_lens,
                                     .capacity = params.capacity,
                                     .compress_plan = params.compress_plan,
                                     .write_plan = params.write_plan,
                                     .compress_ratio = ring.compress_ratio,
                                     .overlap = overlap,
                                     .pad = params.pad,
                                     .status = ring.status,
                                     .keep_last = compress::keep_last(ring, overlap)};
    dispatch(device, [&](auto backend) {
      const PlanCounts found = compress::run_ring_prefill(backend, batch, {batch, ring});
      if (counts) *counts = found;
    });
  });
}

Status plan_ring_decode(const RingParams& given, RingDecodeRow* plan, const Device& device) {
  return at_boundary([&] {
    const RingParams ring = upgraded(given);
    compress::check_settings(ring);
    compress::check_memory(ring, {}, {{"decode_plan", plan, sizeof(RingDecodeRow), ring.batch_size}});
    dispatch(device, [&](auto backend) { compress::run_ring_decode(backend, compress::Ring(ring), plan); });
  });
}

}  // namespace kvcanary
