// The rules of canary_write. The chain writes a record's first three words, and the hashing its `kv`, so the
// two can run side by side.
#pragma once

#include "compat/context.h"
#include "digest/window_map.h"

namespace kvcanary {

KVC_HD int64_t requests_to_write(const WriteParams& plan) {
  return clamped<int64_t>(*plan.num_requests, 0, plan.request_capacity);
}

KVC_HD void begin_write(const Context& context, const WriteParams& plan) {
  atomic_add(context.kernel_run_counter, 1);
  if (*plan.num_requests > plan.request_capacity) context.report(out_of_range_row(-1));
}

// A request whose range is not inside the batch is reported, and nothing of it is written.
KVC_HD bool valid_range(const WriteParams& plan, int64_t request) {
  const int64_t begin = plan.offsets[request], end = plan.offsets[request + 1];
  return 0 <= begin && begin <= end && end <= plan.num_tokens;
}

KVC_HD int64_t slot_to_write(const WriteParams& plan, int64_t token) {
  const int64_t slot = plan.slots[token];
  return plan.window_map ? through_window_map(plan.window_map, plan.window_map_size, slot) : slot;
}

// Whether a request writes this token. If `all_valid`, the ranges lie end to end.
KVC_HD bool in_a_request(const WriteParams& plan, int64_t requests, bool all_valid, int64_t token) {
  if (all_valid) return requests > 0 && plan.offsets[0] <= token && token < plan.offsets[requests];
  for (int64_t request = 0; request < requests; ++request) {
    if (valid_range(plan, request) && plan.offsets[request] <= token && token < plan.offsets[request + 1])
      return true;
  }
  return false;
}

struct RequestWalk {
  int64_t begin = 0, end = 0;
  uint64_t running = anchor();
  bool assert_positions = false;
  int64_t last_position = 0;
  ViolationRow problem = {};
};

KVC_HD RequestWalk start_request(const Context& context, const WriteParams& plan, int64_t request) {
  RequestWalk walk;
  const int64_t seed = plan.seed_slots[request];
  if (!valid_range(plan, request)) {
    walk.problem = out_of_range_row(-1);
    return walk;
  }
  walk.begin = plan.offsets[request];
  walk.end = plan.offsets[request + 1];
  if (walk.begin == walk.end || seed < 0) return walk;
  if (seed >= context.num_slots) {
    walk.problem = out_of_range_row(seed);
    return walk;
  }
  const Record record = *context.record(seed);
  walk.running = link(record);
  walk.last_position = record.position;
  walk.assert_positions = context.assert_chain_positions && *context.assert_chain_positions;
  return walk;
}

// A token with a slot that is not negative.
struct TokenInput {
  int64_t slot = -1, token = 0, position = 0, expected_token = 0, expected_position = 0;
};

KVC_HD TokenInput read_token(const WriteParams& plan, int64_t index) {
  const int64_t* expected_tokens = plan.expected_tokens ? plan.expected_tokens : plan.tokens;
  const int64_t* expected_positions = plan.expected_tokens ? plan.expected_positions : plan.positions;
  return {slot_to_write(plan, index), plan.tokens[index], plan.positions[index], expected_tokens[index],
          expected_positions[index]};
}

KVC_HD ViolationRow check_input(const Context& context, const TokenInput& in, uint64_t prev) {
  int64_t reasons = 0;
  if (in.token != in.expected_token) reasons |= kWriteTokenMismatch;
  if (in.position != in.expected_position) reasons |= kWritePositionMismatch;
  if (in.slot >= context.hashable_slots) reasons |= kIndexOutOfRange;
  return {in.slot, in.position, in.token, in.expected_token, prev, uint64_t(in.expected_position), reasons};
}

KVC_HD ViolationRow check_succession(const TokenInput& in, uint64_t prev, int64_t last_position) {
  const int64_t expected = next_position(last_position);
  return {in.slot,
          in.position,
          in.token,
          in.token,
          prev,
          uint64_t(expected),
          in.position == expected ? 0 : int64_t{kWritePositionMismatch}};
}

void write(Cuda cuda, const Context& context, const WriteParams& plan);

}  // namespace kvcanary
