// The StateGuard's entry points.
#include "common/region.h"
#include "kvcanary/state_guard.h"
#include "regions/handle.h"
#include "regions/passes.h"
#include "regions/states_close.h"
#include "regions/states_hash.h"
#include "regions/states_open.h"

namespace kvcanary {

using namespace regions;
using guard::require_between;

struct StateGuard : Handle {
  static constexpr int64_t kMaxSlots = 1 << 22, kMaxTreeTokens = 1 << 14, kLogCapacity = 1024;

  StateTables tables = {};
  std::vector<StateSource> sources;
  std::vector<int64_t> first_sample_chunks = {0}, first_chunks = {0}, reserved;

  StateGuard(const StateGuardConfig& config, Blocks memory) : Handle{memory} {
    require_between("the number of sources", config.num_sources, 1, kMaxGuardSources);
    require_between("scrub_period", config.scrub_period, 1, INT32_MAX);
    tables.period = config.scrub_period;
    tables.num_sources = config.num_sources;
    tables.num_slots = source_at(config.sources, 0).num_pages;
    require_between("the number of slots", tables.num_slots, 1, kMaxSlots);
    for (int64_t index = 0; index < config.num_sources; ++index)
      add_source(index, source_at(config.sources, index));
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

  void on_batch(auto backend, StateCall call, const Batch& given, const Indices& slots,
                uint8_t* damaged) const {
    Batch batch = upgraded(given);
    batch.table_width = batch.window_map_size = 0;
    batch.ring_starts = {};
    batch.positions = batch.slots = batch.tokens;  // which no pass reads
    batch = guard::validated(batch, tables.control, false, true);
    require_between("the number of requests", batch.num_requests, 0, kMaxStateRequests);
    if (batch.parents.data)
      require_between("the number of tokens with parents", batch.num_tokens, 0, kMaxTreeTokens);
    const bool verifies = call == StateCall::kVerify;
    guard::validate(verifies ? "reads" : "writes", slots,
                    (verifies ? batch.num_requests : batch.num_tokens) > 0);
    const Region output("damaged", damaged, 1, verifies ? batch.num_requests : 0);
    launch(backend, {tables, call, batch, slots, {}, batch.num_requests, damaged});
  }

  void on_list(auto backend, StateCall call, const Indices& slots, const Indices& targets,
               int64_t count) const {
    require_between("count", count, 0, kMaxSlots);
    guard::validate("slots", slots, count > 0);
    guard::validate("target", targets, count > 0 && call == StateCall::kCopy);
    launch(backend, {tables, call, {}, slots, targets, count, nullptr});
  }

  void launch(auto backend, const StatePass& pass) const {
    run_team(backend, OpenStates{pass});
    if (pass.call != StateCall::kFree && pass.call != StateCall::kCopy) {
      // Only the device knows which slots are checkpoints, so there are squads enough for all to be.
      const HashStates hash = {pass};
      const int64_t most = pass.call == StateCall::kRecord
                               ? pass.batch.num_tokens * first_sample_chunks.back()
                               : pass.length * first_chunks.back();
      run_items(backend, hash, hash.history_items() + most, &tables.ledger.device->counters.bytes_checked);
    }
    run_team(backend, CloseStates{pass});
  }
};

namespace {

Status on_list(StateGuard* guard, const Device& device, StateCall call, const Indices& slots, int64_t count,
               const Indices& targets = {}) {
  return run(guard, device, [&](auto backend) { guard->on_list(backend, call, slots, targets, count); });
}

}  // namespace

Status state_guard_sizes(const StateGuardConfig& config, int64_t* state_bytes, int64_t* log_bytes) {
  return measure<StateGuard>(config, state_bytes, log_bytes);
}

Status state_guard_create(const StateGuardConfig& config, void* state, void* log, const Device& device,
                          StateGuard** guard) {
  return create(config, state, log, device, guard);
}

void state_guard_destroy(StateGuard* guard) { delete guard; }

Status state_guard_verify(StateGuard* guard, const Batch& batch, const Indices& reads, uint8_t* damaged,
                          const Device& device) {
  return run(guard, device,
             [&](auto backend) { guard->on_batch(backend, StateCall::kVerify, batch, reads, damaged); });
}

Status state_guard_record(StateGuard* guard, const Batch& batch, const Indices& writes,
                          const Device& device) {
  return run(guard, device,
             [&](auto backend) { guard->on_batch(backend, StateCall::kRecord, batch, writes, nullptr); });
}

Status state_guard_checkpoint(StateGuard* guard, const Indices& slots, int64_t count, const Device& device) {
  return on_list(guard, device, StateCall::kCheckpoint, slots, count);
}

Status state_guard_audit_slots(StateGuard* guard, const Indices& slots, int64_t count, const Device& device) {
  return on_list(guard, device, StateCall::kAudit, slots, count);
}

Status state_guard_free_slots(StateGuard* guard, const Indices& slots, int64_t count, const Device& device) {
  return on_list(guard, device, StateCall::kFree, slots, count);
}

Status state_guard_copy_slots(StateGuard* guard, const Indices& source, const Indices& target, int64_t count,
                              const Device& device) {
  return on_list(guard, device, StateCall::kCopy, source, count, target);
}

Status state_guard_next_violation(StateGuard* guard, Violation* violation, uint64_t* source_bits) {
  return next_violation(guard, violation, source_bits);
}

Status state_guard_stats(const StateGuard* guard, RegionStats* stats) { return read_stats(guard, stats); }

}  // namespace kvcanary
