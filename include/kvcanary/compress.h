// Plans a ragged prefill for a KV cache that compresses each `compress_ratio` tokens into one entry.
#pragma once

#include "kvcanary/core.h"
#include "kvcanary/plan.h"

namespace kvcanary {

// One token. Every byte of an unused row is 0xFF, a ragged_id that no token has.
struct PlanRow {
  uint32_t ragged_id;   // its index in the flat batch
  uint32_t batch_id;    // its request
  uint32_t position;    // its index in that request's sequence
  uint32_t window_len;  // how much of the span that ends at this token comes from earlier steps
};

// Bits of a planner's status.
enum PlanFault : int32_t {
  kPlanNegativeLength = 1,
  kPlanExtendPastSeq = 2,
  kPlanLengthPast32Bits = 4,
  kPlanOverCapacity = 8,
  kPlanBadIndex = 16,  // ring plans only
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

// Ring plans are SGLang 1.0.1's format. Their rows also say where a token's state lies in a pool of rings:
// its loc. A page is a loc divided by the ratio.

// Unused: {~0u, 0, 0, -1, -1}.
struct alignas(16) RingCompressRow {
  uint32_t seq_len;  // the token's position + 1
  uint16_t ragged_id;
  uint16_t window_len;
  // The pages of the token one ratio earlier, or else of the first, and of this token. Where window_len is 0
  // no state is read, and they are -1 and the request's index.
  int32_t pages[2];
};

// Unused: {~0u, -1}.
struct alignas(8) RingWriteRow {
  uint32_t ragged_id;
  int32_t loc;
};

// For a request's last token. Unused: {~0u, -1, -1, -1}.
struct alignas(16) RingDecodeRow {
  uint32_t seq_len;
  int32_t loc;
  int32_t pages[2];
};

// What both ring calls take. Every pointer is to the memory of the device that runs the call.
struct RingParams {
  uint64_t struct_size = sizeof(RingParams);
  int64_t batch_size = 0;
  const int64_t* seq_lens = nullptr;  // [batch_size] tokens after this step
  const int64_t* rid = nullptr;       // [batch_size] each request's row of req_to_token

  RequestTable<const int32_t> req_to_token = {};  // a slot for each position
  const int64_t* full_to_state = nullptr;         // [num_slots]
  int64_t num_slots = 0;

  int64_t compress_ratio = 0;  // 4, which overlaps, or 128
  int64_t ring_size = 0;       // a multiple of compress_ratio
  // At ratio 128 or with use_req_ring, each row of req_to_token has a ring, and no table is read:
  //   loc = rid * ring_size + position % ring_size
  // Otherwise each window page has one. With s = full_to_state[req_to_token[rid, position]]:
  //   loc = s / swa_page_size * ring_size + s % ring_size
  int64_t swa_page_size = 0;  // a multiple of ring_size, where it is used
  bool use_req_ring = false;

  int32_t* status = nullptr;  // optional: receives the PlanFault bits, so 0 for a good batch
};

struct RingPrefillParams {
  uint64_t struct_size = sizeof(RingPrefillParams);
  const int64_t* extend_lens = nullptr;      // [batch_size] tokens in this step; 0 marks padding
  bool pad = false;                          // fill the unused rows; CUDA always does
  int64_t capacity = 0;                      // from the sum of extend_lens to 65,536
  RingCompressRow* compress_plan = nullptr;  // [capacity]
  RingWriteRow* write_plan = nullptr;        // [capacity]
};

// Order, bad lengths and `counts` are as for plan_prefill. A row that would follow an index out of range is
// left unused, and the others are written. The CPU then fails, and CUDA sets kPlanBadIndex.
KVCANARY_API Status plan_ring_prefill(const RingParams& ring, const RingPrefillParams& params,
                                      PlanCounts* counts, const Device& device);

// `plan` has a row for each request. A seq_len of 0 marks padding and leaves it unused. So does a bad length
// or index, which is then reported as above.
KVCANARY_API Status plan_ring_decode(const RingParams& ring, RingDecodeRow* plan, const Device& device);

}  // namespace kvcanary
