// The rules of canary_verify.
#pragma once

#include "common/verify_plan.h"
#include "compat/context.h"

namespace kvcanary {

// SGLang's padding slot, which is also where its window map sends evicted slots.
constexpr int64_t kPaddingSlot = 0;

// Spreads slots over [0, period), so that those written together do not come due together. Neighbours share
// a phase, which keeps their reads together.
KVC_HD uint32_t scrub_phase(int64_t slot, uint32_t period) {
  return uint32_t((mix(uint64_t(slot) / 16) >> 32) * period >> 32);
}

// The slot whose bytes this entry hashes, or -1. It counts as a visit for the scrub, so ask once per entry.
KVC_HD int64_t slot_to_hash(const Context& context, const VerifyParams& plan, int64_t entry) {
  const int64_t slot = plan.slots[entry];
  if (context.num_sources == 0 || slot == kPaddingSlot || !in_range(slot, context.hashable_slots)) return -1;
  if (!plan.scrub_visits) return slot;
  const auto period = uint32_t(plan.scrub_period);
  const uint32_t visits = atomic_count_modulo(reinterpret_cast<uint32_t*>(plan.scrub_visits) + slot, period);
  return visits == scrub_phase(slot, period) ? slot : -1;
}

// The entry's violation as far as the records tell. Bytes are compared afterwards, by `compare_kv`, so that a
// GPU reads the records before it hashes.
struct EntryCheck {
  ViolationRow row = {};
  uint64_t stored_kv = 0;

  KVC_HD void compare_kv(uint64_t kv) {
    row.reasons |= kv == stored_kv ? 0 : int64_t{kVerifyRealKvHashMismatch};
  }
};

KVC_HD EntryCheck check_entry(const Context& context, const VerifyParams& plan, int64_t entry) {
  const int64_t slot = plan.slots[entry];
  const int64_t previous = plan.previous_slots[entry];
  const int64_t position = plan.expected_positions[entry];
  const int64_t token = plan.expected_tokens ? plan.expected_tokens[entry] : -1;
  if (slot == kPaddingSlot) return {};
  if (!in_range(slot, context.num_slots)) return {out_of_range_row(slot, position, token)};

  const Record stored = *context.record(slot);
  const bool wild_previous = previous >= context.num_slots;
  const uint64_t prev = previous < 0                                ? anchor()
                        : previous == kPaddingSlot || wild_previous ? stored.prev
                                                                    : link(*context.record(previous));
  int64_t reasons = 0;
  if (stored.prev != prev) reasons |= kVerifyChainHashMismatch;
  if (stored.position != position) reasons |= kVerifyPositionMismatch;
  if (token != -1 && stored.token != token) reasons |= kVerifyTokenMismatch;
  if (wild_previous || slot >= context.hashable_slots) reasons |= kIndexOutOfRange;
  EntryCheck check = {{slot, stored.position, stored.token, token, stored.prev, prev, reasons}, stored.kv};
  if (context.num_sources == 0) check.compare_kv(0);
  return check;
}

void verify(Cuda cuda, const Context& context, const VerifyParams& plan);

}  // namespace kvcanary
