// Reads a caller's list of slots or pages, trusting none of its values.
#pragma once

#include "guard/batch.h"

namespace kvcanary::guard {

// Item `item` of a list. An index outside the cache gives slot -1.
KVC_HD Located listed(const State& state, const SlotList& list, int64_t item) {
  const int64_t unit = list.are_pages ? state.page_size.value : 1, limit = state.num_slots / unit;
  const int64_t index = at(list.indices, item / unit);
  return {in_range(index, limit) ? int32_t(index * unit + item % unit) : -1, index, limit};
}

// The same, reporting an index outside the cache once. In a list of slots, -1 is padding.
KVC_HD int32_t checked_slot(const State& state, const SlotList& list, int64_t item) {
  const Located here = listed(state, list, item);
  const bool reports = list.are_pages ? item % state.page_size.value == 0 : here.index != -1;
  if (here.slot < 0 && reports)
    state.report(state.control->call, {false, 0, -1, -1}, finding(kRange, here.limit, here.index));
  return here.slot;
}

}  // namespace kvcanary::guard
