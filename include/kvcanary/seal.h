// The Seal: checks tensors that should not change, such as weights and scales. docs/seal.md is its manual.
//
// Calls that take a Device must be ordered, by one stream or by events. seal_next_violation and seal_stats
// may run beside them, on one thread at a time.
#pragma once

#include "kvcanary/guard.h"

namespace kvcanary {

struct Seal;

// Here a Source is one tensor of up to 8 axes, of which num_pages and page_size are the first two. Axes in
// the order of their strides are the fastest.
struct SealConfig {
  uint64_t struct_size = sizeof(SealConfig);
  const Source* tensors = nullptr;  // host memory
  int64_t num_tensors = 0;
  int64_t scrub_period = 1024;
};

// The two blocks of memory are as a Guard's. seal_create takes the tensors' bytes as right. Neither it nor
// seal_move can be captured in a graph.
KVCANARY_API Status seal_sizes(const SealConfig& config, int64_t* state_bytes, int64_t* log_bytes);
KVCANARY_API Status seal_create(const SealConfig& config, void* state, void* log, const Device& device,
                                Seal** seal);
KVCANARY_API void seal_destroy(Seal* seal);
// For tensors that are now at other addresses, with the same sizes.
KVCANARY_API Status seal_move(Seal* seal, const Source* tensors, const Device& device);

// One step's share of the bytes, and all of them.
KVCANARY_API Status seal_check(Seal* seal, const Device& device);
KVCANARY_API Status seal_audit(Seal* seal, const Device& device);
// Takes the bytes of `count` tensors, from `first` on, as right.
KVCANARY_API Status seal_update(Seal* seal, int64_t first, int64_t count, const Device& device);

// A violation's `slot` is the tensor's index. It never waits.
KVCANARY_API Status seal_next_violation(Seal* seal, Violation* violation);

// Totals as of the latest call that has run. A Seal has no slots.
struct RegionStats {
  uint64_t struct_size = sizeof(RegionStats);
  int64_t steps = 0;
  int64_t slots_recorded = 0;
  int64_t slots_checked = 0;
  int64_t slots_skipped = 0;
  int64_t slots_without_history = 0;
  int64_t bytes_checked = 0;
  int64_t bytes_skipped = 0;
  int64_t violations_found = 0;
  int64_t violations_dropped = 0;
};

KVCANARY_API Status seal_stats(const Seal* seal, RegionStats* stats);

// Stores at `digest`, on the device, the tensor digest that docs/records.md specifies.
KVCANARY_API Status tensor_digest(const Source& tensor, uint64_t* digest, const Device& device);

}  // namespace kvcanary
