#include "common/launch.cuh"
#include "engine/marks.h"
#include "logits/pack.cuh"

namespace kvcanary::engine {
namespace {

constexpr int kThreads = 512;

// A block for each part. The model's stream waits for this, so a thread has all its loads in flight at once.
template <class Logit>
__global__ void __launch_bounds__(kThreads) marks_kernel(const LogitRows rows, uint8_t* marks) {
  constexpr int kPackSize = sizeof(uint4) / sizeof(Logit), kInFlight = 2 * sizeof(Logit);
  const auto [first, count] = Part<Logit>(rows, blockIdx.x / kMarksPerRow, blockIdx.x % kMarksPerRow);
  const int64_t head =
      min(count, int64_t(-reinterpret_cast<uintptr_t>(first) % sizeof(uint4) / sizeof(Logit)));
  const int64_t packs = (count - head) / kPackSize, tail = head + packs * kPackSize;
  const auto* const aligned = reinterpret_cast<const uint4*>(first + head);
  int mark = 0;
  for (int64_t pack = threadIdx.x; pack < packs; pack += kThreads * kInFlight) {
    uint4 words[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) words[i] = aligned[min(pack + i * kThreads, packs - 1)];
#pragma unroll
    for (int i = 0; i < kInFlight * kPackSize; ++i)
      mark |= mark_of(logits::widen_item<Logit>(words[i / kPackSize], i % kPackSize));
  }
  if (threadIdx.x < head) mark |= mark_of(logits::widen(first[threadIdx.x]));
  if (tail + threadIdx.x < count) mark |= mark_of(logits::widen(first[tail + threadIdx.x]));
  const bool is_above = __syncthreads_or(mark & kAboveMinusInfinity);
  const bool is_spoilt = __syncthreads_or(mark & kNanOrPlusInfinity);
  if (threadIdx.x == 0)
    marks[blockIdx.x] = kWasRead | is_above * kAboveMinusInfinity | is_spoilt * kNanOrPlusInfinity;
}

}  // namespace

void run_marks(Cuda cuda, const LogitRows& rows, uint8_t* marks) {
  logits::with_float_type(rows.type, [&]<class Logit>(Logit) {
    launch<marks_kernel<Logit>>(cuda, {unsigned(rows.rows * kMarksPerRow), kThreads}, rows, marks);
  });
}

}  // namespace kvcanary::engine
