// One launch and no scratch: every block scans all the requests for itself, then writes its share of the
// rows. Row r always belongs to thread r % threads, so a late fault can wipe earlier rows without a race.
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "compress/plan.h"

namespace kvcanary::compress {
namespace {

constexpr int kSmallBlock = 256;
constexpr int kLargeBlock = 1024;
constexpr int kThreadsPerMultiprocessor = 1024;
constexpr int kRowsPerThread = 1;

enum Plan { kCompress, kWrite };

struct Totals {
  uint64_t tokens;
  uint32_t rows[2];  // by Plan; no more than `tokens`, so they wrap only once that is a fault
};

struct Add {
  __device__ Totals operator()(const Totals& a, const Totals& b) const {
    return {a.tokens + b.tokens, {a.rows[kCompress] + b.rows[kCompress], a.rows[kWrite] + b.rows[kWrite]}};
  }
};

// The requests that a block is working on, one for each thread.
template <int kThreads>
struct Tile {
  uint32_t first_row[2][kThreads];
  uint32_t first_token[2][kThreads];
  uint32_t first_ragged_id[kThreads];
  uint32_t prefix[kThreads];

  // The last request that starts at or before `row`; those before it with the same start are empty.
  __device__ int owner(Plan plan, uint32_t row, int requests) const {
    int found = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(requests)); step > 0; step /= 2) {
      if (found + step < requests && first_row[plan][found + step] <= row) found += step;
    }
    return found;
  }
};

template <bool kAligned>
__device__ void store(void* plan, int64_t index, PlanRow row) {
  if constexpr (kAligned) {
    static_cast<uint4*>(plan)[index] = {row.ragged_id, row.batch_id, row.position, row.window_len};
  } else {
    memcpy(static_cast<char*>(plan) + index * sizeof(row), &row, sizeof(row));
  }
}

template <int kThreads, bool kAligned>
__global__ __launch_bounds__(kThreads) void plan_kernel(const __grid_constant__ PlanPrefillParams params,
                                                        const __grid_constant__ Rules rules) {
  using Scan = cub::BlockScan<Totals, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ Tile<kThreads> tile;

  const int thread = threadIdx.x;
  const auto load = [&](const int64_t* lengths, int64_t base) {
    return base + thread < params.batch_size ? lengths[base + thread] : 0;
  };
  void* const plans[2] = {params.compress_plan, params.write_plan};
  int64_t next_row[2] = {grid_thread(), grid_thread()};
  int64_t next_extend = load(params.extend_lens, 0), next_seq = load(params.seq_lens, 0);
  Totals total{};
  int32_t faults = 0;  // this thread's
  bool failed = false;

  for (int64_t base = 0; base < params.batch_size; base += kThreads) {
    const int32_t fault = length_fault(next_extend, next_seq);
    const uint32_t extend = fault ? 0 : uint32_t(next_extend), seq = fault ? 0 : uint32_t(next_seq);
    next_extend = load(params.extend_lens, base + kThreads);
    next_seq = load(params.seq_lens, base + kThreads);

    const Runs runs = rules.runs(extend, seq);
    Totals before, added;
    // The scan's barrier also keeps the stores below from overtaking the last tile's readers.
    Scan(scan_storage)
        .ExclusiveScan({extend, {runs.compress.count, runs.write.count}}, before, total, Add{}, added);
    total = Add{}(total, added);
    tile.first_row[kCompress][thread] = before.rows[kCompress];
    tile.first_row[kWrite][thread] = before.rows[kWrite];
    tile.first_token[kCompress][thread] = runs.compress.first;
    tile.first_token[kWrite][thread] = runs.write.first;
    tile.first_ragged_id[thread] = uint32_t(before.tokens);
    tile.prefix[thread] = seq - extend;
    faults |= fault | (total.tokens > token_limit(params) ? kPlanOverCapacity : 0);
    failed = __syncthreads_or(faults);
    if (failed) continue;

    const int requests = int(std::min<int64_t>(params.batch_size - base, kThreads));
#pragma unroll
    for (const Plan plan : {kCompress, kWrite}) {
#pragma unroll 1
      for (int64_t& row = next_row[plan]; row < total.rows[plan]; row += grid_threads()) {
        const int owner = tile.owner(plan, uint32_t(row), requests);
        const uint32_t step = plan == kCompress ? rules.ratio : 1;
        const uint32_t token =
            tile.first_token[plan][owner] + (uint32_t(row) - tile.first_row[plan][owner]) * step;
        const Request request{uint32_t(base + owner), tile.first_ragged_id[owner], tile.prefix[owner]};
        store<kAligned>(plans[plan], row, rules.row(request, token));
      }
    }
  }

#pragma unroll
  for (const Plan plan : {kCompress, kWrite}) {
#pragma unroll 1
    for (int64_t row = failed ? grid_thread() : next_row[plan]; row < params.capacity;
         row += grid_threads()) {
      store<kAligned>(plans[plan], row, {~0u, ~0u, ~0u, ~0u});
    }
  }

  if (params.status && blockIdx.x == 0) {
    int32_t status = 0;
    for (int bit = 1; failed && bit <= kPlanOverCapacity; bit *= 2)
      status |= __syncthreads_or(faults & bit) ? bit : 0;
    if (thread == 0) *params.status = status;
  }
}

template <int kThreads, bool kAligned>
void launch_plan(Cuda cuda, const PlanPrefillParams& params) {
  const int64_t wanted = ceil_div<int64_t>(params.capacity, kThreads * kRowsPerThread);
  const unsigned blocks = capped_blocks(cuda, wanted, kThreadsPerMultiprocessor / kThreads);
  launch<plan_kernel<kThreads, kAligned>>(cuda, {blocks, kThreads}, params, Rules(params));
}

}  // namespace

PlanCounts run_plan(Cuda cuda, const PlanPrefillParams& params) {
  if ((uintptr_t(params.compress_plan) | uintptr_t(params.write_plan)) % sizeof(PlanRow) != 0) {
    launch_plan<kSmallBlock, false>(cuda, params);
  } else if (params.batch_size <= kSmallBlock) {
    launch_plan<kSmallBlock, true>(cuda, params);
  } else {
    launch_plan<kLargeBlock, true>(cuda, params);
  }
  return {params.capacity, params.capacity};
}

}  // namespace kvcanary::compress
