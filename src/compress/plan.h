// The planner's rules, for both back ends.
#pragma once

#include "common/backend.h"
#include "common/divisor.h"
#include "kvcanary/compress.h"

namespace kvcanary::compress {

PlanCounts run_plan(Cpu cpu, const PlanPrefillParams& params);
PlanCounts run_plan(Cuda cuda, const PlanPrefillParams& params);

constexpr int64_t kMaxLength = UINT32_MAX;

// The most tokens in a batch. Their ragged_ids stay under the one that marks an unused row.
KVC_HD uint64_t token_limit(const PlanPrefillParams& params) {
  return params.capacity < kMaxLength ? params.capacity : kMaxLength;
}

// One request's first PlanFault, or 0.
KVC_HD int32_t length_fault(int64_t extend, int64_t seq) {
  if (uint64_t(extend) <= uint64_t(seq) && uint64_t(seq) <= uint64_t{kMaxLength}) return 0;
  if (extend < 0 || seq < 0) return kPlanNegativeLength;
  return extend > seq ? kPlanExtendPastSeq : kPlanLengthPast32Bits;
}

// On the host: raises for a length_fault, or for more tokens than token_limit.
void expect_good_lengths(const PlanPrefillParams& params);

// A request's rows in either plan are evenly spaced tokens: first, first + step, ...
struct Run {
  uint32_t first;  // counted from the request's first new token
  uint32_t count;
};

struct Runs {
  Run compress, write;
};

enum Plan { kCompress, kWrite };

struct Request {
  uint32_t batch_id;
  uint32_t first_ragged_id;
  uint32_t prefix;  // seq - extend
};

class Rules {
 public:
  explicit Rules(const PlanPrefillParams& params)
      : ratio(uint32_t(params.compress_ratio)), span_(ratio << params.overlap), groups_(ratio) {}

  KVC_HD Runs runs(uint32_t extend, uint32_t seq) const {
    const uint32_t prefix = seq - extend;
    const uint32_t groups_before = groups_.quotient(prefix), groups_after = groups_.quotient(seq);
    const uint32_t lookback = span_ - ratio;
    const uint32_t kept_from = std::max(std::max(groups_after * ratio, lookback) - lookback, prefix);
    return {{ratio - 1 - (prefix - groups_before * ratio), groups_after - groups_before},
            {kept_from - prefix, seq - kept_from}};
  }

  // The token in a request's `nth` row of a plan.
  KVC_HD uint32_t token(Plan plan, const Runs& runs, uint32_t nth) const {
    return plan == kCompress ? runs.compress.first + nth * ratio : runs.write.first + nth;
  }

  KVC_HD PlanRow row(const Request& request, uint32_t token) const {
    const uint32_t last = span_ - 1;
    return {request.first_ragged_id + token, request.batch_id, request.prefix + token,
            last - std::min(token, last)};
  }

  uint32_t ratio;

 private:
  uint32_t span_;
  Divisor groups_;
};

// The same with keep_last. It is a class of its own so that a kernel which keeps nothing does not pay for it.
class KeepingRules : public Rules {
 public:
  explicit KeepingRules(const PlanPrefillParams& params)
      : Rules(params), keep_last_(uint32_t(std::min(params.keep_last, int64_t{kMaxLength}))) {}

  KVC_HD Runs runs(uint32_t extend, uint32_t seq) const {
    const Runs needed = Rules::runs(extend, seq);
    const uint32_t written = clamped(keep_last_, needed.write.count, extend);
    return {needed.compress, {extend - written, written}};
  }

 private:
  uint32_t keep_last_;
};

}  // namespace kvcanary::compress
