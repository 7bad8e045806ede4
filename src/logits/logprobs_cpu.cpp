#include "common/parallel.h"
#include "common/vectorised.h"
#include "logits/logprobs.h"

namespace kvcanary::logits {
namespace {

constexpr int64_t kSegmentsPerGrain = 64;
constexpr int64_t kResultsPerGrain = 2048;

// The compiler may not reorder a floating-point reduction, so the loops keep this many running values.
constexpr int kLanes = 32;

template <class Combine>
KVC_HD float fold(const float* values, int count, float identity, Combine combine) {
  float lanes[kLanes];
  std::fill_n(lanes, kLanes, identity);
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) {
#pragma GCC unroll 4  // after vectorising; unrolled in full first, it would stay scalar
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], values[at + lane]);
  }
  for (int lane = 0; at + lane < count; ++lane) lanes[lane] = combine(lanes[lane], values[at + lane]);
  for (int lane = 1; lane < kLanes; ++lane) lanes[0] = combine(lanes[0], lanes[lane]);
  return lanes[0];
}

template <class Op>
KVC_HD void reduce_segment(const Op* op, int64_t row, int64_t segment) {
  const auto* logits = op->logits(row) + segment * kSegment;
  const int count = op->segment_length(segment);
  alignas(64) float values[kSegment];
  for (int i = 0; i < count; ++i) values[i] = widen(logits[i]);
  const float peak = fold(values, count, -INFINITY, [](float a, float b) { return a > b ? a : b; });
  const auto weigh = op->weigher(peak, op->temperature(row));
  for (int i = 0; i < count; ++i) values[i] = weigh(values[i]);
  op->partials(row)[segment] = {peak, fold(values, count, 0, [](float a, float b) { return a + b; })};
}

template <class Op>
void finish_row(const Op& op, int64_t row) {
  const Partial* partials = op.partials(row);
  float peak = -INFINITY;
  for (int64_t i = 0; i < op.segments; ++i) peak = std::max(peak, partials[i].peak);
  const double temperature = op.temperature(row);
  const auto weigh = op.weigher(peak, temperature);
  double weight = 0;
  for (int64_t i = 0; i < op.segments; ++i) weight += partials[i].weight * weigh(partials[i].peak);
  float* output = op.params.output + row * op.params.targets_per_row;
  for (int64_t i = 0; i < op.params.targets_per_row; ++i) {
    output[i] = op.logprob(op.target_logit(row, i), {peak, float(weight)}, temperature);
  }
}

}  // namespace

void run_logprobs(Cpu cpu, const TokenLogprobsParams& params) {
  with_logprobs(params, [&]<class Op>(const Op& op) {
    parallel_for(cpu, params.rows * op.segments, kSegmentsPerGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        vectorised<reduce_segment<Op>>(&op, i / op.segments, i % op.segments);
    });
    const int64_t rows_per_grain = kResultsPerGrain / (params.targets_per_row + op.segments / 8);
    parallel_for(cpu, params.rows, rows_per_grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) finish_row(op, row);
    });
  });
}

}  // namespace kvcanary::logits
