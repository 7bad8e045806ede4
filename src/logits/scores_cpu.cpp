#include "common/parallel.h"
#include "logits/row_scores.h"

namespace kvcanary::logits {
namespace {

constexpr int64_t kSegmentsPerGrain = 64;

}  // namespace

void run_scores(Cpu cpu, const Scores& op) {
  parallel_for(cpu, op.params.rows * op.segments, kSegmentsPerGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) run_pass<summarise>(&op, i / op.segments, i % op.segments);
  });
  parallel_for(cpu, op.params.rows, kSegmentsPerGrain / op.segments, [&](int64_t begin, int64_t end) {
    Workspace workspace;
    for (int64_t row = begin; row < end; ++row) RowScores(op, row, workspace).run();
  });
}

}  // namespace kvcanary::logits
