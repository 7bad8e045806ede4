#include "logits/logprobs.h"

#include "common/region.h"

namespace kvcanary {
namespace logits {
namespace {

void check(const TokenLogprobsParams& params) {
  if (params.cap != kNoCap) expect_positive_float(params.cap, "cap");
  expect_positive_float(params.temperature, "temperature");
  KVC_REQUIRE(params.columns > 0, "logits: expected at least one column, got %" PRId64, params.columns);
  KVC_REQUIRE(params.target_bytes == 4 || params.target_bytes == 8, "target_bytes: expected 4 or 8, got %d",
              params.target_bytes);
  const Region logits("logits", params.logits, element_bytes(params.logits_type, "logits_type"),
                      params.columns, params.rows, params.logits_row_stride);
  const Region output("output", params.output, sizeof(float), params.targets_per_row, params.rows,
                      params.targets_per_row);
  if (params.rows == 0 || params.targets_per_row == 0) return;

  const Region first_row("targets", params.targets, params.target_bytes, 1, params.targets_per_row,
                         params.targets_column_stride);
  const Region targets("targets", params.targets, params.target_bytes,
                       (params.targets_per_row - 1) * params.targets_column_stride + 1, params.rows,
                       params.targets_row_stride);
  const Region temperatures("row_temperatures", params.row_temperatures, sizeof(float),
                            params.row_temperatures ? params.rows : 0);
  const int64_t needed = token_logprobs_scratch_bytes(params.rows, params.columns);
  KVC_REQUIRE(params.scratch_bytes >= needed, "scratch_bytes: expected at least %" PRId64 ", got %" PRId64,
              needed, params.scratch_bytes);
  const Region scratch("scratch", params.scratch, sizeof(Partial), needed / int64_t{sizeof(Partial)});
  expect_apart({logits, targets, temperatures}, {scratch, output});
}

}  // namespace
}  // namespace logits

int64_t token_logprobs_scratch_bytes(int64_t rows, int64_t columns) {
  if (rows < 0 || columns <= 0) return -1;
  const int64_t segments = (columns - 1) / logits::kSegment + 1;
  int64_t bytes;
  return __builtin_mul_overflow(rows, segments * sizeof(logits::Partial), &bytes) ? -1 : bytes;
}

Status token_logprobs(const TokenLogprobsParams& given, const Device& device) {
  return at_boundary([&] {
    const TokenLogprobsParams params = upgraded(given);
    logits::check(params);
    dispatch(device, [&](auto backend) {
      if (params.rows > 0 && params.targets_per_row > 0) logits::run_logprobs(backend, params);
    });
  });
}

}  // namespace kvcanary
