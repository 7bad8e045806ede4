// A StateGuard's first pass: one team reads the call's indices, trusting none, and moves or queues records.
#pragma once

#include "regions/states.h"

namespace kvcanary::regions {

struct OpenStates : StatePass {
  KVC_HD void operator()() const {
    if (Team::member() == 0) {
      StateControl& control = *states.control;
      control = {control.call + 1, {}, call == StateCall::kVerify ? batch.num_requests : control.num_readers};
    }
    states.ledger.open(call == StateCall::kVerify);
    if (call == StateCall::kRecord) return record();
    if (call == StateCall::kCopy) return copy();
    for (int64_t item = Team::member(); item < length; item += Team::size())
      call == StateCall::kVerify ? void(states.readers[item] = reader_of(item)) : open_listed(item);
  }

 private:
  KVC_HD Reader reader_of(int64_t request) const {
    const int64_t prefix = at(batch.prefix_lens, request), slot = at(slots, request);
    const int64_t row = batch.rows.data ? at(batch.rows, request) : request;
    const bool has_row = in_range(row, batch.num_rows);
    const int64_t identity = batch.identities.data && has_row ? at(batch.identities, row) : 0;
    const guard::Query query = guard::query_of(batch, request);
    Reader reader = {{prefix, 0, identity, 0, 0, Holds::kLiveState, false},
                     query.problem,
                     row,
                     0,
                     false,
                     false,
                     -1,
                     kNotHashed};
    Finding& found = reader.finding;
    if (!in_range(prefix, guard::kMaxPosition + 1)) found.add(kRange, guard::kMaxPosition, prefix);
    if (!has_row && prefix > 0) found.add(kRange, batch.num_rows, row);
    if (slot != -1 && !in_range(slot, states.num_slots)) found.add(kRange, states.num_slots, slot);
    if (slot == -1 && prefix > 0) found.add(kUnwritten, -1, -1);
    if (found.reasons || slot == -1) return reader;

    reader.slot = int32_t(slot);
    const StateRecord record = states.records[slot];
    if (prefix == 0) {
      if (query.begin < query.end && record.holds != Holds::kReserved) reader.hashing = kBlank;
    } else if (!record.exists()) {
      found = record.missing();
    } else {
      if (record.length != prefix) found.add(kPosition, prefix, record.length);
      if (record.identity != identity) found.add(kIdentity, identity, record.identity);
      reader.has_history = record.length == prefix && prefix <= batch.history_width;
      reader.hashing = record.hashing();
      reader.seed = {prefix,          record.chain,      identity,      record.last_good_step,
                     record.turn + 1, Holds::kLiveState, record.tainted};
    }
    if (reader.hashing != kNotHashed) states.enqueue(reader.hashing, slot);
    return reader;
  }

  KVC_HD bool is_slot(int64_t slot, const guard::Place& place) const {
    if (slot != -1 && !in_range(slot, states.num_slots))
      states.report(place, finding(kRange, states.num_slots, slot));
    return in_range(slot, states.num_slots);
  }
  KVC_HD bool is_writable(int64_t slot) const {
    return in_range(slot, states.num_slots) && states.records[slot].holds != Holds::kReserved;
  }

  KVC_HD void open_listed(int64_t item) const {
    const int64_t slot = at(slots, item);
    if (!is_slot(slot, {false, 0, -1, -1}) || !is_writable(slot)) return;
    StateRecord& record = states.records[slot];
    if (call == StateCall::kFree) return void(record.holds = Holds::kFreed);
    if (!record.exists()) return states.report({false, 0, -1, slot}, record.missing());
    states.enqueue(record.hashing(), slot);
    if (call == StateCall::kCheckpoint) states.enqueue(kWhole, slot);
  }

  KVC_HD void record() const {
    if (states.control->num_readers != batch.num_requests) {
      if (Team::member() == 0)
        states.report({false, 0, -1, -1}, finding(kRange, states.control->num_readers, batch.num_requests));
      return;
    }
    bool lost = false;
    for (int64_t request = squad(); request < batch.num_requests; request += num_squads()) {
      const guard::Query query = guard::query_of(batch, request);
      StateRecord seed = states.readers[request].seed;
      if (const int64_t prefix = at(batch.prefix_lens, request);
          prefix != seed.length) {  // not verify's batch
        if (Team::lane() == 0)
          states.report(guard::place_of(batch, request, -1, -1), finding(kPosition, seed.length, prefix));
        seed.taint(0);
      }
      lost |= batch.parents.data ? record_tree(request, query, seed) : record_line(request, query, seed);
    }
    if (!Team::any(lost)) return;
    for (int64_t request = squad(); request < batch.num_requests; request += num_squads()) {
      const guard::Query query = guard::query_of(batch, request);
      for (int64_t token = query.begin + Team::lane(); token < query.end; token += Team::kLanes) {
        const int64_t slot = at(slots, token);
        if (!is_writable(slot)) continue;
        const Writer winner = states.writers[slot];
        if (winner.item == token && winner.request == request) continue;
        const guard::Place place = guard::place_of(batch, request, -1, slot);
        states.records[slot].tainted = true;
        states.report(place, finding(kCollision, place.request, guard::request_id(batch, winner.request)));
      }
    }
  }

  // A wild prefix length may be any value, so this wraps.
  KVC_HD static int64_t after(const StateRecord& seed, int64_t tokens) {
    return int64_t(uint64_t(seed.length) + tokens);
  }

  // Returns whether another token has taken the slot. So do the next two, for any of this lane's tokens.
  KVC_HD bool store(int64_t request, int64_t token, StateRecord seed, int64_t tokens, uint64_t terms) const {
    const int64_t slot = at(slots, token);
    if (!is_slot(slot, guard::place_of(batch, request, -1, -1)) || !is_writable(slot)) return false;
    if (!states.enqueue(kSample, slot)) return true;
    seed.length = after(seed, tokens);
    seed.chain += terms;
    states.records[slot] = seed;
    states.writers[slot] = {int32_t(token), int32_t(request)};
    atomic_add(&states.ledger.counters().slots_recorded, 1);
    return false;
  }

  KVC_HD bool record_line(int64_t request, const guard::Query& query, const StateRecord& seed) const {
    bool lost = false;
    uint64_t earlier = 0;  // this lane's terms of earlier rounds
    for (int64_t first = query.begin; first < query.end; first += Team::kLanes) {
      const int64_t token = std::min<int64_t>(first + Team::lane(), query.end - 1);
      const bool is_own = token == first + Team::lane();
      const uint64_t term =
          is_own ? token_term(at(batch.tokens, token), after(seed, token - query.begin)) : 0;
      bool waiting = is_own && at(slots, token) != -1;
      for (int64_t next; (next = Team::least(waiting ? token : int64_t{query.end})) < query.end;) {
        const uint64_t terms = squad_sum(earlier + (token <= next ? term : 0));
        if (!waiting || token != next) continue;
        lost |= store(request, token, seed, token + 1 - query.begin, terms);
        waiting = false;
      }
      earlier += term;
    }
    return lost;
  }

  // Each token that is written climbs to the root twice: for its depth, and then for its ancestors' terms.
  KVC_HD bool record_tree(int64_t request, const guard::Query& query, const StateRecord& seed) const {
    bool lost = false;
    for (int64_t token = query.begin + Team::lane(); token < query.end; token += Team::kLanes) {
      if (at(slots, token) == -1) continue;
      int64_t depth = 1, root = token;
      for (int64_t parent; (parent = guard::parent_of(batch, query, root)) >= 0; root = parent) ++depth;
      StateRecord own = seed;
      if (const int64_t wild = at(batch.parents, root); wild != -1) {
        states.report(guard::place_of(batch, request, -1, -1), finding(kRange, root - query.begin, wild));
        own.taint(0);
      }
      uint64_t terms = 0;
      for (int64_t node = token, left = depth; node >= 0; node = guard::parent_of(batch, query, node))
        terms += token_term(at(batch.tokens, node), after(seed, --left));
      lost |= store(request, token, own, depth, terms);
    }
    return lost;
  }

  // All sources are staged before any target changes, as in `pool[target] = pool[source]`.
  KVC_HD void copy() const {
    for (int64_t item = squad(); item < length; item += num_squads()) {
      const int64_t source = at(slots, item), target = at(targets, item);
      bool won = false;
      if (Team::lane() == 0) {
        const bool has_source = is_slot(source, {false, 0, -1, -1});
        won = is_slot(target, {false, 0, -1, -1}) && source != -1 && is_writable(target) &&
              states.enqueue(kWhole, target);
        if (won) {
          states.staged[target] = has_source && is_writable(source) ? states.records[source] : StateRecord{};
          states.writers[target].item = int32_t(item);
        }
      }
      if (squad_sum(won) == 0 || !in_range(source, states.num_slots)) continue;
      for (int64_t index = Team::lane(); index < states.num_sources; index += Team::kLanes)
        states.sums_of(kWhole, target)[index] = states.digests_of(source)[index];
    }
    Team::sync();
    for (int64_t nth = squad(); nth < states.control->queued[kWhole]; nth += num_squads()) {
      const int64_t target = states.queued(kWhole, nth);
      if (Team::lane() == 0) states.records[target] = states.staged[target];
      for (int64_t index = Team::lane(); index < states.num_sources; index += Team::kLanes) {
        states.digests_of(target)[index] = states.sums_of(kWhole, target)[index];
        states.sums_of(kWhole, target)[index] = 0;
      }
    }
    Team::sync();
    if (Team::member() == 0) states.control->queued[kWhole] = 0;
    // A target that is named twice gets one of its sources' records, and the engine may have kept the other's
    // bytes.
    for (int64_t item = Team::member(); item < length; item += Team::size()) {
      const int64_t source = at(slots, item), target = at(targets, item);
      if (source == -1 || !is_writable(target) || source == at(slots, states.writers[target].item)) continue;
      states.records[target].tainted = true;
      states.report({false, 0, -1, target}, finding(kCollision, -1, -1));
    }
  }
};

}  // namespace kvcanary::regions
