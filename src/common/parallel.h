// The CPU back end's threads. OpenMP would put a second runtime beside the host program's, and hang after a
// fork.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/backend.h"

namespace kvcanary {

using RangeFunction = void (*)(const void* body, int64_t begin, int64_t end);
void run_on_pool(int threads, int64_t count, int64_t grain, RangeFunction function, const void* body);

// Calls `body(begin, end)` on disjoint ranges that cover [0, count), each starting on a multiple of `grain`.
// A grain should be worth waking a thread for: tens of microseconds. `body` must not throw.
template <class Body>
void parallel_for(Cpu cpu, int64_t count, int64_t grain, const Body& body) {
  grain = std::max<int64_t>(grain, 1);
  if (count <= 0) return;
  if (cpu.threads == 1 || count <= grain) return body(int64_t{0}, count);
  run_on_pool(
      cpu.threads, count, grain,
      [](const void* erased, int64_t begin, int64_t end) { (*static_cast<const Body*>(erased))(begin, end); },
      &body);
}

}  // namespace kvcanary
