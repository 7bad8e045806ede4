// A validated CanaryContext, as the verify and write kernels take it.
#pragma once

#include "common/atomics.h"
#include "common/backend.h"
#include "digest/layout.h"
#include "digest/record.h"
#include "kvcanary/canary.h"

namespace kvcanary {

// Columns 1 to 7 of the ring.
struct ViolationRow {
  int64_t slot, position, stored_token, expected_token;
  uint64_t stored_chain, expected_auxiliary;
  int64_t reasons;  // 0: no violation
};

// This many layouts travel as kernel arguments. More are written to the caller's scratch at each launch, so a
// captured graph depends on no cached table.
constexpr int kInlineSources = 4;

struct Context {
  char* records;
  int64_t num_slots, record_stride;
  int64_t hashable_slots;  // those that the records and every source hold
  int64_t tag;
  int64_t* ring;
  int64_t ring_capacity;
  int32_t* ring_index;
  int64_t *slot_run_counter, *kernel_run_counter;
  const int32_t* assert_chain_positions;
  int num_sources;  // 0 in mode kNone
  const Layout* spilled;
  Layout inlined[kInlineSources];

  KVC_HD Layouts sources() const { return {spilled ? spilled : inlined, num_sources}; }
  KVC_HD Record* record(int64_t slot) const {
    return reinterpret_cast<Record*>(records + slot * record_stride);
  }

  // Takes `count` consecutive indices of the ring. The counter saturates.
  KVC_HD int64_t reserve_rows(int count) const {
    // Further from the top than all threads can add at once.
    constexpr int32_t kSafeToAdd = INT32_MAX - (1 << 24);
    int32_t seen = atomic_load(ring_index);
    if (seen < kSafeToAdd) return atomic_add(ring_index, count);
    while (seen != INT32_MAX) {
      const int32_t old = atomic_cas(ring_index, seen, seen > INT32_MAX - count ? INT32_MAX : seen + count);
      if (old == seen) break;
      seen = old;
    }
    return seen;
  }

  KVC_HD void store_row(int64_t index, const ViolationRow& row) const {
    if (!in_range(index, ring_capacity)) return;
    ring[index * kViolationFields] = tag;
    *reinterpret_cast<ViolationRow*>(ring + index * kViolationFields + 1) = row;
  }

  KVC_HD void report(const ViolationRow& row) const {
    if (row.reasons) store_row(reserve_rows(1), row);
  }
};

// For an index that led nowhere.
KVC_HD ViolationRow out_of_range_row(int64_t slot, int64_t position = -1, int64_t expected_token = -1) {
  return {slot, position, -1, expected_token, 0, 0, kIndexOutOfRange};
}

Context make_context(Cpu cpu, const CanaryContext& given);
Context make_context(Cuda cuda, const CanaryContext& given);

// As many layouts as fit in a kernel's arguments.
struct LayoutBatch {
  static constexpr int kCapacity = 4064 / sizeof(Layout);
  int count;
  Layout items[kCapacity];
};
void store_layouts(Cuda cuda, const LayoutBatch& batch, Layout* target);

}  // namespace kvcanary
