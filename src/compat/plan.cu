// One launch and no scratch: every block sums the batch's lengths for itself, then stores its share of the
// entries. A batch is small beside its entries, and all blocks but the first find it in L2.
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "compat/plan.h"

namespace kvcanary {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerMultiprocessor = 2;

using Scan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// Returns `total` plus the values of the earlier threads, and adds all of the block's to `total`.
__device__ int64_t scan_block(int64_t value, int64_t& total) {
  __shared__ Scan::TempStorage storage;
  int64_t before, all;
  Scan(storage).ExclusiveScan(value, before, int64_t{0}, SaturatingSum{}, all);
  __syncthreads();
  before = SaturatingSum{}(total, before);
  total = SaturatingSum{}(total, all);
  return before;
}

__device__ void store_write_plan(const PlanParams& plan) {
  int64_t total = 0;
  for (int64_t base = 0; base <= plan.batch_size; base += kThreads) {
    const int64_t request = base + threadIdx.x;
    const bool real = request < plan.batch_size;
    if (real) plan.seed_slots[request] = seed_of(plan, request);
    const int64_t offset = scan_block(real ? new_tokens_of(plan, request) : 0, total);
    if (request <= plan.batch_size) plan.offsets[request] = offset;
  }
  for (int64_t past = plan.batch_size + 1 + threadIdx.x; past <= plan.request_capacity; past += kThreads)
    plan.offsets[past] = 0;
}

__device__ int64_t count_entries(const PlanParams& plan) {
  int64_t mine = 0, total = 0;
#pragma unroll 4
  for (int64_t request = threadIdx.x; request < plan.batch_size; request += kThreads)
    mine = SaturatingSum{}(mine, entries_of(plan, request));
  scan_block(mine, total);
  return total;
}

// The plan fits its capacity here, so entries are 32-bit.
__device__ void store_entries(const PlanParams& plan, int64_t begin, int64_t end) {
  __shared__ int32_t firsts[kThreads];
  int64_t passed = 0;
  for (int64_t base = 0; base < plan.batch_size && passed < end; base += kThreads) {
    const int64_t request = base + threadIdx.x, from = std::max(begin, passed);
    // The scan's own barrier keeps this store behind the last round's reads.
    firsts[threadIdx.x] =
        int32_t(scan_block(request < plan.batch_size ? entries_of(plan, request) : 0, passed));
    __syncthreads();
    for (int64_t entry = from + threadIdx.x; entry < std::min(end, passed); entry += kThreads) {
      int owner = 0;  // the last request that starts at or before the entry
      for (int step = kThreads / 2; step > 0; step /= 2) owner += firsts[owner + step] <= entry ? step : 0;
      PlannedRequest(plan, base + owner).store(plan, entry - firsts[owner], entry);
    }
  }
}

// The last block makes the write plan, and the others the verify plan.
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    plan_kernel(const __grid_constant__ PlanParams plan) {
  const int64_t workers = gridDim.x - 1;
  if (blockIdx.x == workers) return store_write_plan(plan);
  const int64_t entries = count_entries(plan);
  if (grid_thread() == 0) store_counts(plan, entries);
  if (entries > plan.verify_capacity) return;
  const int64_t share = round_up<int64_t>(ceil_div(entries, workers), kThreads), begin = blockIdx.x * share;
  if (begin < entries) store_entries(plan, begin, std::min(begin + share, entries));
}

}  // namespace

void make_plan(Cuda cuda, const PlanParams& plan) {
  const int64_t wanted = ceil_div<int64_t>(plan.verify_capacity, kThreads) + 1;
  launch<plan_kernel>(cuda, {std::max(capped_blocks(cuda, wanted, kBlocksPerMultiprocessor), 2u), kThreads},
                      plan);
}

}  // namespace kvcanary
