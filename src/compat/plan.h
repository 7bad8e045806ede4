// The rules of canary_plan.
#pragma once

#include "common/backend.h"
#include "digest/window_map.h"
#include "kvcanary/plan.h"

namespace kvcanary {

constexpr int64_t kPaddingRequest = 0;

// Of two counts. It stops at the top, so that wild lengths cannot wrap round to a plausible total.
struct SaturatingSum {
  KVC_HD int64_t operator()(int64_t a, int64_t b) const { return a > INT64_MAX - b ? INT64_MAX : a + b; }
};

KVC_HD int64_t positive_unless_padding(const PlanParams& plan, const int64_t* lens, int64_t request) {
  const int64_t length = lens[request];
  return plan.request_rows[request] == kPaddingRequest || length < 0 ? 0 : length;
}

KVC_HD int64_t entries_of(const PlanParams& plan, int64_t request) {
  const int64_t prefix = positive_unless_padding(plan, plan.prefix_lens, request);
  return plan.window > 0 && prefix > plan.window ? plan.window : prefix;
}

KVC_HD int64_t new_tokens_of(const PlanParams& plan, int64_t request) {
  return positive_unless_padding(plan, plan.extend_lens, request);
}

KVC_HD int64_t slot_at(const PlanParams& plan, int64_t row, int64_t position) {
  const auto& table = plan.slot_table;
  if (!in_range(row, table.rows) || !in_range(position, table.columns)) return kSlotOutOfRange;
  const int64_t slot = table.data[row * table.row_stride + position];
  return plan.window_map ? through_window_map(plan.window_map, plan.window_map_size, slot) : slot;
}

KVC_HD int64_t seed_of(const PlanParams& plan, int64_t request) {
  const int64_t prefix = plan.prefix_lens[request];
  if (prefix <= 0 || new_tokens_of(plan, request) == 0) return -1;
  return slot_at(plan, plan.request_rows[request], std::min(prefix, plan.slot_table.columns) - 1);
}

// What a request's entries share.
struct PlannedRequest {
  int64_t row, first_position;
  int64_t known_tokens;  // the scatter cuts a request's tokens at the row's end, so those past it are unknown
  bool lacks_token_row;

  KVC_HD PlannedRequest(const PlanParams& plan, int64_t request)
      : row(plan.request_rows[request]),
        first_position(plan.prefix_lens[request] - entries_of(plan, request)),
        known_tokens(0),
        lacks_token_row(plan.token_table_lens && !in_range(row, plan.token_table.rows)) {
    if (plan.token_table_lens && !lacks_token_row)
      known_tokens = std::clamp<int64_t>(plan.token_table_lens[request], 0, plan.token_table.columns);
  }

  // Stores the request's `nth` entry.
  KVC_HD void store(const PlanParams& plan, int64_t nth, int64_t entry) const {
    const int64_t position = first_position + nth;
    const auto column = int64_t(uint64_t(position) + uint64_t(plan.token_offset));
    const int64_t slot = lacks_token_row ? kSlotOutOfRange : slot_at(plan, row, position);
    const int64_t previous = position == 0 ? -1 : slot_at(plan, row, position - 1);
    const int64_t token = in_range(column, known_tokens)
                              ? plan.token_table.data[row * plan.token_table.row_stride + column]
                              : -1;
    plan.slots[entry] = slot;
    plan.previous_slots[entry] = previous;
    plan.expected_tokens[entry] = token;
    plan.expected_positions[entry] = position;
  }
};

KVC_HD void store_counts(const PlanParams& plan, int64_t entries) {
  *plan.num_valid = int32_t(std::min(entries, plan.verify_capacity));
  *plan.enable = entries <= plan.verify_capacity;
  *plan.num_requests = int32_t(plan.batch_size);
}

void make_plan(Cuda cuda, const PlanParams& plan);

}  // namespace kvcanary
