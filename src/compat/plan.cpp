#include "compat/plan.h"

#include "common/parallel.h"
#include "common/region.h"

namespace kvcanary {
namespace {

constexpr int64_t kEntryGrain = 1 << 16;

void validate(const PlanParams& plan) {
  KVC_REQUIRE(in_range(plan.verify_capacity, int64_t{INT32_MAX} + 1),
              "verify_capacity: expected 0 to 2^31 - 1, got %" PRId64, plan.verify_capacity);
  KVC_REQUIRE(in_range(plan.request_capacity, int64_t{INT32_MAX} + 1),
              "request_capacity: expected 0 to 2^31 - 1, got %" PRId64, plan.request_capacity);
  KVC_REQUIRE(in_range(plan.batch_size, plan.request_capacity + 1),
              "batch_size: expected 0 to request_capacity (%" PRId64 "), got %" PRId64, plan.request_capacity,
              plan.batch_size);
  KVC_REQUIRE(plan.window >= 0, "window: expected 0 or more, got %" PRId64, plan.window);
  KVC_REQUIRE(plan.window == 0 || plan.window_map, "window_map: expected one for a window, got null");

  const auto table = [](const char* name, const RequestTable<const int32_t>& given) {
    return Region(name, given.data, 4, given.columns, given.rows, given.row_stride);
  };
  // The lengths are read again after the total is known, so a write to them could overrun the plan.
  expect_apart({{"request_rows", plan.request_rows, 8, plan.batch_size},
                {"prefix_lens", plan.prefix_lens, 8, plan.batch_size},
                {"extend_lens", plan.extend_lens, 8, plan.batch_size},
                {"token_table_lens", plan.token_table_lens, 8, plan.token_table_lens ? plan.batch_size : 0},
                {"window_map", plan.window_map, 8, plan.window_map_size},
                table("slot_table", plan.slot_table),
                table("token_table", plan.token_table)},
               {{"slots", plan.slots, 8, plan.verify_capacity},
                {"expected_tokens", plan.expected_tokens, 8, plan.verify_capacity},
                {"expected_positions", plan.expected_positions, 8, plan.verify_capacity},
                {"previous_slots", plan.previous_slots, 8, plan.verify_capacity},
                {"num_valid", plan.num_valid, 4, 1},
                {"enable", plan.enable, 4, 1},
                {"offsets", plan.offsets, 8, plan.request_capacity + 1},
                {"seed_slots", plan.seed_slots, 8, plan.request_capacity},
                {"num_requests", plan.num_requests, 4, 1}});
}

// By value, so that the compiler knows that no store changes `plan`.
void store_entries(const PlanParams plan, int64_t begin, int64_t end) {
  for (int64_t request = 0, first = 0; request < plan.batch_size && first < end; ++request) {
    const int64_t last = first + entries_of(plan, request);
    if (last > begin) {
      const PlannedRequest planned(plan, request);
      for (int64_t entry = std::max(first, begin); entry < std::min(last, end); ++entry)
        planned.store(plan, entry - first, entry);
    }
    first = last;
  }
}

void make_plan(Cpu cpu, const PlanParams& plan) {
  constexpr SaturatingSum sum;
  int64_t entries = 0;
  plan.offsets[0] = 0;
  for (int64_t request = 0; request < plan.batch_size; ++request) {
    entries = sum(entries, entries_of(plan, request));
    plan.offsets[request + 1] = sum(plan.offsets[request], new_tokens_of(plan, request));
    plan.seed_slots[request] = seed_of(plan, request);
  }
  std::fill(plan.offsets + plan.batch_size + 1, plan.offsets + plan.request_capacity + 1, 0);
  store_counts(plan, entries);
  if (entries > plan.verify_capacity) return;
  // Each range walks the batch to find its requests, so it is no shorter than the batch.
  parallel_for(cpu, entries, std::max(kEntryGrain, plan.batch_size),
               [&](int64_t begin, int64_t end) { store_entries(plan, begin, end); });
}

}  // namespace

Status canary_plan(const PlanParams& params, const Device& device) {
  return at_boundary([&] {
    const PlanParams plan = upgraded(params);
    validate(plan);
    dispatch(device, [&](auto backend) { make_plan(backend, plan); });
  });
}

}  // namespace kvcanary
