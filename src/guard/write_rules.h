// What record does with a step's new tokens. Its opening pass is stamp_writer. Its closing pass has three
// parts that touch different words and may run side by side: the chains, the checks of each token, and the
// hashing.
#pragma once

#include "guard/scrub.h"

namespace kvcanary::guard {

constexpr int64_t kPaddingToken = -1;  // in `slots`

struct NewToken {
  bool live = false;  // neither padding, nor dumped in a reserved page, nor out of range
  int64_t token = 0, position = 0;
  Record* target = nullptr;  // null also where a later token takes its slot
};

KVC_HD NewToken new_token(const State& state, const Batch& batch, uint64_t call, int64_t index) {
  const int64_t slot = slot_of_token(batch, index), writer = writer_of(state, call, slot);
  return {writer >= 0, at(batch.tokens, index), std::max(at(batch.positions, index), +kLowestPosition),
          writer == index ? state.records + slot : nullptr};
}

// Under a window, an engine need not store the tokens that fall outside it. They still count in the chain, so
// that equal prefixes get equal links however they were chunked. Such a query has a position for every token.
// In a tree only the tokens before `end`, where the walk stops, tell.
KVC_HD bool chains_unstored_tokens(const State& state, const Batch& batch, int64_t row, int32_t end) {
  if (!state.window) return false;
  const Query query = query_of(batch, row);
  const int32_t last = (batch.parents.data ? end : query.end) - 1;
  return at(batch.positions, last) == span_of(state, batch, row).end + (last - query.begin);
}

// The `prev` of a request's first new token, where its last cached token has a record or none at all.
struct Seed {
  uint64_t link;
  // If instead another request computes that token in this very step:
  int64_t writer = -1, writer_row = kNoRequest;
};

KVC_HD Seed seed_of(const State& state, const Batch& batch, int64_t row) {
  const Span span = span_of(state, batch, row);
  const int32_t slot = span.end > 0 ? locate(state, batch, span, span.end - 1).slot : -1;
  if (slot < 0) return {anchor(identity_of(batch, row))};
  const Record record = state.records[slot];
  // That request's prefix is shorter than this one's, so following such seeds ends.
  if (const Pending pending = pending_in(state, batch, slot); pending.position == span.end - 1)
    return {0, pending.token, pending.row};
  return {record.position >= kLowestPosition ? link(record) : anchor(identity_of(batch, row))};
}

// The `prev` of a request's first new token. Rather than wait for a request that it depends on, it walks that
// one's chain too, with `advance(link, row, end)`. The walk is quadratic in the depth of such sharing,
// which is a handful, and so needs no stack.
template <class Advance>
KVC_HD uint64_t first_prev(const State& state, const Batch& batch, int64_t row, Advance&& advance) {
  int depth = 0;
  Seed seed = seed_of(state, batch, row);
  for (; seed.writer >= 0; ++depth) seed = seed_of(state, batch, seed.writer_row);
  uint64_t running = seed.link;
  for (; depth > 0; --depth) {
    seed.writer_row = row;
    for (int hop = 0; hop < depth; ++hop) seed = seed_of(state, batch, seed.writer_row);
    advance(running, seed.writer_row, int32_t(seed.writer) + 1);
  }
  return running;
}

// The first of a request's tokens that does not follow the one before it, or their end. Those before it are
// chained as they would be without `parents`. It looks at every `step`th token from the `nth`.
KVC_HD int32_t first_branch(const Batch& batch, const Query& query, int32_t nth = 0, int32_t step = 1) {
  for (; batch.parents.data && nth < query.end - query.begin; nth += step) {
    if (at(batch.parents, query.begin + nth) != nth - 1) return query.begin + nth;
  }
  return query.end;
}

// In a tree, the index of a token's parent; -1 if that is the last cached token, or is not an earlier token.
KVC_HD int64_t parent_of(const Batch& batch, const Query& query, int64_t index) {
  const int64_t parent = at(batch.parents, index);
  return in_range(parent, index - query.begin) ? query.begin + parent : -1;
}

// In a tree, a token's `prev`, once its parent is stored.
KVC_HD uint64_t prev_in_tree(const State& state, const Batch& batch, int64_t parent, uint64_t first) {
  const Record* record = parent < 0 ? nullptr : new_token(state, batch, state.control->call, parent).target;
  return record ? link(record->prev, record->token, record->position) : first;
}

KVC_HD void store_link(const NewToken& token, uint64_t prev) {
  token.target->token = token.token;
  token.target->position = token.position;
  token.target->prev = prev;
}

// Once per request.
KVC_HD void check_query(const State& state, const Batch& batch, int64_t row) {
  const Query query = query_of(batch, row);
  if (query.problem.reasons) return state.report(place_of(batch, row, -1, -1), query.problem);
  if (query.begin == query.end) return;
  const Span span = span_of(state, batch, row);
  if (span.problem.reasons) return state.report(place_of(batch, row, -1, -1), span.problem);
  if (span.end == 0) return;
  // The chain starts from this entry, so say if it cannot, at the position where verify says so.
  const Located seed = locate(state, batch, span, span.end - 1);
  if (seed.slot >= 0) return;
  const int32_t position = std::max<int32_t>(
      span.first, span.end - 1 - state.page_size.remainder(cell_of(state, batch, span, span.end - 1)));
  state.report(place_of(batch, row, position, -1), finding(kRange, seed.limit, seed.index));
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
KVC_HD void check_linear_token(const State& state, const Batch& batch, const Span& span, const Query& query,
                               int64_t index, int64_t slot, Finding& result) {
  const int64_t position = at(batch.positions, index), counted = span.end + (index - query.begin);
  if (position != counted) {
    int64_t before = index - 1;
    while (before >= query.begin && !new_token(state, batch, state.control->call, before).live) --before;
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

// Once per token. Returns whether it is the one stored in its slot.
KVC_HD bool check_token(const State& state, const Batch& batch, int64_t index) {
  const int64_t row = row_of_token(batch, index), slot = slot_of_token(batch, index);
  if (row == kNoRequest || slot == kPaddingToken) return false;
  if (!in_range(slot, state.num_slots)) {
    state.report(place_of(batch, row, at(batch.positions, index), -1),
                 finding(kRange, state.num_slots, at(batch.slots, index)));
    return false;
  }
  const int64_t writer = writer_of(state, state.control->call, slot);
  if (writer < 0) return false;

  Finding result;
  const Place place = place_of(batch, row, at(batch.positions, index), slot);
  if (writer == index) {
    state.identities[slot] = identity_of(batch, row);
    schedule_first_scrub(state, slot);
  } else if (const int64_t other = row_of_token(batch, writer);
             other != row || !batch.ring_starts.data || (writer - index) % state.ring_size != 0) {
    result.add(kCollision, place.request, place_of(batch, other, -1, -1).request);
  }
  if (const Span span = span_of(state, batch, row); !span.problem.reasons) {
    const Query query = query_of(batch, row);
    batch.parents.data ? check_tree_token(batch, span, query, index, result)
                       : check_linear_token(state, batch, span, query, index, slot, result);
  }
  state.report(place, result);
  return writer == index;
}

// The hashing job.
struct StoreDigests {
  static constexpr bool kFindNonFinite = true, kStoresKv = true;
  const Batch& batch;

  KVC_HD int64_t count(const State&) const { return batch.num_tokens; }

  KVC_HD int64_t slot(const State& state, int64_t index) const {
    const int64_t slot = slot_of_token(batch, index);
    return writer_of(state, state.control->call, slot) == index ? slot : -1;
  }

  KVC_HD bool flag(const State& state, int64_t slot, int source, RowDigest found) const {
    state.digests_of(slot)[source] = found.digest;
    return found.non_finite;
  }

  KVC_HD void finish(const State& state, int64_t index, int64_t slot, uint64_t kv, uint64_t* flagged) const {
    const bool stale = state.check_stale_bytes && (state.writers[slot] & 1) && state.records[slot].kv == kv;
    state.records[slot].kv = kv;
    if (kv == 0) atomic_add(&state.control->counters.slots_recorded_blank, 1);
    // A NaN spreads to every later layer, so only the first source is news.
    const bool non_finite = keep_lowest(flagged, state.log.source_words) >= 0;
    if (!stale && !non_finite) return;
    const Finding result = {(stale ? kStaleBytes : 0u) | (non_finite ? kNonFinite : 0u), -1,
                            stale ? at(batch.tokens, index) : -1};
    state.report(place_of(batch, row_of_token(batch, index), at(batch.positions, index), slot), result,
                 flagged);
  }
};

}  // namespace kvcanary::guard
