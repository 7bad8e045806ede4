// What token_scores' back ends share. They get checked parameters with at least one row.
//
// A first pass reads every logit and reduces each segment of a row to a Summary (segment.h). Then a team
// takes each row (row_scores.h), and reads again only the segments whose peaks say that they matter: about
// top_k of them, unless the row is truncated. Every floating-point sum has an order that depends on the
// column alone, so neither the batch nor a team's size changes a result.
//
// The cap is a run-time value, and so is the logits' type outside CUDA's first pass. A branch for each
// segment costs nothing, and a copy of this code for each case would be slow to compile.
#pragma once

#include "logits/logprobs.h"
#include "logits/order.h"

namespace kvcanary::logits {

// A logit's weight is 2^exponent, its probability relative to that of the segment's peak.
struct alignas(16) Summary {
  float peak;        // the largest logit, before the cap
  float weight;      // the sum of the weights
  float moment;      // the sum of weight * exponent, which gives the entropy
  int32_t at_least;  // how many logits are at least the first target's
};

struct OptionalCap {
  bool on;
  Cap cap;

  template <Division kDivision>
  KVC_HD float apply(float x) const {
    return on ? cap.apply<kDivision>(x) : x;
  }

  KVC_HD double apply_exactly(double x) const { return on ? cap.apply_exactly(x) : x; }
};

KVC_HD bool is_top_p(double value) { return value > 0 && value <= 1; }
KVC_HD bool is_min_p(double value) { return value >= 0 && value <= 1; }

// One row's settings.
struct Truncation {
  int64_t keep_top_k;
  float top_p, min_p;
  bool valid;
};

struct Scores : Softmax<OptionalCap> {
  TokenScoresParams wanted;
  Order order;

  Scores(const TokenLogprobsParams& logprobs, const TokenScoresParams& scores)
      : Softmax{logprobs,
                ceil_div<int64_t>(logprobs.columns, kSegment),
                {logprobs.cap != kNoCap, Cap(logprobs.cap == kNoCap ? 1 : logprobs.cap)}},
        wanted(scores),
        order(logprobs.logits_type, logprobs.columns) {}

  // Calls `body` with a pointer of the logits' own type.
  template <class Body>
  KVC_HD void with_logits(int64_t row, int64_t column, Body body) const {
    const int64_t at = row * params.logits_row_stride + column;
    if (params.logits_type == FloatType::kBFloat16)
      return body(static_cast<const BFloat16*>(params.logits) + at);
    if (params.logits_type == FloatType::kFloat16) return body(static_cast<const Half*>(params.logits) + at);
    body(static_cast<const float*>(params.logits) + at);
  }

  // NaN outside the row.
  KVC_HD float logit(int64_t row, int64_t column) const {
    float value = NAN;
    if (in_range(column, params.columns))
      with_logits(row, column, [&](const auto* at) { value = widen(*at); });
    return value;
  }

  KVC_HD int64_t first_target(int64_t row) const { return params.targets_per_row ? target(row, 0) : -1; }

  KVC_HD Summary* summaries(int64_t row) const {
    return static_cast<Summary*>(params.scratch) + row * segments;
  }

  // Numbers are rounded to fp32, so that they mean the same as a row's own entry.
  KVC_HD Truncation truncation(int64_t row) const {
    const int64_t keep_top_k = wanted.row_keep_top_k ? wanted.row_keep_top_k[row] : wanted.keep_top_k;
    const double top_p = wanted.row_top_p ? wanted.row_top_p[row] : wanted.top_p;
    const double min_p = wanted.row_min_p ? wanted.row_min_p[row] : wanted.min_p;
    return {keep_top_k, float(top_p), float(min_p), keep_top_k >= 1 && is_top_p(top_p) && is_min_p(min_p)};
  }
};

void run_scores(Cpu cpu, const Scores& op);
void run_scores(Cuda cuda, const Scores& op);

}  // namespace kvcanary::logits
