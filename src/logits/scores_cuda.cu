#include "common/launch.cuh"
#include "logits/row_scores.h"

namespace kvcanary::logits {
namespace {

constexpr int kSummaryThreads = 128;
constexpr int kSummaryBlocksPerMultiprocessor = 8;
// A row's team is as large as can be where the batch would otherwise leave multiprocessors idle.
constexpr int kSmallTeam = 256, kLargeTeam = 1024;

// A warp for each segment.
__global__ __launch_bounds__(kSummaryThreads, kSummaryBlocksPerMultiprocessor) void summary_kernel(
    const __grid_constant__ Scores op, int64_t first_row) {
  const int64_t segment = grid_thread() / kWarp;
  if (segment < op.segments) summarise(&op, first_row + blockIdx.y, segment);
}

// A block for each row.
__global__ __launch_bounds__(kLargeTeam) void row_kernel(const __grid_constant__ Scores op,
                                                         int64_t first_row) {
  __shared__ Workspace workspace;
  RowScores(op, first_row + blockIdx.x, workspace).run();
}

}  // namespace

void run_scores(Cuda cuda, const Scores& op) {
  const unsigned blocks_per_row = ceil_div<int64_t>(op.segments, kSummaryThreads / kWarp);
  const unsigned team = op.params.rows <= cuda.multiprocessors ? kLargeTeam : kSmallTeam;
  for (int64_t row = 0; row < op.params.rows; row += kMaxGridSide) {
    const unsigned rows = std::min(op.params.rows - row, kMaxGridSide);
    launch<summary_kernel>(cuda, {dim3(blocks_per_row, rows), kSummaryThreads}, op, row);
    launch<row_kernel>(cuda, {rows, team}, op, row);
  }
}

}  // namespace kvcanary::logits
