#include "common/launch.cuh"
#include "logits/row_scores.h"

namespace kvcanary::logits {
namespace {

constexpr int kSummaryThreads = 128, kSummaryWarps = kSummaryThreads / kWarp;
// As many blocks on a multiprocessor as leave a warp the registers for two segments.
template <class Logit>
constexpr int kSummaryBlocks = sizeof(Logit) == 2 ? 6 : 4;
constexpr int kLargestTeam = 1024;

Path path_for(const Scores& op) {
  const TokenScoresParams& wanted = op.wanted;
  const bool truncates = wanted.row_keep_top_k || wanted.row_top_p || wanted.row_min_p ||
                         wanted.keep_top_k < op.params.columns || wanted.top_p < 1 || wanted.min_p > 0;
  return !truncates && Shortlist::never_fails(op, wanted.top_k) ? Path::kShort : Path::kGeneral;
}

// How the work is spread. It changes no result.
struct Spread {
  int segments_per_warp;
  int team;
};

Spread spread_for(Cuda cuda, const Scores& op) {
  // A warp waits for its row's target only once, but long turns leave multiprocessors idle at the end.
  constexpr int kWarpsPerMultiprocessor = kSummaryBlocks<Half> * kSummaryWarps;
  const int64_t rows = op.params.rows;
  const int64_t each = ceil_div<int64_t>(rows * op.segments, cuda.multiprocessors * kWarpsPerMultiprocessor);
  const int segments_per_warp = int(clamped<int64_t>(each, 1, op.cap.on ? 8 : 3));
  // A row's team is as large as it can use where the batch would otherwise leave multiprocessors idle.
  const bool few_rows = rows <= cuda.multiprocessors, many_rows = rows > 4 * cuda.multiprocessors;
  if (path_for(op) == Path::kGeneral)
    return {segments_per_warp, few_rows ? kLargestTeam : many_rows ? 256 : 512};
  if (few_rows) return {segments_per_warp, std::max(512, int(op.wanted.top_k) * kRun)};
  return {segments_per_warp, many_rows ? 128 : 256};
}

// A row's warps take its segments in turns.
template <class Logit>
__global__ __launch_bounds__(kSummaryThreads,
                             kSummaryBlocks<Logit>) void summary_kernel(const __grid_constant__ Scores op,
                                                                        int64_t first_row) {
  let_next_kernel_start();
  const int64_t row = first_row + blockIdx.y;
  const int segments = int(op.segments), warps = gridDim.x * kSummaryWarps;
  // The shuffle tells the compiler that a warp's lanes agree, which saves code and registers.
  int segment = blockIdx.x * kSummaryWarps + __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (segment >= segments) return;
  const Logit* const logits = static_cast<const Logit*>(op.params.logits) + row * op.params.logits_row_stride;
  const auto load = [&] {
    const int first = segment * kSegment;
    return Share::Stored<Logit>(logits + first, min(int(op.params.columns) - first, kSegment));
  };
  Share::Stored<Logit> stored = load();
  const int64_t target = op.first_target(row);
  const float target_logit = in_range(target, op.params.columns) ? widen(logits[target]) : NAN;
  const double temperature = op.temperature(row);
  Summary* const summaries = op.summaries(row);
  do {
    Share share(stored);
    Summary* const place = summaries + segment;
    segment += warps;
    if (segment < segments) stored = load();
    const Summary summary = summarise(op, share, target_logit, temperature);
    if (lane_id() == 0) *place = summary;
  } while (segment < segments);
}

// A block for each row.
template <Path kPath>
__global__ __launch_bounds__(kLargestTeam) void row_kernel(const __grid_constant__ Scores op,
                                                           int64_t first_row) {
  __shared__ Workspace workspace;
  const int64_t row = first_row + blockIdx.x;
  wait_for_previous_kernel();
  RowScores(op, row, workspace).run<kPath>();
}

void launch_summaries(Cuda cuda, const Scores& op, Spread spread, int64_t row, unsigned rows) {
  const unsigned blocks = ceil_div<int64_t>(op.segments, kSummaryWarps * spread.segments_per_warp);
  with_float_type(op.params.logits_type, [&](auto logit) {
    launch<summary_kernel<decltype(logit)>>(cuda, {dim3(blocks, rows), kSummaryThreads}, op, row);
  });
}

void launch_rows(Cuda cuda, const Scores& op, Spread spread, int64_t row, unsigned rows) {
  const Grid grid = {.blocks = rows, .threads = unsigned(spread.team), .starts_early = true};
  if (path_for(op) == Path::kShort) return launch<row_kernel<Path::kShort>>(cuda, grid, op, row);
  launch<row_kernel<Path::kGeneral>>(cuda, grid, op, row);
}

}  // namespace

void run_scores(Cuda cuda, const Scores& op) {
  const Spread spread = spread_for(cuda, op);
  for (int64_t row = 0; row < op.params.rows; row += kMaxGridSide) {
    const unsigned rows = std::min(op.params.rows - row, kMaxGridSide);
    launch_summaries(cuda, op, spread, row, rows);
    launch_rows(cuda, op, spread, row, rows);
  }
}

}  // namespace kvcanary::logits
