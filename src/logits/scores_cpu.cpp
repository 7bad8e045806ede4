#include "common/parallel.h"
#include "logits/row_scores.h"

namespace kvcanary::logits {
namespace {

constexpr int64_t kSegmentsPerGrain = 64;

KVC_HD void store_summary(const Scores* op, int64_t row, int64_t segment) {
  Share share(*op, row, segment);
  const float target_logit = op->logit(row, op->first_target(row));
  op->summaries(row)[segment] = summarise(*op, share, target_logit, op->temperature(row));
}

}  // namespace

void run_scores(Cpu cpu, const Scores& op) {
  parallel_for(cpu, op.params.rows * op.segments, kSegmentsPerGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) run_pass<store_summary>(&op, i / op.segments, i % op.segments);
  });
  parallel_for(cpu, op.params.rows, kSegmentsPerGrain / op.segments, [&](int64_t begin, int64_t end) {
    Workspace workspace;
    for (int64_t row = begin; row < end; ++row) RowScores(op, row, workspace).run<Path::kGeneral>();
  });
}

}  // namespace kvcanary::logits
