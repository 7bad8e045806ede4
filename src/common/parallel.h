// The CPU back end's threads: the program's OpenMP team if it has one, as torch does, and else a pool of our
// own. A team spins for milliseconds after its last work, and other threads on those cores ran ten times
// slower. The library links no OpenMP, which would put a second runtime beside the program's.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/backend.h"

namespace kvcanary {

using RangeFunction = void (*)(const void* body, int64_t begin, int64_t end);
void run_on_threads(int threads, int64_t count, int64_t grain, RangeFunction function, const void* body);

// Calls `body(begin, end)` on disjoint ranges that cover [0, count), each starting on a multiple of `grain`.
// A grain should be worth waking a thread for: tens of microseconds. `body` must not throw.
template <class Body>
void parallel_for(Cpu cpu, int64_t count, int64_t grain, const Body& body) {
  grain = std::max<int64_t>(grain, 1);
  if (count <= 0) return;
  if (cpu.threads == 1 || count <= grain) return body(int64_t{0}, count);
  run_on_threads(
      cpu.threads, count, grain,
      [](const void* erased, int64_t begin, int64_t end) { (*static_cast<const Body*>(erased))(begin, end); },
      &body);
}

}  // namespace kvcanary
