#include "common/parallel.h"
#include "common/vectorised.h"
#include "logits/fold.h"
#include "logits/logprobs.h"

namespace kvcanary::logits {
namespace {

constexpr int64_t kSegmentsPerGrain = 64;
constexpr int64_t kResultsPerGrain = 2048;

template <class Op>
KVC_HD void reduce_segment(const Op* op, int64_t row, int64_t segment) {
  const auto* logits = op->logits(row) + segment * kSegment;
  const int count = op->segment_length(segment);
  alignas(64) float values[kSegment];
  for (int i = 0; i < count; ++i) values[i] = widen(logits[i]);
  const auto value = [&](int i) { return values[i]; };
  const float peak = fold_in_lanes(count, -INFINITY, [](float a, float b) { return a > b ? a : b; }, value);
  const auto weigh = op->weigher(peak, op->temperature(row));
  for (int i = 0; i < count; ++i) values[i] = weigh(values[i]);
  op->partials(row)[segment] = {peak,
                                fold_in_lanes(count, 0.0f, [](float a, float b) { return a + b; }, value)};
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
