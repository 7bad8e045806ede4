// Plans a ragged prefill for a KV cache that compresses each `compress_ratio` tokens into one entry.
#pragma once

#include "kvcanary/core.h"

namespace kvcanary {

// One token. Every byte of an unused row is 0xFF, a ragged_id that no token has.
struct PlanRow {
  uint32_t ragged_id;   // its index in the flat batch
  uint32_t batch_id;    // its request
  uint32_t position;    // its index in that request's sequence
  uint32_t window_len;  // how much of the span that ends at this token comes from earlier steps
};

// Bits of PlanPrefillParams::status.
enum PlanFault : int32_t {
  kPlanNegativeLength = 1,
  kPlanExtendPastSeq = 2,
  kPlanLengthPast32Bits = 4,
  kPlanOverCapacity = 8,
};

// Every pointer is to the memory of the device that runs the call.
struct PlanPrefillParams {
  uint64_t struct_size = sizeof(PlanPrefillParams);
  int64_t batch_size = 0;
  const int64_t* extend_lens = nullptr;  // [batch_size] tokens in this step; 0 marks padding
  const int64_t* seq_lens = nullptr;     // [batch_size] tokens after this step

  int64_t capacity = 0;           // at least the sum of extend_lens
  void* compress_plan = nullptr;  // PlanRow[capacity], at any alignment: the tokens that complete a group
  void* write_plan = nullptr;     // likewise: the tokens whose state a later step needs

  int64_t compress_ratio = 0;
  bool overlap = false;
  bool pad = false;  // fill the unused rows; CUDA always does

  int32_t* status = nullptr;  // optional: receives the PlanFault bits, so 0 for a good batch

  // Each request's last so many new tokens are always in the write plan. Speculative decoding needs their
  // state again when it rejects a draft.
  int64_t keep_last = 0;
};

// Both are `capacity` where the unused rows were filled.
struct PlanCounts {
  int64_t compress_rows = 0;
  int64_t write_rows = 0;
};

// Rows come in ragged_id order. Given bad lengths, the CPU fails and writes nothing; CUDA cannot, so it
// leaves every row unused and says why in `status`. `counts` is host memory, or null.
KVCANARY_API Status plan_prefill(const PlanPrefillParams& params, PlanCounts* counts, const Device& device);

}  // namespace kvcanary
