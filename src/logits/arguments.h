// The checks that token_logprobs and token_scores share.
#pragma once

#include "common/region.h"
#include "logits/logprobs.h"

namespace kvcanary::logits {

// -1 for a shape that no call takes.
inline int64_t scratch_bytes(int64_t rows, int64_t columns, int64_t bytes_per_segment) {
  if (rows < 0 || columns <= 0) return -1;
  const int64_t segments = (columns - 1) / kSegment + 1;
  int64_t bytes;
  return __builtin_mul_overflow(rows, segments * bytes_per_segment, &bytes) ? -1 : bytes;
}

inline Region logits_region(const TokenLogprobsParams& params) {
  return {"logits",       params.logits, element_bytes(params.logits_type, "logits_type"),
          params.columns, params.rows,   params.logits_row_stride};
}

inline Region output_region(const TokenLogprobsParams& params) {
  return {"output",    params.output,         sizeof(float), params.targets_per_row,
          params.rows, params.targets_per_row};
}

// What must hold even for a call with nothing to do.
inline void check_settings(const TokenLogprobsParams& params) {
  if (params.cap != kNoCap) expect_positive_float(params.cap, "cap");
  expect_positive_float(params.temperature, "temperature");
  KVC_REQUIRE(params.columns > 0, "logits: expected at least one column, got %" PRId64, params.columns);
  KVC_REQUIRE(params.target_bytes == 4 || params.target_bytes == 8, "target_bytes: expected 4 or 8, got %d",
              params.target_bytes);
  logits_region(params);
  output_region(params);
}

// `inputs` and `outputs` are the call's further arguments.
inline void check_memory(const TokenLogprobsParams& params, int64_t bytes_per_segment,
                         std::initializer_list<Region> inputs = {},
                         std::initializer_list<Region> outputs = {}) {
  const Region first_row("targets", params.targets, params.target_bytes, 1, params.targets_per_row,
                         params.targets_column_stride);
  const int64_t reach =
      params.targets_per_row ? (params.targets_per_row - 1) * params.targets_column_stride + 1 : 0;
  const Region targets("targets", params.targets, params.target_bytes, reach, params.rows,
                       params.targets_row_stride);
  const Region temperatures("row_temperatures", params.row_temperatures, sizeof(float),
                            params.row_temperatures ? params.rows : 0);
  const int64_t needed = scratch_bytes(params.rows, params.columns, bytes_per_segment);
  KVC_REQUIRE(params.scratch_bytes >= needed, "scratch_bytes: expected at least %" PRId64 ", got %" PRId64,
              needed, params.scratch_bytes);
  const Region scratch("scratch", params.scratch, bytes_per_segment, needed / bytes_per_segment);
  const Region logits = logits_region(params), output = output_region(params);
  expect_apart({logits, targets, temperatures}, {scratch, output});
  expect_apart({logits, targets, temperatures, scratch, output}, outputs);
  expect_apart(inputs, {scratch, output});
  expect_apart(inputs, outputs);
}

}  // namespace kvcanary::logits
