#include "compat/ring.cuh"
#include "compat/verify.h"
#include "digest/hash.cuh"

namespace kvcanary {
namespace {

// A block takes `tile` entries at a time, whole warps of them, so that each run of 32 reports in order.
template <bool kHash>
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    verify_kernel(const __grid_constant__ Context context, const __grid_constant__ VerifyParams plan,
                  int tile) {
  const int64_t count = entries_to_verify(plan);
  if (grid_thread() == 0) {
    atomic_add(context.kernel_run_counter, 1);
    atomic_add(context.slot_run_counter, count);
  }
  for (int64_t first = int64_t{blockIdx.x} * tile; first < count; first += int64_t{gridDim.x} * tile) {
    const int64_t entry = first + threadIdx.x;
    const bool mine = threadIdx.x < tile && entry < count;
    EntryCheck check = mine ? check_entry(context, plan, entry) : EntryCheck{};
    if constexpr (kHash) {
      const int64_t slot = mine ? slot_to_hash(context, plan, entry) : -1;
      const uint64_t kv = hash_tile(context.sources(), slot);
      if (slot >= 0) check.compare_kv(kv);
    }
    report_in_lane_order(context, check.row);
  }
}

}  // namespace

void verify(Cuda cuda, const Context& context, const VerifyParams& plan) {
  const bool dense = context.num_sources > 0 && !(plan.scrub_visits && plan.scrub_period > 1);
  const int tile = dense ? round_up(slots_per_tile(context.num_sources), kWarp) : kHashThreads;
  const int64_t tiles = ceil_div<int64_t>(plan.capacity, tile);
  if (context.num_sources == 0) {
    launch<verify_kernel<false>>(cuda, {capped_blocks(cuda, tiles, 16), kHashThreads}, context, plan, tile);
  } else {
    // Multiprocessors get unequal shares of the bandwidth, which spare blocks even out.
    const Grid grid = {capped_blocks(cuda, tiles, (dense ? 8 : 1) * kHashBlocksPerMultiprocessor),
                       kHashThreads, kHashSharedBytes};
    launch<verify_kernel<true>>(cuda, grid, context, plan, tile);
  }
}

}  // namespace kvcanary
