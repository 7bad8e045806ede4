// The StateGuard: checks a pool of recurrent states. docs/recurrent.md is its manual.
//
// Calls that take a Device must be ordered, by one stream or by events. state_guard_next_violation and
// state_guard_stats may run beside them, on one thread at a time.
#pragma once

#include "kvcanary/seal.h"

namespace kvcanary {

struct StateGuard;

struct StateGuardConfig {
  uint64_t struct_size = sizeof(StateGuardConfig);
  const Source* sources = nullptr;  // host memory. A slot is a page, and all have one num_pages
  int64_t num_sources = 0;
  const int64_t* reserved_slots = nullptr;  // host memory
  int64_t num_reserved_slots = 0;
  int64_t scrub_period = 128;
};

// The two blocks of memory are as a Guard's. state_guard_create cannot be captured in a graph.
KVCANARY_API Status state_guard_sizes(const StateGuardConfig& config, int64_t* state_bytes,
                                      int64_t* log_bytes);
KVCANARY_API Status state_guard_create(const StateGuardConfig& config, void* state, void* log,
                                       const Device& device, StateGuard** guard);
KVCANARY_API void state_guard_destroy(StateGuard* guard);

// Before the forward. `reads` [R] is the slot whose state each request starts from, or -1. `damaged` is [R]
// bytes on the device, and gets 1 for each request that must be dropped and 0 for the others. The batch needs
// no block_table, positions or slots.
KVCANARY_API Status state_guard_verify(StateGuard* guard, const Batch& batch, const Indices& reads,
                                       uint8_t* damaged, const Device& device);
// After it, with the same batch. `writes` [T] is the slot that holds the state after each token, or -1.
KVCANARY_API Status state_guard_record(StateGuard* guard, const Batch& batch, const Indices& writes,
                                       const Device& device);

// Each of these takes `count` slots, of which -1 is padding.
// Hashes them whole, so that every later check of them compares every byte.
KVCANARY_API Status state_guard_checkpoint(StateGuard* guard, const Indices& slots, int64_t count,
                                           const Device& device);
KVCANARY_API Status state_guard_audit_slots(StateGuard* guard, const Indices& slots, int64_t count,
                                            const Device& device);
KVCANARY_API Status state_guard_free_slots(StateGuard* guard, const Indices& slots, int64_t count,
                                           const Device& device);
KVCANARY_API Status state_guard_copy_slots(StateGuard* guard, const Indices& source, const Indices& target,
                                           int64_t count, const Device& device);

// As guard_next_violation. Neither waits.
KVCANARY_API Status state_guard_next_violation(StateGuard* guard, Violation* violation,
                                               uint64_t* source_bits);
KVCANARY_API Status state_guard_stats(const StateGuard* guard, RegionStats* stats);

}  // namespace kvcanary
