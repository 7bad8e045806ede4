// Prefill in either format is one launch and no scratch: every block scans all the requests for itself, then
// writes its share of the rows. Row r always belongs to thread r % threads, so a late fault can wipe earlier
// rows without a race.
#include <cub/block/block_scan.cuh>

#include "common/launch.cuh"
#include "compress/ring.h"

namespace kvcanary::compress {
namespace {

// A block's threads, and how many requests each of them takes at a time.
template <int kThreadCount, int kItemCount>
struct BlockShape {
  static constexpr int kThreads = kThreadCount, kItems = kItemCount, kRequests = kThreads * kItems;
};

using SmallBatch = BlockShape<256, 1>;
using LargeBatch = BlockShape<256, 4>;
constexpr int kThreadsPerMultiprocessor = 512;

struct Totals {
  uint64_t tokens;
  uint32_t rows[2];  // by Plan; no more than `tokens`, so they wrap only once that is a fault
};

struct Add {
  __device__ Totals operator()(const Totals& a, const Totals& b) const {
    return {a.tokens + b.tokens, {a.rows[kCompress] + b.rows[kCompress], a.rows[kWrite] + b.rows[kWrite]}};
  }
};

// The requests that a block is working on.
template <int kRequests>
struct alignas(16) Tile {
  uint32_t first_row[2][kRequests];
  uint32_t first_ragged_id[kRequests];
  uint32_t extend[kRequests];
  uint32_t seq[kRequests];

  // The last request that starts at or before `row`; those before it with the same start are empty.
  __device__ int owner(Plan plan, uint32_t row, int requests) const {
    int found = 0;
#pragma unroll 1
    for (int step = 1 << (31 - __clz(requests)); step > 0; step /= 2) {
      if (found + step < requests && first_row[plan][found + step] <= row) found += step;
    }
    return found;
  }

  template <class RuleSet>
  __device__ PlanRow row(const RuleSet& rules, Plan plan, uint32_t index, uint32_t base, int requests) const {
    const int i = owner(plan, index, requests);
    const auto runs = rules.runs(extend[i], seq[i]);
    const uint32_t token = rules.token(plan, runs, index - first_row[plan][i]);
    return rules.row({base + i, first_ragged_id[i], seq[i] - extend[i]}, token);
  }
};

// A format is how the kernel stores a token's row, an unused row, and the faults that it found in the
// lengths.
template <bool kAligned>
struct PlainFormat {
  __device__ static void store(const Rules&, Plan, void* rows, int64_t index, PlanRow row) {
    if constexpr (kAligned) {
      static_cast<uint4*>(rows)[index] = {row.ragged_id, row.batch_id, row.position, row.window_len};
    } else {
      memcpy(static_cast<char*>(rows) + index * sizeof(row), &row, sizeof(row));
    }
  }
  __device__ static void store_unused(const Rules& rules, Plan plan, void* rows, int64_t index) {
    store(rules, plan, rows, index, {~0u, ~0u, ~0u, ~0u});
  }
  __device__ static void report(int32_t* status, int32_t faults) { *status = faults; }
};

// Any block may meet a bad index, so the status is cleared before the launch and gains bits during it.
struct RingFormat {
  __device__ static void store(const RingRules& rules, Plan plan, void* rows, int64_t index, PlanRow row) {
    if (!rules.store(plan, rows, index, row)) report(rules.ring.params.status, kPlanBadIndex);
  }
  __device__ static void store_unused(const RingRules&, Plan plan, void* rows, int64_t index) {
    RingRules::store_unused(plan, rows, index);
  }
  __device__ static void report(int32_t* status, int32_t faults) {
    if (status && faults) atomicOr(status, faults);
  }
  static void clear_status(Cuda cuda, int32_t* status) {
    if (status)
      check_cuda(cudaMemsetAsync(status, 0, sizeof(*status), static_cast<cudaStream_t>(cuda.stream)));
  }
};

// One thread's share of a tile. Past the batch's end it is padding.
template <class Shape>
struct Lengths {
  int64_t extend[Shape::kItems], seq[Shape::kItems];

  __device__ Lengths(const PlanPrefillParams& params, int64_t base) {
    const int64_t first = base + threadIdx.x * Shape::kItems;
#pragma unroll
    for (int i = 0; i < Shape::kItems; ++i) {
      extend[i] = first + i < params.batch_size ? params.extend_lens[first + i] : 0;
      seq[i] = first + i < params.batch_size ? params.seq_lens[first + i] : 0;
    }
  }
};

template <class Shape, class Format, class RuleSet>
__global__ __launch_bounds__(Shape::kThreads) void plan_kernel(
    const __grid_constant__ PlanPrefillParams params, const __grid_constant__ RuleSet rules) {
  using Scan = cub::BlockScan<Totals, Shape::kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ Tile<Shape::kRequests> tile;

  void* const plans[2] = {params.compress_plan, params.write_plan};
  int64_t next_row[2] = {grid_thread(), grid_thread()};
  Lengths<Shape> lengths(params, 0);
  Totals total{};
  int32_t faults = 0;  // this thread's
  bool failed = false;

  for (int64_t base = 0; base < params.batch_size; base += Shape::kRequests) {
    uint32_t extend[Shape::kItems], seq[Shape::kItems];
    Totals own[Shape::kItems], before[Shape::kItems], added;
#pragma unroll
    for (int i = 0; i < Shape::kItems; ++i) {
      const int32_t fault = length_fault(lengths.extend[i], lengths.seq[i]);
      faults |= fault;
      extend[i] = fault ? 0 : uint32_t(lengths.extend[i]);
      seq[i] = uint32_t(lengths.seq[i]);
      const Runs runs = rules.runs(extend[i], seq[i]);
      own[i] = {extend[i], {runs.compress.count, runs.write.count}};
    }
    lengths = Lengths<Shape>(params, base + Shape::kRequests);

    // The scan's barrier also keeps the stores below from overtaking the last tile's readers.
    Scan(scan_storage).ExclusiveScan(own, before, total, Add{}, added);
    total = Add{}(total, added);
#pragma unroll
    for (int i = 0; i < Shape::kItems; ++i) {
      const int at = threadIdx.x * Shape::kItems + i;
      tile.first_row[kCompress][at] = before[i].rows[kCompress];
      tile.first_row[kWrite][at] = before[i].rows[kWrite];
      tile.first_ragged_id[at] = uint32_t(before[i].tokens);
      tile.extend[at] = extend[i];
      tile.seq[at] = seq[i];
    }
    if (total.tokens > token_limit(params)) faults |= kPlanOverCapacity;
    failed = __syncthreads_or(faults);
    if (failed) continue;

    const int requests = int(std::min(params.batch_size - base, int64_t{Shape::kRequests}));
#pragma unroll
    for (const Plan plan : {kCompress, kWrite}) {
#pragma unroll 1
      for (int64_t& row = next_row[plan]; row < total.rows[plan]; row += grid_threads()) {
        Format::store(rules, plan, plans[plan], row,
                      tile.row(rules, plan, uint32_t(row), uint32_t(base), requests));
      }
    }
  }

#pragma unroll
  for (const Plan plan : {kCompress, kWrite}) {
#pragma unroll 1
    for (int64_t row = failed ? grid_thread() : next_row[plan]; row < params.capacity;
         row += grid_threads()) {
      Format::store_unused(rules, plan, plans[plan], row);
    }
  }

  if (params.status && blockIdx.x == 0) {
    int32_t status = 0;
    for (int bit = 1; failed && bit <= kPlanOverCapacity; bit *= 2) {
      status |= __syncthreads_or(faults & bit) ? bit : 0;
    }
    if (threadIdx.x == 0) Format::report(params.status, status);
  }
}

template <class Shape, class Format, class RuleSet>
void launch_plan(Cuda cuda, const PlanPrefillParams& params, const RuleSet& rules) {
  const int64_t wanted = ceil_div<int64_t>(params.capacity, Shape::kThreads);
  const unsigned blocks = capped_blocks(cuda, wanted, kThreadsPerMultiprocessor / Shape::kThreads);
  launch<plan_kernel<Shape, Format, RuleSet>>(cuda, {blocks, Shape::kThreads}, params, rules);
}

template <class Format, class RuleSet>
void launch_for_batch_size(Cuda cuda, const PlanPrefillParams& params, const RuleSet& rules) {
  params.batch_size <= SmallBatch::kRequests ? launch_plan<SmallBatch, Format>(cuda, params, rules)
                                             : launch_plan<LargeBatch, Format>(cuda, params, rules);
}

constexpr int kDecodeThreads = 128;

// A thread for each request.
__global__ __launch_bounds__(kDecodeThreads) void decode_kernel(const __grid_constant__ Ring ring,
                                                                RingDecodeRow* plan) {
  const int64_t request = grid_thread();
  if (request < ring.params.batch_size) RingFormat::report(ring.params.status, ring.decode(request, plan));
}

}  // namespace

PlanCounts run_plan(Cuda cuda, const PlanPrefillParams& params) {
  using Aligned = PlainFormat<true>;
  using Unaligned = PlainFormat<false>;
  const bool aligned =
      (uintptr_t(params.compress_plan) | uintptr_t(params.write_plan)) % sizeof(PlanRow) == 0;
  if (params.keep_last > 0) {
    aligned ? launch_plan<SmallBatch, Aligned>(cuda, params, KeepingRules(params))
            : launch_plan<SmallBatch, Unaligned>(cuda, params, KeepingRules(params));
  } else {
    aligned ? launch_for_batch_size<Aligned>(cuda, params, Rules(params))
            : launch_plan<SmallBatch, Unaligned>(cuda, params, Rules(params));
  }
  return {params.capacity, params.capacity};
}

PlanCounts run_ring_prefill(Cuda cuda, const PlanPrefillParams& params, const RingRules& rules) {
  RingFormat::clear_status(cuda, params.status);
  launch_for_batch_size<RingFormat>(cuda, params, rules);
  return {params.capacity, params.capacity};
}

void run_ring_decode(Cuda cuda, const Ring& ring, RingDecodeRow* plan) {
  RingFormat::clear_status(cuda, ring.params.status);
  const unsigned blocks = ceil_div<int64_t>(ring.params.batch_size, kDecodeThreads);
  if (blocks > 0) launch<decode_kernel>(cuda, {blocks, kDecodeThreads}, ring, plan);
}

}  // namespace kvcanary::compress
