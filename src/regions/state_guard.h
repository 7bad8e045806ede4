// What a StateGuard* points to, and the launches of a call.
#pragma once

#include "kvcanary/state_guard.h"
#include "regions/handle.h"
#include "regions/passes.h"
#include "regions/states_close.h"
#include "regions/states_hash.h"
#include "regions/states_open.h"

namespace kvcanary::regions {

using guard::require_between;

struct StatePool : Handle {
  static constexpr int64_t kMaxSlots = 1 << 22, kMaxTreeTokens = 1 << 14, kLogCapacity = 1024;

  StateTables tables = {};
  std::vector<StateSource> sources;
  std::vector<int64_t> first_sample_chunks = {0}, first_chunks = {0}, reserved;

  StatePool(const StateGuardConfig& config, Blocks memory) : Handle{memory} {
    require_between("the number of sources", config.num_sources, 1, kMaxGuardSources);
    require_between("scrub_period", config.scrub_period, 1, INT32_MAX);
    tables.period = config.scrub_period;
    tables.num_sources = config.num_sources;
    tables.num_slots = source_at(config.sources, 0).num_pages;
    require_between("the number of slots", tables.num_slots, 1, kMaxSlots);
    for (int64_t index = 0; index < config.num_sources; ++index)
      add_source(index, source_at(config.sources, index));
    tables.chunks_per_sample = first_sample_chunks.back();
    tables.chunks_per_slot = first_chunks.back();
    require_between("num_reserved_slots", config.num_reserved_slots, 0,
                    config.reserved_slots ? kMaxSlots : 0);
    reserved.assign(config.reserved_slots, config.reserved_slots + config.num_reserved_slots);
    for (int64_t slot : reserved) require_between("reserved_slots", slot, 0, tables.num_slots - 1);
    carve();
  }

  void add_source(int64_t index, const Source& given) {
    KVC_REQUIRE(given.num_pages == tables.num_slots, "source %" PRId64 ": expected source 0's num_pages",
                index);
    const StateSource& source = sources.emplace_back(StateSource{view_of_page(given), given.page_stride});
    require_between("a source's bytes for each slot", source.view.bytes, 1, kMaxSlotBytes);
    tables.bytes_per_slot += source.view.bytes;
    first_chunks.push_back(first_chunks.back() + ceil_div(source.view.bytes, kChunkBytes));
    // Turn 0 has the most pieces.
    first_sample_chunks.push_back(first_sample_chunks.back() +
                                  ceil_div(source.sample(tables.period, 0).count, kChunkPieces));
  }

  void carve() {
    guard::Carver& device = blocks.device;
    const int64_t slots = tables.num_slots, words = ceil_div<int64_t>(tables.num_sources, 64);
    tables.ledger = blocks.take_ledger(kLogCapacity, words);
    tables.control = device.take<StateControl>(1);
    tables.sources = device.take<StateSource>(sources.size());
    tables.first_sample_chunks = device.take<int64_t>(first_sample_chunks.size());
    tables.first_chunks = device.take<int64_t>(first_chunks.size());
    tables.readers = device.take<Reader>(kMaxStateRequests);
    tables.records = device.take<StateRecord>(slots);
    tables.staged = device.take<StateRecord>(slots);
    tables.writers = device.take<Writer>(slots);
    tables.digests = device.take<uint64_t>(slots * tables.num_sources);
    tables.queued_in = device.take<uint64_t>(kHashings * slots);
    tables.queues = device.take<int32_t>(kHashings * slots);
    tables.sums = device.take<uint64_t>(kHashings * slots * tables.num_sources);
    tables.differing = device.take<uint64_t>(kHashings * slots * words);
  }

  void initialise(auto backend) const {
    fill(backend, tables.sources, sources);
    fill(backend, tables.first_sample_chunks, first_sample_chunks);
    fill(backend, tables.first_chunks, first_chunks);
    std::vector<StateRecord> records(tables.num_slots);
    for (int64_t slot : reserved) records[slot].holds = Holds::kReserved;
    fill(backend, tables.records, records);
  }

  StatePass on_batch(StateCall call, const Batch& given, const Slots& slots) const {
    Batch batch = upgraded(given);
    batch.table_width = batch.window_map_size = 0;
    batch.ring_starts = {};
    batch.positions = batch.slots = batch.tokens;  // which no pass reads
    batch = guard::validated(batch, tables.control, false, true);
    require_between("the number of requests", batch.num_requests, 0, kMaxStateRequests);
    if (batch.parents.data)
      require_between("the number of tokens with parents", batch.num_tokens, 0, kMaxTreeTokens);
    const bool verifies = call == StateCall::kVerify;
    guard::validate(verifies ? "reads" : "writes", slots.list,
                    (verifies ? batch.num_requests : batch.num_tokens) > 0);
    return {tables, call, batch, slots, {}, batch.num_requests, nullptr, nullptr};
  }

  StatePass on_list(StateCall call, const Slots& slots, const Slots& targets, int64_t count) const {
    require_between("count", count, 0, kMaxSlots);
    guard::validate("slots", slots.list, count > 0);
    guard::validate("target", targets.list, count > 0 && call == StateCall::kCopy);
    return {tables, call, {}, slots, targets, count, nullptr, nullptr};
  }
};

template <class Pass>
Several<Pass> as(const Several<StatePass>& given) {
  Several<Pass> several = {{}, given.count};
  for (int nth = 0; nth < given.count; ++nth) several.passes[nth] = {given.passes[nth]};
  return several;
}

// The same call on each of some StateGuards.
void launch_states(auto backend, const Several<StatePass>& several) {
  run_teams(backend, as<OpenStates>(several));
  if (const StateCall call = several.passes[0].call; call != StateCall::kFree && call != StateCall::kCopy)
    run_all_items(backend, as<HashStates>(several));
  run_teams(backend, as<CloseStates>(several));
}

}  // namespace kvcanary::regions

struct kvcanary::StateGuard : regions::StatePool {
  using StatePool::StatePool;
};
