// Whether a token can be sampled from each row of logits.
#pragma once

#include "common/backend.h"
#include "engine/calls.h"
#include "logits/floats.h"

namespace kvcanary::engine {

KVC_HD int mark_of(float logit) {
  return (logit > -INFINITY ? kAboveMinusInfinity : 0) | (logit < INFINITY ? 0 : kNanOrPlusInfinity);
}

template <class Logit>
struct Part {
  const Logit* first;
  int64_t count;

  KVC_HD Part(const LogitRows& logits, int64_t row, int64_t part) {
    const int64_t size = ceil_div<int64_t>(logits.columns, kMarksPerRow);
    const int64_t begin = std::min(part * size, logits.columns);
    first = static_cast<const Logit*>(logits.data) + row * logits.row_stride + begin;
    count = std::min(size, logits.columns - begin);
  }
};

void run_marks(Cuda cuda, const LogitRows& rows, uint8_t* marks);

}  // namespace kvcanary::engine
