// Finds a row's few likeliest tokens on a GPU, with few barriers and in a time that hardly depends on the
// logits. On a CPU, Search is quicker.
//
// Cut a row into stretches, and give each the key of its peak at its first column. The k highest tokens then
// lie in the k highest stretches, ties included. So this picks k segments, then k runs of 32 tokens within
// them, then k tokens within those.
#pragma once

#include "logits/search.h"

namespace kvcanary::logits {

constexpr int kRun = 32;
static_assert(kRun * kRun == kSegment);

// The highest of `length` logits, which are at most a run.
template <class Logit>
__device__ __forceinline__ float peak_of_run(const Logit* logits, int length) {
  constexpr int kSize = 16 / sizeof(Logit);
  float peak = -INFINITY;
  if (length == kRun && Pack<Logit, kSize>::fits(logits)) {
#pragma unroll
    for (int first = 0; first < kRun; first += kSize) {
      const uint4 words = *reinterpret_cast<const uint4*>(logits + first);
#pragma unroll
      for (int i = 0; i < kSize; ++i) peak = fmaxf(peak, widen_item<Logit>(words, i));
    }
  } else {
#pragma unroll 8
    for (int i = 0; i < kRun; ++i) peak = fmaxf(peak, widen(logits[min(i, length - 1)]));
  }
  return peak;
}

// Takes off the borrow of a subtraction, which needs half the instructions of `count -= a > b`.
__device__ __forceinline__ void count_down_if_above(int& count, Key a, Key b) {
  asm("{ .reg .u32 unused; sub.cc.u32 unused, %1, %2; subc.cc.u32 unused, %3, %4; subc.u32 %0, %0, 0; }"
      : "+r"(count)
      : "r"(uint32_t(b)), "r"(uint32_t(a)), "r"(uint32_t(b >> 32)), "r"(uint32_t(a >> 32)));
}

// A whole team makes each call, as with Search.
class Shortlist {
 public:
  __device__ Shortlist(const Scores& op, int64_t row, Workspace& workspace)
      : op_(op), row_(row), workspace_(workspace) {}

  static bool never_fails(const Scores& op, int64_t count) {
    return op.segments <= Workspace::kCells && count * kRun <= Workspace::kCells;
  }

  // The `count` highest keys, highest first, or null if the workspace is too small for the candidates.
  __device__ __forceinline__ const Key* highest(int64_t count) const {
    if (op_.segments > Workspace::kCells || count > Workspace::kMostPicked) return nullptr;
    const int wanted = int(count);
    int candidates = int(op_.segments);
    Team::sync();
#pragma unroll 1
    for (int segment = Team::member(); segment < candidates; segment += Team::size())
      workspace_.cells[segment] = op_.order.key(op_.summaries(row_)[segment].peak, segment * kSegment);
    if (Team::member() == 0) workspace_.collected[0] = workspace_.collected[1] = 0;
    Team::sync();
#pragma unroll 1
    for (int step = 0;; ++step) {
      pick(candidates, wanted);
      Team::sync();
      if (step == 2) return workspace_.picked;
      split(candidates, wanted, step == 0 ? kRun : 1, &workspace_.collected[step]);
      Team::sync();
      candidates = int(workspace_.collected[step]);
      if (candidates > Workspace::kCells) return nullptr;
    }
  }

 private:
  // Puts the highest candidates in `picked`, in order.
  __device__ __forceinline__ void pick(int candidates, int wanted) const {
    const Key* const keys = workspace_.cells;
    // Counting the higher keys takes more comparisons than a sort, but no barrier.
    constexpr int kAtOnce = 16;
#pragma unroll 1
    for (int mine = Team::member(); mine < candidates; mine += Team::size()) {
      const Key key = keys[mine];
      int room = wanted, other = 0;  // `wanted`, less the higher keys
#pragma unroll 1
      for (; other + kAtOnce <= candidates && room > 0; other += kAtOnce) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) count_down_if_above(room, keys[other + i], key);
      }
#pragma unroll 1
      for (; other < candidates && room > 0; ++other) count_down_if_above(room, keys[other], key);
      if (room > 0) workspace_.picked[wanted - room] = key;
    }
  }

  // Cuts the picked stretches into parts of `width`. Those that may hold a wanted token are the new
  // candidates.
  __device__ __forceinline__ void split(int candidates, int wanted, int width, uint32_t* collected) const {
    const Order& order = op_.order;
    const int columns = int(op_.params.columns);
    Key floor = 0;
    if (candidates >= wanted) {
      // The last stretch's peak may be at its very end.
      const Key last = workspace_.picked[wanted - 1];
      floor = last - (std::min(width * kRun, columns - int(order.column(last))) - 1);
    }
#pragma unroll 1
    for (int part = Team::member(); part < std::min(candidates, wanted) * kRun; part += Team::size()) {
      const int first = int(order.column(workspace_.picked[part / kRun])) + part % kRun * width;
      if (first >= columns) continue;
      const Key key = order.key_at(level_of(first, std::min(width, columns - first)), first);
      if (key < floor) continue;
      const uint32_t at = Team::take_ticket(collected);
      if (at < Workspace::kCells) workspace_.cells[at] = key;
    }
  }

  __device__ __forceinline__ uint32_t level_of(int first, int length) const {
    float peak;
    op_.with_logits(row_, first, [&](const auto* logits) {
      peak = length == 1 ? widen(*logits) : peak_of_run(logits, length);
    });
    return op_.order.level_of(peak);
  }

  const Scores& op_;
  int64_t row_;
  Workspace& workspace_;
};

}  // namespace kvcanary::logits
