// Reads an engine's batch, trusting none of its values.
#pragma once

#include "digest/window_map.h"
#include "guard/state.h"

namespace kvcanary::guard {

// In halves and without a branch, so that a GPU keeps several of these loads in flight.
KVC_HD int64_t at(const Indices& indices, int64_t index, int64_t row = 0) {
  const char* address = static_cast<const char*>(indices.data) +
                        row * (indices.row_stride * indices.element_bytes) +
                        index * (indices.stride * indices.element_bytes);
#ifdef __CUDA_ARCH__
  const auto* halves = reinterpret_cast<const int32_t*>(address);
  const int32_t low = __ldg(halves), high = __ldg(halves + (indices.element_bytes >> 3));
  return int64_t{indices.element_bytes == 8 ? high : low >> 31} << 32 | uint32_t(low);
#else
  return indices.element_bytes == 8 ? *reinterpret_cast<const int64_t*>(address)
                                    : *reinterpret_cast<const int32_t*>(address);
#endif
}

KVC_HD Place place_of(const Batch& batch, int64_t row, int64_t position, int64_t slot) {
  return {true, batch.request_ids.data ? at(batch.request_ids, row) : row, position, slot};
}

KVC_HD int64_t identity_of(const Batch& batch, int64_t row) {
  return batch.identities.data ? at(batch.identities, row) : 0;
}

constexpr int64_t kUnknownToken = -1;

KVC_HD int64_t believed_token(const Batch& batch, int64_t row, int64_t position) {
  return position < batch.history_width ? at(batch.history, position, row) : kUnknownToken;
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
  int64_t row;
  int32_t first, end;
  int32_t ring_start;
  Finding problem;
};

constexpr int64_t kMaxPosition = 1 << 30;

KVC_HD Span span_of(const State& state, const Batch& batch, int64_t row) {
  const int64_t prefix = at(batch.prefix_lens, row);
  const bool ring = batch.ring_starts.data;
  const int64_t ring_start = ring ? at(batch.ring_starts, row) : 0;
  const int64_t limit =
      ring ? kMaxPosition : std::min(batch.table_width * state.page_size.value, +kMaxPosition);
  if (!in_range(prefix, limit + 1)) return {row, 0, 0, 0, finding(kRange, limit, prefix)};
  if (ring && !in_range(ring_start, state.ring_size))
    return {row, 0, 0, 0, finding(kRange, state.ring_size, ring_start)};
  const auto end = int32_t(prefix);
  return {row, state.window ? std::max(end - state.window, 0) : 0, end, int32_t(ring_start), {}};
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

// Needs a table with at least one column. kPlain promises is_plain(batch) and a position inside the span, and
// leaves a few instructions with no branch.
template <bool kPlain = false>
KVC_HD Located locate(const State& state, const Batch& batch, const Span& span, int32_t position) {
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

KVC_HD Query query_of(const Batch& batch, int64_t row) {
  if (!batch.query_starts.data) return {};
  const int64_t begin = at(batch.query_starts, row), end = at(batch.query_starts, row + 1);
  if (!in_range(begin, batch.num_tokens + 1)) return {0, 0, finding(kRange, batch.num_tokens, begin)};
  if (end < begin || end > batch.num_tokens) return {0, 0, finding(kRange, batch.num_tokens, end)};
  return {int32_t(begin), int32_t(end), {}};
}

// The request that brings this token, or kNoRequest for padding outside every range.
KVC_HD int64_t row_of_token(const Batch& batch, int64_t token) {
  const auto brings = [&](int64_t row) {
    const Query query = query_of(batch, row);
    return query.begin <= token && token < query.end;
  };
  if (token < batch.num_requests && brings(token)) return token;  // as in every decode step
  int64_t low = 0;
  for (int64_t high = batch.num_requests; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (at(batch.query_starts, middle) <= token ? low : high) = middle;
  }
  if (batch.num_requests > 0 && brings(low)) return low;
  // One bad offset can mislead the search, and must not cost the other requests their records.
  for (int64_t row = 0; row < batch.num_requests; ++row) {
    if (brings(row)) return row;
  }
  return kNoRequest;
}

KVC_HD int64_t slot_of_token(const Batch& batch, int64_t token) {
  return to_cache_slot(batch, at(batch.slots, token));
}

// Opening pass: stamps the token's slot with its index. Of two tokens with one slot, the later wins. The low
// bit says that the slot held another token, which the closing pass can no longer see.
KVC_HD void stamp_writer(const State& state, const Batch& batch, uint64_t call, int64_t token) {
  const int64_t slot = slot_of_token(batch, token), value = at(batch.tokens, token);
  if (row_of_token(batch, token) == kNoRequest || !in_range(slot, state.num_slots)) return;
  const Record old = state.records[slot];
  if (old.position == kReservedMark) return;
  const bool replaces = old.position != kUnwrittenMark && old.token != value;
  atomic_max(state.writers + slot, call << kStampBits | token << 1 | replaces);
}

// Closing pass: the token that this call's batch stores in `slot`, or -1. Any slot may be asked about.
KVC_HD int64_t writer_of(const State& state, uint64_t call, int64_t slot) {
  const bool valid = in_range(slot, state.num_slots);
  const uint64_t stamp = state.writers[valid ? slot : 0];
  return valid && stamp >> kStampBits == call ? int64_t((stamp & kStampMask) >> 1) : -1;
}

// A slot whose record and bytes are yet to come: a request computes, in this step, a prefix that others
// share.
struct Pending {
  int64_t token = -1, row = kNoRequest;
  int64_t position = kMaxPosition;  // no request reads this one, so it means that nothing is pending
};

KVC_HD Pending pending_in(const State& state, const Batch& batch, int64_t slot) {
  const int64_t token = writer_of(state, state.control->call, slot);
  if (token < 0) return {};
  const int64_t row = row_of_token(batch, token), position = at(batch.positions, token);
  return position >= span_of(state, batch, row).end ? Pending{token, row, position} : Pending{};
}

}  // namespace kvcanary::guard
