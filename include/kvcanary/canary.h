// The record kernels, compatible with SGLang's KV canary. docs/ops.md gives their rules.
// Every pointer but `sources` is memory of the device that the call runs on.
#pragma once

#include "kvcanary/source.h"

namespace kvcanary {

enum class HashMode : int32_t { kNone = 0, kPartial = 1, kAll = 2 };

// The bits in the last column of a violation row.
enum FailReason : int64_t {
  kVerifyChainHashMismatch = 1,
  kVerifyPositionMismatch = 2,
  kVerifyRealKvHashMismatch = 4,
  kWriteTokenMismatch = 8,
  kWritePositionMismatch = 16,
  kVerifyTokenMismatch = 32,
  kIndexOutOfRange = 64,
};

constexpr int64_t kRecordBytes = 32;
constexpr int64_t kViolationFields = 8;

struct CanaryContext {
  uint64_t struct_size = sizeof(CanaryContext);
  void* records = nullptr;  // [num_slots] records, `record_stride` bytes apart, 8-byte aligned
  int64_t num_slots = 0;
  int64_t record_stride = kRecordBytes;
  int64_t tag = 0;                    // the first column of this launch's violation rows
  int64_t* violation_ring = nullptr;  // [ring_capacity, kViolationFields]
  int64_t ring_capacity = 0;
  int32_t* violation_write_index = nullptr;
  int64_t* slot_run_counter = nullptr;
  int64_t* kernel_run_counter = nullptr;
  const int32_t* enable_chain_position_assert = nullptr;  // null: off
  const Source* sources = nullptr;                        // host memory, read before the call returns
  int32_t num_sources = 0;
  HashMode hash_mode = HashMode::kNone;
  // canary_scratch_bytes(num_sources) bytes, 8-byte aligned, in use until the work ends.
  void* scratch = nullptr;
};

// Zero for a few sources.
KVCANARY_API int64_t canary_scratch_bytes(int32_t num_sources);

struct VerifyParams {
  uint64_t struct_size = sizeof(VerifyParams);
  int64_t capacity = 0;  // of the four arrays below
  const int64_t* slots = nullptr;
  const int64_t* expected_tokens = nullptr;  // null: tokens are not compared
  const int64_t* expected_positions = nullptr;
  const int64_t* previous_slots = nullptr;
  const int32_t* num_valid = nullptr;
  const int32_t* enable = nullptr;
  // The rolling scrub: a slot's bytes are hashed at one in every `scrub_period` entries that name it.
  int32_t* scrub_visits = nullptr;  // [num_slots], zeroed once; null: at every entry
  int64_t scrub_period = 1;
};

KVCANARY_API Status canary_verify(const CanaryContext& context, const VerifyParams& params,
                                  const Device& device);

struct WriteParams {
  uint64_t struct_size = sizeof(WriteParams);
  int64_t request_capacity = 0;
  const int64_t* offsets = nullptr;     // [request_capacity + 1]
  const int64_t* seed_slots = nullptr;  // [request_capacity]
  const int32_t* num_requests = nullptr;
  int64_t num_tokens = 0;  // of the five arrays below
  const int64_t* tokens = nullptr;
  const int64_t* positions = nullptr;
  const int64_t* slots = nullptr;
  const int64_t* expected_tokens = nullptr;  // both or neither
  const int64_t* expected_positions = nullptr;
  const int64_t* window_map = nullptr;  // [window_map_size]; if given, `slots` go through it
  int64_t window_map_size = 0;
};

KVCANARY_API Status canary_write(const CanaryContext& context, const WriteParams& params,
                                 const Device& device);

}  // namespace kvcanary
