// Links each new token to the one before it, and stores its record.
//
// A follower is a request whose last cached token is computed in this very step, by its leader. It is linked
// after that leader, whose prefix is always the shorter, so the order has no cycle.
#pragma once

#include "common/team.h"
#include "guard/writers.h"
#ifdef __CUDACC__
#include "digest/chain.cuh"
#endif

namespace kvcanary::guard {

// Where a request's chain starts.
struct Seed {
  int32_t slot;    // of its last cached token, or -1
  int64_t leader;  // or kNoRequest
};

KVC_HD Seed seed_of(const State& state, const Call& call, int64_t request) {
  const Span span = span_of(state, call.batch, request);
  const int32_t slot = span.end > 0 ? locate(state, call.batch, span, span.end - 1).slot : -1;
  const Pending pending = pending_in(state, call, slot);
  return {slot, pending.position == span.end - 1 ? pending.request : kNoRequest};
}

KVC_HD void store_link(const State& state, const NewToken& token, uint64_t prev) {
  if (token.slot < 0) return;
  state.links[token.slot] = {token.token, prev};
  state.positions[token.slot] = token.position;
}

// Under a window, an engine need not store the tokens that fall outside it. They still count in the chain, so
// that equal prefixes get equal links however they were chunked. What tells them from padding is a later
// stored token whose position counts them all. Returns the last such token before `end`, or the query's
// first.
KVC_HD int32_t last_counting_token(const State& state, const Call& call, const Span& span, int32_t begin,
                                   int32_t end) {
  for (int32_t last = end - 1; state.window && last > begin; last -= Team::kLanes) {
    const int32_t index = std::max(last - Team::lane(), begin);
    const NewToken token = new_token(state, call, index);
    const bool counts = token.live && token.position == span.end + (index - begin);
    if (const int64_t found = -Team::least(counts ? -index : 1); found >= 0) return int32_t(found);
  }
  return begin;
}

// Links the tokens [begin, end), each after the one before.
KVC_HD void link_run(const State& state, const Call& call, const Span& span, int32_t begin, int32_t end,
                     uint64_t running) {
  const int32_t counted = last_counting_token(state, call, span, begin, end);
#ifdef __CUDA_ARCH__
  constexpr int kRounds = 4;  // loaded at once, so that the chain waits for memory less often
  for (int32_t first = begin + lane_id(); first - lane_id() < end; first += kRounds * kWarp) {
    NewToken tokens[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      tokens[round] = new_token(state, call, min(first + round * kWarp, end - 1));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int32_t index = first + round * kWarp;
      const NewToken& token = tokens[round];
      const bool advances = index < end && (token.live || index < counted);
      const uint64_t prev = advance_chain(running, {advances, token.token, token.position},
                                          [](int, int64_t, int64_t, uint64_t) {});
      if (index < end) store_link(state, token, prev);
    }
  }
#else
  for (int32_t index = begin; index < end; ++index) {
    const NewToken token = new_token(state, call, index);
    store_link(state, token, running);
    if (token.live || index < counted) running = link(running, token.token, token.position);
  }
#endif
}

// The first of a request's tokens that does not follow the one before it, or their end.
KVC_HD int32_t first_branch(const Batch& batch, const Query& query) {
  if (!batch.parents.data) return query.end;
  int32_t index = query.begin + Team::lane();
  while (index < query.end && at(batch.parents, index) == index - query.begin - 1) index += Team::kLanes;
  return int32_t(Team::least(std::min(index, query.end)));
}

// Links a tree's tokens from `branch` on. Of the lanes' tokens, each is stored once its parent is.
KVC_HD_COLD void link_branches(const State& state, const Call& call, const Query& query, int32_t branch,
                               uint64_t root) {
  for (int32_t first = branch; first < query.end; first += Team::kLanes) {
    const int32_t index = std::min(first + Team::lane(), query.end - 1);
    const NewToken token = new_token(state, call, index);
    const int64_t parent = parent_of(call.batch, query, index);
    const int32_t parent_slot = parent < 0 ? -1 : new_token(state, call, parent).slot;
    bool waiting = first + Team::lane() < query.end;
    for (int64_t lowest; (lowest = Team::least(waiting ? index : query.end)) < query.end;) {
      if (!waiting || parent >= lowest) continue;
      store_link(state, token, parent_slot < 0 ? root : state.record(parent_slot).next());
      waiting = false;
    }
  }
}

KVC_HD_COLD void link_tokens(const State& state, const Call& call, const Span& span, const Query& query,
                             uint64_t root) {
  const int32_t branch = first_branch(call.batch, query);
  link_run(state, call, span, query.begin, branch, root);
  if (branch < query.end) link_branches(state, call, query, branch, root);
}

// One squad. Needs the request's leader, if it has one, to be linked.
KVC_HD void link_request(const State& state, const Call& call, int64_t request, int32_t seed_slot) {
  const Query query = query_of(call.batch, request);
  const Span span = span_of(state, call.batch, request);
  const uint64_t root =
      state.has_record(seed_slot) ? state.record(seed_slot).next() : anchor(identity_of(call.batch, span));
  Team::sync_squad();  // a ring may overwrite its own seed
  if (query.end - query.begin > 1) return link_tokens(state, call, span, query, root);
  if (Team::lane() == 0) store_link(state, new_token(state, call, query.begin), root);
}

KVC_HD bool brings_tokens(const Batch& batch, int64_t request) {
  const Query query = query_of(batch, request);
  return query.begin < query.end;
}

// One squad for each request, in any order.
KVC_HD void link_unless_follower(const State& state, const Call& call, int64_t request) {
  if (!brings_tokens(call.batch, request)) return;
  const Seed seed = seed_of(state, call, request);
  if (seed.leader == kNoRequest) return link_request(state, call, request, seed.slot);
  atomic_store(&state.control->progress.has_followers, 1);
}

KVC_HD_COLD void link_follower(const State& state, const Call& call, int64_t request) {
  link_request(state, call, request, seed_of(state, call, request).slot);
  const Query query = query_of(call.batch, request);
  for (int32_t index = query.begin + Team::lane(); index < query.end; index += Team::kLanes) {
    if (const int32_t slot = new_token(state, call, index).slot; slot >= 0)
      atomic_or(state.writers + slot, kLinked);
  }
  Team::sync_squad();
}

// Climbs to the first leader that is linked, and links the followers on the way back. Each of them keeps the
// way back in its seed's `intact_at`, which for a new slot is known to be this step. So no request is
// linked more than twice, however deep they nest.
KVC_HD void link_with_leaders(const State& state, const Call& call, int64_t request) {
  int64_t current = request;
  for (Seed seed = seed_of(state, call, current); !(atomic_load(state.writers + seed.slot) & kLinked);) {
    const Seed above = seed_of(state, call, seed.leader);
    if (above.leader == kNoRequest) break;
    atomic_store(state.intact_at + above.slot, uint32_t(current));
    current = seed.leader, seed = above;
  }
  for (Team::sync_squad();;) {
    link_follower(state, call, current);
    if (current == request) return;
    uint32_t* const way_back = state.intact_at + seed_of(state, call, current).slot;
    current = atomic_load(way_back);
    Team::sync_squad();
    atomic_store(way_back, uint32_t(call.step));
  }
}

// One team, after link_unless_follower has seen every request.
KVC_HD_COLD void link_followers(const State& state, const Call& call) {
  const auto depth_of = [&](int64_t request) {
    const int64_t leader =
        brings_tokens(call.batch, request) ? seed_of(state, call, request).leader : kNoRequest;
    return leader == kNoRequest ? 0 : seed_of(state, call, leader).leader == kNoRequest ? 1 : 2;
  };
  bool deeper = false;
  for (int64_t request = squad(); request < call.batch.num_requests; request += num_squads()) {
    const int depth = depth_of(request);
    if (depth == 1) link_follower(state, call, request);
    deeper |= depth > 1;
  }
  if (!Team::any(deeper) || squad() != 0) return;
  for (int64_t request = 0; request < call.batch.num_requests; ++request) {
    if (depth_of(request) > 1) link_with_leaders(state, call, request);
  }
}

}  // namespace kvcanary::guard
