// The rules of canary_expand_runs and canary_map_slots.
#pragma once

#include "common/backend.h"
#include "compat/verify.h"
#include "digest/window_map.h"
#include "kvcanary/plan.h"

namespace kvcanary {

// The last run that starts at or before `entry`.
KVC_HD int64_t run_of(const SweepParams& params, int64_t entry) {
  int64_t low = 0, high = params.num_runs;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (params.runs[middle].first_entry <= entry ? low : high) = middle;
  }
  return low;
}

KVC_HD int64_t predecessor_of(const SweepRun& run) {
  return run.predecessor ? *run.predecessor : run.first_position == 0 ? -1 : kPaddingSlot;
}

KVC_HD void store_sweep_entry(const SweepParams& params, const SweepRun& run, int64_t entry) {
  const int64_t nth = entry - run.first_entry;
  const int64_t slot = run.slots[nth], previous = nth > 0 ? run.slots[nth - 1] : predecessor_of(run);
  params.slots[entry] = slot;
  params.previous_slots[entry] = previous;
  params.expected_positions[entry] = run.first_position + nth;
}

KVC_HD void map_slot(const MapSlotsParams& params, int64_t index) {
  params.slots[index] = through_window_map(params.window_map, params.window_map_size, params.slots[index]);
}

void expand_runs(Cuda cuda, const SweepParams& params);
void map_slots(Cuda cuda, const MapSlotsParams& params);

}  // namespace kvcanary
