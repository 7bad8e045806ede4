// Compiles one loop for each instruction set and runs the best.
#pragma once

#include "common/isa.h"

namespace kvcanary {

template <auto loop, class... Args>
KVC_TARGET_AVX512 auto run_with_avx512(Args... args) {
  return loop(args...);
}

template <auto loop, class... Args>
KVC_TARGET_AVX2 auto run_with_avx2(Args... args) {
  return loop(args...);
}

// `loop` must be KVC_HD, as must all that it calls: only inlined code takes on the caller's instruction set.
template <auto loop, class... Args>
auto vectorised(Args... args) {
  const Isa isa = best_isa();
  if (isa == Isa::kAvx512) return run_with_avx512<loop>(args...);
  if (isa == Isa::kAvx2) return run_with_avx2<loop>(args...);
  return loop(args...);
}

}  // namespace kvcanary
