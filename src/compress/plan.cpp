#include "compress/plan.h"

#include "common/region.h"

namespace kvcanary {
namespace compress {
namespace {

// Everything but the lengths, which only the back end can read.
void check(const PlanPrefillParams& params) {
  const int64_t max_ratio = kMaxLength >> params.overlap;
  KVC_REQUIRE(params.compress_ratio >= 1 && params.compress_ratio <= max_ratio,
              "compress_ratio: expected 1 to %" PRId64 ", so that the span fits in 32 bits, got %" PRId64,
              max_ratio, params.compress_ratio);
  KVC_REQUIRE(in_range(params.batch_size, kMaxLength + 1),
              "batch_size: expected 0 to %" PRId64 ", got %" PRId64, kMaxLength, params.batch_size);
  KVC_REQUIRE(in_range(params.capacity, int64_t{1} << 56),
              "capacity: expected a number of rows, got %" PRId64, params.capacity);
  KVC_REQUIRE(params.keep_last >= 0, "keep_last: expected 0 or more, got %" PRId64, params.keep_last);
  const int64_t plan_bytes = params.capacity * sizeof(PlanRow);
  expect_apart({{"extend_lens", params.extend_lens, sizeof(int64_t), params.batch_size},
                {"seq_lens", params.seq_lens, sizeof(int64_t), params.batch_size}},
               {{"compress_plan", params.compress_plan, 1, plan_bytes},
                {"write_plan", params.write_plan, 1, plan_bytes},
                {"status", params.status, sizeof(int32_t), params.status ? 1 : 0}});
}

}  // namespace
}  // namespace compress

Status plan_prefill(const PlanPrefillParams& given, PlanCounts* counts, const Device& device) {
  return at_boundary([&] {
    const PlanPrefillParams params = upgraded(given);
    compress::check(params);
    dispatch(device, [&](auto backend) {
      const PlanCounts found = compress::run_plan(backend, params);
      if (counts) *counts = found;
    });
  });
}

}  // namespace kvcanary
