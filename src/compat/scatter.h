// The rules of canary_scatter_tokens.
#pragma once

#include "common/backend.h"
#include "common/portable.h"
#include "kvcanary/plan.h"

namespace kvcanary {

// Copies every `step`th token of a request from `first` on. With a row or a range outside its tensor, none.
KVC_HD void copy_tokens(const ScatterTokensParams& params, int64_t request, int64_t first, int64_t step) {
  const auto& table = params.token_table;
  const int64_t row = params.request_rows[request];
  const int64_t begin = params.offsets[request], end = params.offsets[request + 1];
  if (!in_range(row, table.rows) || begin < 0 || end < begin || end > params.num_tokens) return;
  const int64_t count = std::min(end - begin, table.columns);
  const int64_t* __restrict__ source = params.tokens + begin;
  int32_t* __restrict__ target = table.data + row * table.row_stride;
  for (int64_t i = first; i < count; i += step) target[i] = int32_t(source[i]);
}

void scatter_tokens(Cuda cuda, const ScatterTokensParams& params);

}  // namespace kvcanary
