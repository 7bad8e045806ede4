#include "common/launch.cuh"
#include "logits/logprobs.h"
#include "logits/pack.cuh"

namespace kvcanary::logits {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarp;
constexpr int kReducersPerMultiprocessor = 8;
constexpr int kPackBytes = 16;

__device__ float warp_max(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

__device__ float warp_sum(float value) {
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// The segment stays in registers between finding its peak and weighing it.
template <bool kWhole, class Op, class Logit>
__device__ Partial reduce_segment(const Op& op, const Logit* logits, int count, double temperature) {
  constexpr int kSize = kPackBytes / sizeof(Logit);
  constexpr int kPacksPerLane = kSegment / (kWarp * kSize);
  using Loaded = Pack<Logit, kSize>;
  const auto column = [](int pack, int item) { return (pack * kWarp + lane_id()) * kSize + item; };
  Loaded packs[kPacksPerLane];
  const auto load_whole = [&](bool aligned) {
#pragma unroll
    for (int p = 0; p < kPacksPerLane; ++p) packs[p] = Loaded::load(logits + column(p, 0), aligned);
  };
  if constexpr (kWhole) {
    Loaded::fits(logits) ? load_whole(true) : load_whole(false);
  } else {
    // Repeating a logit leaves the peak as it is.
    const Logit filler = logits[0];
#pragma unroll
    for (int i = 0; i < kPacksPerLane * kSize; ++i) {
      const int at = column(i / kSize, i % kSize);
      packs[i / kSize].items[i % kSize] = at < count ? logits[at] : filler;
    }
  }

  float peak = -INFINITY;
#pragma unroll
  for (int i = 0; i < kPacksPerLane * kSize; ++i)
    peak = fmaxf(peak, widen(packs[i / kSize].items[i % kSize]));
  peak = warp_max(peak);

  const auto weigh = op.weigher(peak, temperature);
  float weight = 0;
#pragma unroll
  for (int i = 0; i < kPacksPerLane * kSize; ++i) {
    const float one = weigh(widen(packs[i / kSize].items[i % kSize]));
    weight += kWhole || column(i / kSize, i % kSize) < count ? one : 0;
  }
  return {peak, warp_sum(weight)};
}

// A warp for each segment.
template <class Op>
__global__ __launch_bounds__(kThreads,
                             kReducersPerMultiprocessor) void reduce_kernel(const __grid_constant__ Op op,
                                                                            int64_t first_row) {
  const int64_t row = first_row + blockIdx.y;
  const int64_t segment = grid_thread() / kWarp;
  if (segment >= op.segments) return;
  const auto* logits = op.logits(row) + segment * kSegment;
  const int count = op.segment_length(segment);
  const double temperature = op.temperature(row);
  const Partial partial = count == kSegment ? reduce_segment<true>(op, logits, count, temperature)
                                            : reduce_segment<false>(op, logits, count, temperature);
  if (lane_id() == 0) op.partials(row)[segment] = partial;
}

// A thread for each result. Every warp merges the row for itself, which is cheaper than sharing it.
template <class Op>
__global__ __launch_bounds__(kThreads) void finish_kernel(const __grid_constant__ Op op, int64_t first_row) {
  const int64_t row = first_row + blockIdx.y;
  const int64_t index = grid_thread();
  const int64_t results = op.params.targets_per_row;
  if (index - lane_id() >= results) return;
  const float logit = op.target_logit(row, std::min(index, results - 1));
  const double temperature = op.temperature(row);

  const Partial* partials = op.partials(row);
  float peak = -INFINITY;
#pragma unroll 4
  for (int64_t i = lane_id(); i < op.segments; i += kWarp) peak = fmaxf(peak, partials[i].peak);
  peak = warp_max(peak);
  const auto weigh = op.weigher(peak, temperature);
  double weight = 0;
#pragma unroll 1
  for (int64_t i = lane_id(); i < op.segments; i += kWarp)
    weight += partials[i].weight * weigh(partials[i].peak);
  const Partial whole{peak, warp_sum(float(weight))};
  if (index < results) op.params.output[row * results + index] = op.logprob(logit, whole, temperature);
}

template <class Op>
void launch_logprobs(Cuda cuda, const Op& op) {
  const int64_t reducers = ceil_div<int64_t>(op.segments, kWarps);
  const int64_t finishers = ceil_div<int64_t>(op.params.targets_per_row, kThreads);
  KVC_REQUIRE(std::max(reducers, finishers) <= INT32_MAX,
              "logits and targets: expected rows that fit on a GPU");
  for (int64_t row = 0; row < op.params.rows; row += kMaxGridSide) {
    const unsigned rows = std::min(op.params.rows - row, kMaxGridSide);
    launch<reduce_kernel<Op>>(cuda, {dim3(reducers, rows), kThreads}, op, row);
    launch<finish_kernel<Op>>(cuda, {dim3(finishers, rows), kThreads}, op, row);
  }
}

}  // namespace

void run_logprobs(Cuda cuda, const TokenLogprobsParams& params) {
  with_logprobs(params, [&](const auto& op) { launch_logprobs(cuda, op); });
}

}  // namespace kvcanary::logits
