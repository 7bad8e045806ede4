// From a violation log to Python's tuples.
#pragma once

#include "kvcanary/guard.h"
#include "tensor.h"

namespace kvcanary::bindings {

// Moves the log's entries to `inbox`, where an interrupt cannot lose them. Each is (reasons, request,
// position, slot, source indices, step, count, expected, found, last good step, key). It stops at `most`,
// since a GPU may refill the log as fast as this empties it.
template <class Take>
void take_violations(py::list inbox, int64_t most, int64_t num_sources, Take&& take) {
  uint64_t bits[kMaxGuardSources / 64];
  for (int64_t left = most; left > 0; --left) {
    Violation next;
    check(take(&next, bits));
    if (!next.reasons) return;
    py::list sources;
    for (int64_t source = 0; source < num_sources; ++source) {
      if (bits[source / 64] >> source % 64 & 1) sources.append(source);
    }
    const py::object request = next.has_request ? py::cast(next.request) : py::none();
    inbox.append(py::make_tuple(next.reasons, request, next.position, next.slot, sources, next.step,
                                next.count, next.expected, next.found, next.last_good_step, next.key));
  }
}

}  // namespace kvcanary::bindings
