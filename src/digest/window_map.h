// Translation from a full pool's slots to a sliding-window pool's.
#pragma once

#include "common/portable.h"

namespace kvcanary {

// Stands for a slot that could not be looked up. No buffer holds it, so the next range check reports it.
constexpr int64_t kSlotOutOfRange = INT64_MAX;

// Negative slots pass through.
template <class Table>
KVC_HD int64_t through_window_map(const Table& table, int64_t size, int64_t slot) {
  return slot < 0 ? slot : slot < size ? int64_t{table[slot]} : kSlotOutOfRange;
}

}  // namespace kvcanary
