// The calls that make plans for canary_verify and canary_write. docs/ops.md and docs/sweep.md give their
// rules. Every pointer is memory of the device that the call runs on, and none of the calls needs scratch.
#pragma once

#include "kvcanary/core.h"

namespace kvcanary {

// One int32 row per request.
template <class Element>
struct RequestTable {
  Element* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // in elements
};

struct PlanParams {
  uint64_t struct_size = sizeof(PlanParams);

  int64_t batch_size = 0;                 // of the four arrays below
  const int64_t* request_rows = nullptr;  // into the tables; 0 is a padding request
  const int64_t* prefix_lens = nullptr;
  const int64_t* extend_lens = nullptr;
  const int64_t* token_table_lens = nullptr;  // null: no token is expected, and `token_table` is not read
  RequestTable<const int32_t> slot_table = {};
  RequestTable<const int32_t> token_table = {};
  int64_t token_offset = 0;             // the slot at position p holds the table's token p + token_offset
  int64_t window = 0;                   // 0: whole prefixes; otherwise it needs `window_map`
  const int64_t* window_map = nullptr;  // [window_map_size]; if given, slots go through it
  int64_t window_map_size = 0;

  // For VerifyParams.
  int64_t verify_capacity = 0;  // of the four arrays below
  int64_t* slots = nullptr;
  int64_t* expected_tokens = nullptr;
  int64_t* expected_positions = nullptr;
  int64_t* previous_slots = nullptr;
  int32_t* num_valid = nullptr;
  int32_t* enable = nullptr;

  // For WriteParams.
  int64_t request_capacity = 0;
  int64_t* offsets = nullptr;     // [request_capacity + 1]
  int64_t* seed_slots = nullptr;  // [request_capacity]
  int32_t* num_requests = nullptr;
};

KVCANARY_API Status canary_plan(const PlanParams& params, const Device& device);

struct ScatterTokensParams {
  uint64_t struct_size = sizeof(ScatterTokensParams);
  const int64_t* tokens = nullptr;  // [num_tokens]
  int64_t num_tokens = 0;
  int64_t batch_size = 0;
  const int64_t* offsets = nullptr;       // [batch_size + 1]
  const int64_t* request_rows = nullptr;  // [batch_size]
  RequestTable<int32_t> token_table = {};
};

// Copies each request's range of `tokens` to the start of its row, cut at the row's end.
KVCANARY_API Status canary_scatter_tokens(const ScatterTokensParams& params, const Device& device);

// Consecutive entries of a sweep plan that hold consecutive positions: a node of a prefix tree.
struct SweepRun {
  int64_t first_entry;  // it ends where the next run starts
  int64_t first_position;
  const int64_t* slots;        // one for each of its entries
  const int64_t* predecessor;  // the slot before its first; null at position 0, or if that slot is evicted
};

struct SweepParams {
  uint64_t struct_size = sizeof(SweepParams);
  const SweepRun* runs = nullptr;  // [num_runs], by rising `first_entry`, from 0
  int64_t num_runs = 0;
  int64_t num_entries = 0;  // of the three arrays below
  int64_t* slots = nullptr;
  int64_t* expected_positions = nullptr;
  int64_t* previous_slots = nullptr;
};

// Gives each entry of the runs its slot, its position and its predecessor.
KVCANARY_API Status canary_expand_runs(const SweepParams& params, const Device& device);

struct MapSlotsParams {
  uint64_t struct_size = sizeof(MapSlotsParams);
  int64_t* slots = nullptr;  // [count]
  int64_t count = 0;
  const int64_t* window_map = nullptr;  // [window_map_size]
  int64_t window_map_size = 0;
};

// Puts slots through a window map, in place. A negative one stays; one past the map becomes INT64_MAX.
KVCANARY_API Status canary_map_slots(const MapSlotsParams& params, const Device& device);

}  // namespace kvcanary
