// Reading a VerifyParams, which both canary_verify and guard_sweep take.
#pragma once

#include <cinttypes>

#include "common/error.h"
#include "common/portable.h"
#include "kvcanary/canary.h"

namespace kvcanary {

inline VerifyParams validated_plan(const VerifyParams& given) {
  const VerifyParams plan = upgraded(given);
  KVC_REQUIRE(plan.capacity >= 0, "capacity: expected a count, got %" PRId64, plan.capacity);
  KVC_REQUIRE(plan.capacity == 0 || (plan.slots && plan.expected_positions && plan.previous_slots),
              "slots, expected_positions and previous_slots: expected memory, got null");
  KVC_REQUIRE(plan.num_valid && plan.enable, "num_valid and enable: expected memory, got null");
  KVC_REQUIRE(plan.scrub_period >= 1 && plan.scrub_period <= INT32_MAX,
              "scrub_period: expected 1 to 2^31 - 1, got %" PRId64, plan.scrub_period);
  return plan;
}

KVC_HD int64_t entries_to_verify(const VerifyParams& plan) {
  return *plan.enable ? clamped<int64_t>(*plan.num_valid, 0, plan.capacity) : 0;
}

}  // namespace kvcanary
