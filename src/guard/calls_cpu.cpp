#include "guard/passes_cpu.h"
#include "guard/slot_calls.h"
#include "guard/write_rules.h"

namespace kvcanary::guard {
namespace {

void open_with_writers(Cpu cpu, const State& state, const Batch& batch) {
  run_pass<Role::kOpen>(cpu, state, batch.num_tokens, [&](const State&, int64_t token) {
    stamp_writer(state, batch, state.control->call, token);
  });
}

// One thread needs no screen: the rules run once, and claim what they pass.
void verify_request(const State& state, const Batch& batch, int64_t row, Hashing hashing) {
  const uint64_t call = state.control->call;
  const Span span = span_of(state, batch, row);
  count_request(state, batch, span, hashing != Hashing::kAll);
  check_span(state, batch, span);
  for (int32_t position = span.first, slot = -1; position < span.end; ++position) {
    slot = check_position(state, batch, span, position, slot);
    if (slot < 0 || hashing == Hashing::kNone) continue;
    const bool wanted =
        hashing == Hashing::kAll ||
        is_due(state, state.due[slot], visit_page(state, call, slot, atomic_load(state.clock_of(slot))));
    if (wanted && state.records[slot].position >= kLowestPosition) claim(state, call, slot, row);
  }
}

void record_chain(const State& state, const Batch& batch, int64_t row) {
  const Query query = query_of(batch, row);
  if (query.begin == query.end) return;
  const auto walk = [&](uint64_t& running, int64_t owner, int32_t end, bool store = false) {
    const bool all = chains_unstored_tokens(state, batch, owner, end);
    for (int32_t index = query_of(batch, owner).begin; index < end; ++index) {
      const NewToken token = new_token(state, batch, state.control->call, index);
      if (store && token.target) store_link(token, running);
      if (token.live || all) running = link(running, token.token, token.position);
    }
  };
  const uint64_t first = first_prev(state, batch, row, walk);
  const int32_t branch = first_branch(batch, query);
  if (uint64_t running = first; branch > query.begin) walk(running, row, branch, true);
  for (int32_t index = branch; index < query.end; ++index) {
    const NewToken token = new_token(state, batch, state.control->call, index);
    if (token.target) store_link(token, prev_in_tree(state, batch, parent_of(batch, query, index), first));
  }
}

}  // namespace

void verify(Cpu cpu, const State& state, const Batch& batch, Hashing hashing) {
  open_with_writers(cpu, state, batch);
  state.control->counters.steps += hashing != Hashing::kAll;
  state.end_call();
  const int64_t grain = kPassGrain / std::max<int64_t>(batch.table_width * state.page_size.value, 1);
  parallel_for(cpu, batch.num_requests, grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) verify_request(state, batch, row, hashing);
  });
  run_job(cpu, state, state.num_slots, CompareQueuedBytes{&batch, hashing == Hashing::kDue});
}

void record(Cpu cpu, const State& state, const Batch& batch) {
  open_with_writers(cpu, state, batch);
  state.end_call();
  for (int64_t row = 0; row < batch.num_requests; ++row) {
    check_query(state, batch, row);
    record_chain(state, batch, row);
  }
  for (int64_t index = 0; index < batch.num_tokens; ++index)
    state.control->counters.slots_recorded += check_token(state, batch, index);
  run_job(cpu, state, batch.num_tokens, StoreDigests{batch});
}

void zero(Cpu, void* memory, int64_t bytes) { std::memset(memory, 0, bytes); }

void upload(Cpu, const void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memcpy(const_cast<void*>(target), source, bytes);
}

void check_log_memory(Cpu, void*) {}

template struct SlotCalls<Cpu>;

}  // namespace kvcanary::guard
