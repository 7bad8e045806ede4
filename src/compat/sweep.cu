#include "common/launch.cuh"
#include "compat/sweep.h"

namespace kvcanary {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) expand_runs_kernel(const __grid_constant__ SweepParams params) {
  for (int64_t entry = grid_thread(); entry < params.num_entries; entry += grid_threads())
    store_sweep_entry(params, params.runs[run_of(params, entry)], entry);
}

__global__ void __launch_bounds__(kThreads) map_slots_kernel(const __grid_constant__ MapSlotsParams params) {
  for (int64_t index = grid_thread(); index < params.count; index += grid_threads()) map_slot(params, index);
}

Grid thread_per_item(Cuda cuda, int64_t items) {
  return {capped_blocks(cuda, ceil_div<int64_t>(items, kThreads), 8), kThreads};
}

}  // namespace

void expand_runs(Cuda cuda, const SweepParams& params) {
  launch<expand_runs_kernel>(cuda, thread_per_item(cuda, params.num_entries), params);
}

void map_slots(Cuda cuda, const MapSlotsParams& params) {
  launch<map_slots_kernel>(cuda, thread_per_item(cuda, params.count), params);
}

}  // namespace kvcanary
