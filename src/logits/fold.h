// A reduction that vectorises on the CPU, and gives the same bits for any vector width.
#pragma once

#include "common/portable.h"

namespace kvcanary::logits {

// Combines term(0) to term(count - 1). The compiler may not reorder a floating-point reduction, so this keeps
// several running values.
template <class T, class Combine, class Term>
KVC_HD T fold_in_lanes(int count, T identity, Combine combine, Term term) {
  constexpr int kLanes = 32;
  T lanes[kLanes];
  for (T& lane : lanes) lane = identity;
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) {
#ifndef __CUDACC__
#pragma GCC unroll 4  // after vectorising; unrolled in full first, it would stay scalar
#endif
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], term(at + lane));
  }
  for (int lane = 0; at + lane < count; ++lane) lanes[lane] = combine(lanes[lane], term(at + lane));
  for (int lane = 1; lane < kLanes; ++lane) lanes[0] = combine(lanes[0], lanes[lane]);
  return lanes[0];
}

}  // namespace kvcanary::logits
