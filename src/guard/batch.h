// Reads an engine's batch, trusting none of its values.
#pragma once

#include "digest/window_map.h"
#include "guard/state.h"

namespace kvcanary::guard {

KVC_HD const char* address_in(const Indices& indices, int64_t index, int64_t row) {
  return static_cast<const char*>(indices.data) + row * (indices.row_stride * indices.element_bytes) +
         index * (indices.stride * indices.element_bytes);
}

// In halves and without a branch, so that a GPU keeps several of these loads in flight.
KVC_HD int64_t load_index(const Indices& indices, const char* address) {
#ifdef __CUDA_ARCH__
  const auto* halves = reinterpret_cast<const int32_t*>(address);
  const int32_t low = __ldg(halves), high = __ldg(halves + (indices.element_bytes >> 3));
  return int64_t{indices.element_bytes == 8 ? high : low >> 31} << 32 | uint32_t(low);
#else
  return indices.element_bytes == 8 ? *reinterpret_cast<const int64_t*>(address)
                                    : *reinterpret_cast<const int32_t*>(address);
#endif
}

KVC_HD int64_t at(const Indices& indices, int64_t index, int64_t row = 0) {
  return load_index(indices, address_in(indices, index, row));
}

// A request is named by its index in the batch everywhere but in a report.
KVC_HD int64_t request_id(const Batch& batch, int64_t request) {
  return batch.request_ids.data && request != kNoRequest ? at(batch.request_ids, request) : request;
}

KVC_HD Place place_of(const Batch& batch, int64_t request, int64_t position, int64_t slot) {
  return {true, request_id(batch, request), position, slot};
}

KVC_HD int64_t to_cache_slot(const Batch& batch, int64_t slot) {
  struct Table {
    const Indices& map;
    KVC_HD int64_t operator[](int64_t index) const { return at(map, index); }
  };
  return batch.window_map.data ? through_window_map(Table{batch.window_map}, batch.window_map_size, slot)
                               : slot;
}

// The cached positions [first, end) that a request reads; none if it has a `problem`.
struct Span {
  int32_t request;
  int32_t row;  // in the batch's tables. -1 is wild, which a request that needs no table may be
  int32_t first, end;
  int32_t ring_start;
  Finding problem;
};

constexpr int64_t kMaxPosition = 1 << 30;

KVC_HD Span span_of(const State& state, const Batch& batch, int64_t index) {
  const int64_t prefix = at(batch.prefix_lens, index);
  const int64_t given_row = batch.rows.data ? at(batch.rows, index) : index;
  const bool ring = batch.ring_starts.data;
  const int64_t ring_start = ring ? at(batch.ring_starts, index) : 0;
  const int64_t limit =
      ring ? kMaxPosition : std::min(batch.table_width * state.page_size.value, +kMaxPosition);
  const auto request = int32_t(index), row = in_range(given_row, batch.num_rows) ? int32_t(given_row) : -1;
  if (!in_range(prefix, limit + 1)) return {request, row, 0, 0, 0, finding(kRange, limit, prefix)};
  if (row < 0 && prefix > 0) return {request, row, 0, 0, 0, finding(kRange, batch.num_rows, given_row)};
  if (ring && !in_range(ring_start, state.ring_size))
    return {request, row, 0, 0, 0, finding(kRange, state.ring_size, ring_start)};
  const auto end = int32_t(prefix);
  return {request, row, state.window ? std::max(end - state.window, 0) : 0, end, int32_t(ring_start), {}};
}

KVC_HD int64_t identity_of(const Batch& batch, const Span& span) {
  return batch.identities.data && span.row >= 0 ? at(batch.identities, span.row) : 0;
}

constexpr int64_t kUnknownToken = -1;

// For a position in the span.
KVC_HD int64_t believed_token(const Batch& batch, const Span& span, int32_t position) {
  const auto width = int32_t(batch.history_width);
  const int64_t token = at(batch.history, std::min(position, width - 1), span.row);
  return position < width ? token : kUnknownToken;
}

// A position's place in its request's row of the block table. Needs first <= position < 2^31 - ring_size.
KVC_HD uint32_t cell_of(const State& state, const Batch& batch, const Span& span, int32_t position) {
  return batch.ring_starts.data
             ? uint32_t(span.ring_start + position - span.first) % uint32_t(state.ring_size)
             : uint32_t(position);
}

struct Located {
  int32_t slot;  // -1: `index` is outside [0, limit)
  int64_t index, limit;
};

KVC_HD bool is_plain(const Batch& batch) { return !batch.ring_starts.data && !batch.window_map.data; }

// The one rule for where a request keeps a position. Needs a table with at least one column. kPlain promises
// is_plain(batch) and a position inside the span, and leaves a few instructions with no branch.
template <bool kPlain = false>
KVC_HD Located locate(const State& state, const Batch& batch, const Span& span, int32_t position) {
  if (!kPlain && span.row < 0) return {-1, at(batch.rows, span.request), batch.num_rows};
  const uint32_t cell = kPlain ? position : cell_of(state, batch, span, position);
  const uint32_t page_size = state.page_size.value, column = state.page_size.quotient(cell);
  const bool in_table = kPlain || column < batch.table_width;
  const bool mapped = !kPlain && batch.window_map.data;
  const int64_t page = at(batch.block_table, in_table ? column : 0, span.row);
  const uint32_t pages =
      state.page_size.quotient(uint32_t(mapped ? batch.window_map_size + page_size - 1 : state.num_slots));
  const bool valid = in_table & in_range(page, pages);
  const auto slot = int32_t((uint32_t(page) - column) * page_size + cell);
  if (!mapped || !valid)
    return {valid ? slot : -1, in_table ? page : column, in_table ? pages : batch.table_width};
  const int64_t target = to_cache_slot(batch, slot);
  return {in_range(target, state.num_slots) ? int32_t(target) : -1, target, state.num_slots};
}

// A request's new tokens; none if it has a `problem`.
struct Query {
  int32_t begin, end;
  Finding problem;
};

KVC_HD Query query_of(const Batch& batch, int64_t request) {
  if (!batch.query_starts.data) return {};
  const int64_t begin = at(batch.query_starts, request), end = at(batch.query_starts, request + 1);
  if (!in_range(begin, batch.num_tokens + 1)) return {0, 0, finding(kRange, batch.num_tokens, begin)};
  if (end < begin || end > batch.num_tokens) return {0, 0, finding(kRange, batch.num_tokens, end)};
  return {int32_t(begin), int32_t(end), {}};
}

// In a tree, the index of a token's parent; -1 if that is the last cached token, or is not an earlier token.
KVC_HD int64_t parent_of(const Batch& batch, const Query& query, int64_t index) {
  const int64_t parent = at(batch.parents, index);
  return in_range(parent, index - query.begin) ? query.begin + parent : -1;
}

// The request that brings this token, or kNoRequest for padding outside every range.
KVC_HD int64_t request_of_token(const Call& call, int64_t token) {
  const Batch& batch = call.batch;
  const auto brings = [&](int64_t request) {
    const Query query = query_of(batch, request);
    return query.begin <= token && token < query.end;
  };
  if (token < batch.num_requests && brings(token)) return token;  // as in every decode step
  int64_t low = 0;
  for (int64_t high = batch.num_requests; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (at(batch.query_starts, middle) <= token ? low : high) = middle;
  }
  if (batch.num_requests > 0 && brings(low)) return low;
  // One bad offset can mislead the search, and should not cost the other requests their records. The bound
  // keeps the time linear in the batch.
  constexpr int64_t kMostRescued = 4096;
  const int64_t rescued = call.offsets_in_order ? 0 : std::min(batch.num_requests, +kMostRescued);
  for (int64_t request = 0; request < rescued; ++request) {
    if (brings(request)) return request;
  }
  return kNoRequest;
}

constexpr int64_t kPaddingToken = -1;  // in `slots`

KVC_HD int64_t slot_of_token(const Batch& batch, int64_t token) {
  return to_cache_slot(batch, at(batch.slots, token));
}

}  // namespace kvcanary::guard
