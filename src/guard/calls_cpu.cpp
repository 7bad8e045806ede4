// The CPU back end: the same rules as a GPU's kernels, in loops.
#include "guard/handle.h"
#include "guard/padding.h"
#include "guard/passes_cpu.h"
#include "guard/slot_calls.h"

namespace kvcanary::guard {
namespace {

void read_request(const State& state, const Call& call, int32_t request) {
  const Batch& batch = call.batch;
  const Span span = span_of(state, batch, request);
  check_span(state, call, span);
  for (bool at_start : {true, false}) sample_end(state, call, span, at_start);
  const bool audited = call.audits(request), hashes = hashes_reads(state, call);
  bool chained = false, run_has_turn = false;
  uint64_t prev = 0;
  uint32_t run_turn = 0;
  for (int32_t position = span.first; position < span.end; ++position) {
    const int32_t slot = locate(state, batch, span, position).slot;
    const SlotRecord record = state.record(std::max(slot, 0));
    const bool written = is_replaced(state, call, slot);
    const bool sound = chained && slot >= 0 && !written &&
                       continues_chain(record, position, believed_token(batch, span, position), prev);
    if (!sound && position > span.first) check_position(state, call, request, position);
    chained = slot >= 0, prev = record.next();

    run_has_turn &= position % kRunLength != 0;
    if (!hashes || slot < 0 || !record.exists() || (written && is_overwritten(state, call, slot))) continue;
    Read read = {slot, atomic_load(state.scrub + slot)};
    if (!run_has_turn) run_turn = turn_in(state, call, ScrubState::unpack(read.before), slot);
    run_has_turn = true;
    const uint64_t visits = state.visits ? atomic_load(state.visits + state.page_of(slot)) : 0;
    start_read(state, call, read, record.position, visits, run_turn, audited);
    if (!finish_read(state, call, read, request, audited)) continue;
    for (int index = 0; index < kRotations; ++index) {
      if (read.turn.bundles[index] == kNoBundle) continue;
      put_sample(state, state.schedule.rotations[index],
                 atomic_add(&state.control->progress.sampled[index], 1),
                 {slot, request, read.turn.bundles[index], false});
    }
  }
}

void check_records(Cpu cpu, const State& state, const Call& call) {
  const Batch& batch = call.batch;
  if (call.reads()) {
    const int64_t grain = kPassGrain / std::max<int64_t>(batch.table_width * state.page_size.value, 1);
    parallel_for(cpu, batch.num_requests, grain, [&](int64_t begin, int64_t end) {
      for (int64_t request = begin; request < end; ++request) read_request(state, call, int32_t(request));
    });
  }
  if (!call.writes()) return;
  for (int64_t request = 0; request < batch.num_requests; ++request) {
    check_query(state, call, request);
    link_unless_follower(state, call, request);
  }
  if (state.control->progress.has_followers) link_followers(state, call);
  for (int64_t index = 0; index < batch.num_tokens; ++index) check_token(state, call, index);
}

// Up to kCpuTile samples of one bundle. What is suspect after them joins the queue.
void hash_sample_tile(const State& state, const Call& call, const Rotation& rotation, const Sample* samples,
                      int count) {
  int64_t slots[kCpuTile], bytes = 0;
  bool intact[kCpuTile];
  for (int i = 0; i < count; ++i) slots[i] = samples[i].slot, intact[i] = true;
  for (uint32_t nth = 0; nth < rotation.bundle_size; ++nth) {
    const int source = rotation.source_in(samples[0].bundle, nth);
    if (source < 0) break;
    const TileDigests found = digest_slots(state.sources.items[source], slots, count, false);
    bytes += int64_t{count} * state.sources.items[source].bytes;
    for (int i = 0; i < count; ++i) {
      intact[i] &= check_sampled_row(state, rotation, samples[i], source,
                                     state.digests.stored(slots[i], source), found[i].digest);
    }
  }
  atomic_add(&state.control->tally.bytes_sampled, bytes);
  for (int i = 0; i < count; ++i) {
    const Neighbours suspects = intact[i] ? Neighbours{0, 0} : suspects_of(state, call, samples[i]);
    for (int32_t slot = suspects.begin; slot < suspects.end; ++slot) {
      if (claim_suspect(state, call, samples[i], slot)) append_to_queue(state, slot, samples[i].request);
    }
  }
}

void hash_samples(Cpu cpu, const State& state, const Call& call, int index) {
  const Rotation& rotation = state.schedule.rotations[index];
  const int64_t count = count_samples(state, index);
  std::sort(rotation.samples, rotation.samples + count);
  parallel_for(cpu, count, hash_grain(state.sources) * rotation.num_bundles, [&](int64_t next, int64_t end) {
    while (next < end) {
      Sample tile[kCpuTile] = {Sample::unpack(rotation.samples[next++])};
      int size = 1;
      while (size < kCpuTile && next < end && Sample::unpack(rotation.samples[next]).bundle == tile[0].bundle)
        tile[size++] = Sample::unpack(rotation.samples[next++]);
      hash_sample_tile(state, call, rotation, tile, size);
    }
  });
}

struct CpuStep : Step {
  std::unique_ptr<MailboxHeader[]> memory;
};

}  // namespace

void open_call(Cpu, const State& state, const Call& given) {
  Call call = given;
  number_call(state, call);
  call.offsets_in_order = true;
  for (int64_t request = 0; tokens_to_stamp(call) > 0 && request < call.batch.num_requests; ++request)
    call.offsets_in_order &= !query_of(call.batch, request).problem.reasons;
  Control& control = *state.control;
  control.replaced = {};
  for (int64_t token = 0; token < tokens_to_stamp(call); ++token)
    stamp_writer(state, call, token, control.replaced, control.progress.queued);
  control.call = call;
}

void hash_and_close(Cpu cpu, const State& state, int64_t max_slots) {
  const Call& call = state.control->call;
  for (int index = 0; index < kRotations; ++index) hash_samples(cpu, state, call, index);
  call.writes() ? run_job<true>(cpu, state, max_slots, HashQueued{})
                : run_job(cpu, state, max_slots, HashQueued{});
  close_call(state, call);
}

void run_batch(Cpu cpu, Guard& guard, const Call& call, Halves halves) {
  const State& state = guard.state;
  if (halves & kRecords) {
    open_call(cpu, state, call);
    check_records(cpu, state, state.control->call);
  }
  if (!(halves & kBytesAfter)) return;
  if (guard.check_padding && call.is_step()) run_job<true>(cpu, state, 0, ScanPadding{});
  hash_and_close(cpu, state, state.num_slots);
}

std::unique_ptr<Step> new_step(Cpu, Guard&, uint64_t entries, bool) {
  auto step = std::make_unique<CpuStep>();
  const uint64_t bytes = mailbox_bytes(entries);
  step->memory = std::make_unique<MailboxHeader[]>(bytes / sizeof(MailboxHeader));
  step->call.mailbox = mailbox_in(step->memory.get(), bytes, false);
  return step;
}

void zero(Cpu, void* memory, int64_t bytes) { std::memset(memory, 0, bytes); }

void upload(Cpu, const void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memcpy(const_cast<void*>(target), source, bytes);
}

void connect(Cpu, Guard&) {}

template struct SlotCalls<Cpu>;

}  // namespace kvcanary::guard
