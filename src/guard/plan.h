// Decides, once for a Guard, how it keeps digests and in what order the scrub takes rows.
#pragma once

#include <vector>

#include "digest/layout.h"
#include "guard/digests.h"
#include "guard/schedule.h"

namespace kvcanary::guard {

struct CacheShape {
  const std::vector<Layout>& layouts;
  int64_t elements_per_slot;
  int64_t scrub_period, window;
  double other_bytes_per_slot;  // of the Guard's tables that do not depend on the plan
};

// Its tables' pointers are left null.
struct Plan {
  Schedule schedule;
  Digests digests;
  std::vector<uint16_t> sources;  // the first rotation's, then the second's
  std::vector<uint8_t> group_of;
};

Plan make_plan(const CacheShape& shape);

}  // namespace kvcanary::guard
