// Compares some sources of some slots with their digests. It changes nothing of the Guard's, so it may run on
// the caller's stream in the middle of a step.
#pragma once

#include "common/backend.h"
#include "guard/slot_list.h"

namespace kvcanary::guard {

struct Comparison {
  SlotList list;
  int32_t first_source, num_sources;
  uint8_t* differs;  // by index of the list

  KVC_HD Layouts layouts(const State& state) const {
    return {state.sources.items + first_source, num_sources};
  }

  // The slot to hash, or -1. One with no record cannot be vouched for, and so differs.
  KVC_HD int64_t slot_of(const State& state, int64_t item) const {
    const int32_t slot = listed(state, list, item).slot;
    if (state.has_record(slot)) return slot;
    mark(state, item);
    return -1;
  }

  KVC_HD void visit(const State& state, int64_t item, int64_t slot, int source, RowDigest found) const {
    if (!state.digests.matches(slot, first_source + source, found.digest)) mark(state, item);
  }

 private:
  KVC_HD void mark(const State& state, int64_t item) const {
    atomic_store(differs + (list.are_pages ? state.page_of(item) : item), 1);
  }
};

void compare(Cpu cpu, const State& state, const Comparison& comparison);
void compare(Cuda cuda, const State& state, const Comparison& comparison);

}  // namespace kvcanary::guard
