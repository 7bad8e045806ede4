// The Guard: checks a paged KV cache from an engine's own block table. docs/guard.md is its manual.
//
// Calls that take a Device must be ordered, by one stream or by events. guard_next_violation and guard_stats
// may run beside them, on one thread at a time, and so may guard_step_verdict for each step.
#pragma once

#include "kvcanary/canary.h"

namespace kvcanary {

struct Guard;

constexpr int64_t kMaxGuardSources = 4096;

struct GuardConfig {
  uint64_t struct_size = sizeof(GuardConfig);
  const Source* sources = nullptr;  // host memory; all with one num_pages and page_size
  int64_t num_sources = 0;
  const int64_t* reserved_pages = nullptr;  // host memory
  int64_t num_reserved_pages = 0;
  int64_t scrub_period = 128;  // 0: no scrub
  int64_t window = 0;          // how many cached tokens a step reads; 0: all
  int64_t ring_size = 0;       // the cells in a request's ring, for Batch::ring_starts; 0: `window`
  int64_t log_capacity = 1024;
  int64_t check_padding = 0;      // non-zero: verify also looks for NaN and Inf where attention masks
  int64_t check_stale_bytes = 1;  // zero where two different tokens may give the same bytes
};

// The caller owns a Guard's two blocks of memory, both 64-byte aligned: the state, on the device, and the
// log, in host memory (for CUDA, pinned and mapped).
KVCANARY_API Status guard_sizes(const GuardConfig& config, int64_t* state_bytes, int64_t* log_bytes);

// Initialises both blocks. It cannot be captured in a graph.
KVCANARY_API Status guard_create(const GuardConfig& config, void* state, void* log, const Device& device,
                                 Guard** guard);
// Waits for the Guard's steps.
KVCANARY_API void guard_destroy(Guard* guard);

// For a cache that is now at other addresses, with the same shapes and bytes. It cannot be captured either.
KVCANARY_API Status guard_move_sources(Guard* guard, const Source* sources, const Device& device);

// A vector or matrix of int32 or int64 on the device. Strides are in elements.
struct Indices {
  const void* data = nullptr;
  int64_t element_bytes = 8;
  int64_t stride = 1;
  int64_t row_stride = 0;
};

struct Batch {
  uint64_t struct_size = sizeof(Batch);
  int64_t num_requests = 0;  // R
  int64_t num_tokens = 0;    // T
  int64_t table_width = 0;
  int64_t history_width = 0;
  int64_t window_map_size = 0;
  Indices block_table = {};   // [R, table_width]
  Indices prefix_lens = {};   // [R]
  Indices query_starts = {};  // [R + 1]; this and the next three may be absent when T is 0
  Indices tokens = {};        // [T]
  Indices positions = {};     // [T]
  Indices slots = {};         // [T]; -1 is padding
  // Optional:
  Indices request_ids = {};  // [R]
  Indices history = {};      // [R, history_width]; -1 is unknown
  Indices identities = {};   // [R]
  Indices parents = {};      // [T], counted from the request's first new token; -1 is its last cached one
  Indices ring_starts = {};  // [R], the cell that holds the oldest position in the window
  Indices window_map = {};   // [window_map_size], from the batch's slots to this cache's
  // [R]: each request's row in block_table, history and identities, which then have `num_rows` rows.
  Indices rows = {};
  int64_t num_rows = 0;
};

KVCANARY_API Status guard_verify(Guard* guard, const Batch& batch, const Device& device);
KVCANARY_API Status guard_record(Guard* guard, const Batch& batch, const Device& device);
KVCANARY_API Status guard_audit(Guard* guard, const Batch& batch, const Device& device);

// One step of the engine. On a GPU its work runs on a stream of the Guard's own, beside the caller's.
struct Step;

// Before the forward. `audit` is null, or [R] bytes on the device: non-zero for a request whose every byte is
// to be checked. Until guard_step_end, the Guard takes no other call that has a Device but
// guard_compare_slots.
KVCANARY_API Status guard_step_begin(Guard* guard, const Batch& batch, const uint8_t* audit,
                                     const Device& device, Step** step);
// After the forward. If that failed, pass false: the new tokens' slots are then left without a record.
KVCANARY_API Status guard_step_end(Step* step, bool forward_ran, const Device& device);
// Makes the device's stream wait for the step. Call it before the batch's memory or the cache changes again.
KVCANARY_API Status guard_step_done(Step* step, const Device& device);

struct DamagedRequest {
  int64_t request, position, last_good_step;
};

// Its arrays are sorted, and last until the next guard_step_verdict or guard_step_release of that step.
struct Verdict {
  uint64_t struct_size = sizeof(Verdict);
  int64_t step = 0;
  int64_t ok = 0;
  const DamagedRequest* requests = nullptr;
  int64_t num_requests = 0;
  const int64_t* pages = nullptr;
  int64_t num_pages = 0;
  int64_t captured = 0;  // non-zero: the step is in a graph, and the next replay brings a new verdict
};

// Waits for the step's checks. In a graph, the verdict covers every replay since the last one was read.
KVCANARY_API Status guard_step_verdict(Step* step, Verdict* verdict);
// Hands the step back for reuse, after ending it and making it done if need be. Do so before guard_destroy.
KVCANARY_API void guard_step_release(Step* step);

// Audits the entries of a plan, such as one for every slot of a prefix tree. Its scrub fields are not used.
KVCANARY_API Status guard_sweep(Guard* guard, const VerifyParams& plan, const Device& device);

// `count` slots: `indices` itself, or with `are_pages` the first `count` slots of the pages that it lists.
struct SlotList {
  uint64_t struct_size = sizeof(SlotList);
  Indices indices = {};
  int64_t count = 0;
  int64_t are_pages = 0;
  // For both halves of a copy within one Guard. Its rows then suit nothing else, and no KV bytes are read.
  int64_t same_guard = 0;
};

// Hashes the slots that have a record. With `part_full`, only a page's first slot must have one.
KVCANARY_API Status guard_audit_slots(Guard* guard, const SlotList& slots, bool part_full,
                                      const Device& device);
KVCANARY_API Status guard_free_slots(Guard* guard, const SlotList& slots, const Device& device);

// Hashes `num_sources` sources of the slots, from `first_source` on. `differs` has a byte on the device for
// each of the list's indices, which is set to 1 where one differs or has no record, and else left as it is.
// This call logs nothing, and may come in the middle of a step, for slots that the step does not write.
KVCANARY_API Status guard_compare_slots(Guard* guard, const SlotList& slots, int64_t first_source,
                                        int64_t num_sources, uint8_t* differs, const Device& device);

// Records move as rows [count, kGuardRowHeadWords + num_sources] on the device: the record's four words, its
// identity, then each source's digest. A copy is a gather and then a scatter.
constexpr int64_t kGuardRowHeadWords = 5;
KVCANARY_API Status guard_gather(Guard* guard, const SlotList& slots, uint64_t* rows, const Device& device);
KVCANARY_API Status guard_scatter(Guard* guard, const SlotList& slots, const uint64_t* rows,
                                  const Device& device);

// Violations that the caller has taken from the log, as guard_affected needs them.
struct Reported {
  uint64_t struct_size = sizeof(Reported);
  Indices slots = {};  // [num_slots]
  int64_t num_slots = 0;
  Indices positions = {};  // [R]: the first suspect position of a request that one names, else -1
  int64_t first_step = 0;  // the earliest one's. What the log has dropped since then counts too
};

// What to drop after those violations, as the verdict of a step that has ended. Its last_good_steps are 0.
// The batch may have query_starts and num_tokens without the new tokens themselves.
KVCANARY_API Status guard_affected(Guard* guard, const Batch& batch, const Reported& reported,
                                   const Device& device, Step** step);

enum Reason : uint32_t {
  kBytes = 1 << 0,
  kToken = 1 << 1,
  kPosition = 1 << 2,
  kChain = 1 << 3,
  kIdentity = 1 << 4,
  kReservedPage = 1 << 5,
  kRange = 1 << 6,
  kUnwritten = 1 << 7,
  kFreed = 1 << 8,
  kCollision = 1 << 9,
  kMapping = 1 << 10,
  kNonFinite = 1 << 11,
  kStaleBytes = 1 << 12,
};

struct Violation {
  uint64_t struct_size = sizeof(Violation);
  uint32_t reasons = 0;      // 0: there was none to take
  uint32_t has_request = 0;  // 0 where no request was involved, as in a sweep
  int64_t request = 0;
  int64_t position = -1;  // -1: unknown
  int64_t slot = -1;      // -1: an index named no slot
  int64_t step = 0;
  int64_t count = 0;
  int64_t expected = 0;
  int64_t found = 0;
  int64_t last_good_step = -1;  // for kBytes: the last step after whose forward they were seen intact
  uint64_t key = 0;             // the same for every repeat of one violation
};

// Takes the oldest violation that has reached the host, and never waits. `source_bits`, if not null, receives
// one bit per source in (num_sources + 63) / 64 words.
KVCANARY_API Status guard_next_violation(Guard* guard, Violation* violation, uint64_t* source_bits);

struct GuardStats {
  uint64_t struct_size = sizeof(GuardStats);
  int64_t steps = 0;
  int64_t slots_recorded = 0;
  int64_t slots_checked = 0;
  int64_t slots_skipped = 0;
  int64_t slots_without_history = 0;
  // Bytes are counted in slots: the product with bytes_per_slot can pass 2^63 within weeks.
  int64_t slots_hashed = 0;
  int64_t slots_not_hashed = 0;
  int64_t bytes_per_slot = 0;
  int64_t violations_found = 0;
  int64_t violations_dropped = 0;
  int64_t slots_recorded_blank = 0;  // all zeros in every source, as in memory that the engine does not write
  // Non-zero where rows are too short to keep whole digests for. guard_gather then hashes the slots' bytes.
  int64_t keeps_tags = 0;
};

// guard_stats never waits: it reads the host's copy of the counters, which a GPU refreshes every few calls,
// and once the work queued by guard_publish_stats has run.
KVCANARY_API Status guard_publish_stats(Guard* guard, const Device& device);
KVCANARY_API Status guard_stats(const Guard* guard, GuardStats* stats);

}  // namespace kvcanary
