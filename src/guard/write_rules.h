// What a step and record ask of the new tokens.
#pragma once

#include "guard/chain.h"

namespace kvcanary::guard {

// Once per request.
KVC_HD void check_query(const State& state, const Call& call, int64_t request) {
  const Batch& batch = call.batch;
  const Query query = query_of(batch, request);
  if (query.problem.reasons) return state.report(call, place_of(batch, request, -1, -1), query.problem);
  // A step has checked the cached positions already.
  if (query.begin == query.end || call.reads()) return;
  const Span span = span_of(state, batch, request);
  if (span.problem.reasons) return state.report(call, place_of(batch, request, -1, -1), span.problem);
  if (span.end == 0) return;
  // The chain starts from this entry, so say if it cannot, at the position where verify says so.
  const Located seed = locate(state, batch, span, span.end - 1);
  if (seed.slot >= 0) return;
  const int32_t position = std::max<int32_t>(
      span.first, span.end - 1 - state.page_size.remainder(cell_of(state, batch, span, span.end - 1)));
  state.report(call, place_of(batch, request, position, -1), finding(kRange, seed.limit, seed.index));
}

// A token follows its parent. A tree's slots are the engine's to lay out; the next verify checks the path it
// keeps.
KVC_HD void check_tree_token(const Batch& batch, const Span& span, const Query& query, int64_t index,
                             Finding& result) {
  const int64_t parent = parent_of(batch, query, index), position = at(batch.positions, index);
  if (parent < 0 && at(batch.parents, index) != -1)
    return result.add(kRange, index - query.begin, at(batch.parents, index));
  const int64_t expected = parent < 0 ? span.end : next_position(at(batch.positions, parent));
  if (position != expected) result.add(kPosition, expected, position);
}

// Padding inside a request may take up positions (tokens that overflow a ring) or not (left padding). Both
// pass.
KVC_HD void check_linear_token(const State& state, const Call& call, const Span& span, const Query& query,
                               int64_t index, int64_t slot, Finding& result) {
  const Batch& batch = call.batch;
  const int64_t position = at(batch.positions, index), counted = span.end + (index - query.begin);
  if (position != counted) {
    int64_t before = index - 1;
    while (before >= query.begin && !new_token(state, call, before).live) --before;
    const int64_t expected = before < query.begin ? span.end : next_position(at(batch.positions, before));
    if (position != expected) return result.add(kPosition, expected, position);
  }
  const Located mapped = locate(state, batch, span, int32_t(counted));
  if (mapped.slot == slot) return;
  if (span.end <= position && position < kMaxPosition &&
      locate(state, batch, span, int32_t(position)).slot == slot)
    return;
  mapped.slot < 0 ? result.add(kRange, mapped.limit, mapped.index) : result.add(kMapping, mapped.slot, slot);
}

// Once per token.
KVC_HD void check_token(const State& state, const Call& call, int64_t index) {
  const Batch& batch = call.batch;
  const int64_t slot = slot_of_token(batch, index);
  const int64_t request = slot == kPaddingToken ? kNoRequest : request_of_token(call, index);
  if (request == kNoRequest) return;
  if (!in_range(slot, state.num_slots)) {
    return state.report(call, place_of(batch, request, at(batch.positions, index), -1),
                        finding(kRange, state.num_slots, at(batch.slots, index)));
  }
  const int64_t writer = writer_of(state, call, slot);
  if (writer < 0) return;

  Finding result;
  const Span span = span_of(state, batch, request);
  const Place place = place_of(batch, request, at(batch.positions, index), slot);
  if (writer == index) {
    state.identities[slot] = identity_of(batch, span);
  } else if (const int64_t other = request_of_token(call, writer);
             other != request || !batch.ring_starts.data || (writer - index) % state.ring_size != 0) {
    result.add(kCollision, place.request, request_id(batch, other));
  }
  if (!span.problem.reasons) {
    const Query query = query_of(batch, request);
    batch.parents.data ? check_tree_token(batch, span, query, index, result)
                       : check_linear_token(state, call, span, query, index, slot, result);
  }
  state.report(call, place, result);
}

}  // namespace kvcanary::guard
