// Appends a warp's violations to the ring in lane order.
#pragma once

#include "common/launch.cuh"
#include "compat/context.h"

namespace kvcanary {

// All lanes call this. A lane's `first` comes before its `second`.
__device__ __forceinline__ void report_in_lane_order(const Context& context, const ViolationRow& first,
                                                     const ViolationRow& second = {}) {
  const unsigned firsts = __ballot_sync(kAllLanes, first.reasons != 0);
  const unsigned seconds = __ballot_sync(kAllLanes, second.reasons != 0);
  if ((firsts | seconds) == 0) return;
  int64_t index = lane_id() == 0 ? context.reserve_rows(__popc(firsts) + __popc(seconds)) : 0;
  index = __shfl_sync(kAllLanes, index, 0) + rank_in(firsts) + rank_in(seconds);
  if (first.reasons) context.store_row(index++, first);
  if (second.reasons) context.store_row(index, second);
}

}  // namespace kvcanary
