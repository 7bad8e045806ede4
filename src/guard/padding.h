// The opt-in job that looks for NaN and Inf where attention multiplies by zero.
#pragma once

#include "guard/evidence.h"
#include "guard/writers.h"

namespace kvcanary::guard {

// Item (r, offset) is that slot of request r's last page, if it is past the request's end. The reserved pages
// follow the requests.
struct ScanPadding {
  KVC_HD int64_t count(const State& state, const Call& call) const {
    return (call.batch.num_requests + state.num_reserved_pages) * state.page_size.value;
  }
  KVC_HD Subject subject(const State& state, const Call& call, int64_t item) const {
    return {place(state, call, item).slot, item};
  }
  KVC_HD uint32_t facts(const State&, const Call&, const Subject&) const { return 0; }

  KVC_HD bool visit(const State&, int64_t, int source, RowDigest found, const Evidence& evidence) const {
    if (found.non_finite) evidence.flag(source);
    return false;
  }

  KVC_HD void finish(const State& state, const Call& call, const Subject& subject, uint64_t,
                     const Evidence& evidence) const {
    if (evidence.keep_first_flag())
      state.report(call, place(state, call, subject.item), finding(kNonFinite, -1, -1), evidence.flagged());
  }

 private:
  // The request's length after this step. Padding among its new tokens does not add to it.
  KVC_HD static int64_t length_of(const State& state, const Call& call, const Span& span) {
    const Query query = query_of(call.batch, span.request);
    int32_t last = query.end - 1;
    while (last >= query.begin && !new_token(state, call, last).live) --last;
    const int64_t counted = span.end + (last + 1 - query.begin);
    if (last < query.begin || call.batch.parents.data) return counted;
    return clamped<int64_t>(int64_t{new_token(state, call, last).position} + 1, span.end, counted);
  }

  KVC_HD static Place place(const State& state, const Call& call, int64_t item) {
    const Batch& batch = call.batch;
    const int64_t page_size = state.page_size.value, request = item / page_size, offset = item % page_size;
    if (request >= batch.num_requests)
      return {false, 0, -1, state.reserved_pages[request - batch.num_requests] * page_size + offset};
    const Span span = span_of(state, batch, request);
    const int64_t end = length_of(state, call, span), position = end / page_size * page_size + offset;
    const bool wrapped = batch.ring_starts.data && position >= state.ring_size;
    const bool unused = !span.problem.reasons && end % page_size != 0 && position >= end && !wrapped;
    const int32_t slot = unused ? locate(state, batch, span, int32_t(position)).slot : -1;
    return place_of(batch, request, position, writer_of(state, call, slot) < 0 ? slot : -1);
  }
};

}  // namespace kvcanary::guard
