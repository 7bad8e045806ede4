#include "hostile.h"

using namespace kvcanary;

void write_and_verify(Hostile& input) {
  const int64_t slots = input.below(50), stride = 32 + 8 * input.below(3), ring = input.below(9);
  std::vector<Source> sources(input.below(7));
  for (Source& source : sources) source = input.source(input.below(30), 1 + input.below(4));
  const auto count = int32_t(sources.size());
  CanaryContext context = {.records = input.buffer<char>(slots * stride),
                           .num_slots = slots,
                           .record_stride = stride,
                           .violation_ring = input.buffer<int64_t>(ring * kViolationFields),
                           .ring_capacity = ring,
                           .violation_write_index = input.counting<int32_t>(1),
                           .slot_run_counter = input.counting(1),
                           .kernel_run_counter = input.buffer<int64_t>(1),
                           .enable_chain_position_assert = input.counting<int32_t>(1, 1),
                           .sources = sources.data(),
                           .num_sources = count,
                           .hash_mode = HashMode(input.below(3)),
                           .scratch = input.buffer<char>(canary_scratch_bytes(count))};

  const int64_t requests = input.below(5), length = input.size(12, 1100), tokens = requests * length,
                map_size = input.below(60);
  const bool assert_inputs = input.below(2);
  WriteParams write = {.request_capacity = requests,
                       .offsets = input.counting(requests + 1, 0, length),
                       .seed_slots = input.counting(requests, -1),
                       .num_requests = input.counting<int32_t>(1, requests),
                       .num_tokens = tokens,
                       .tokens = input.counting(tokens),
                       .positions = input.counting(tokens),
                       .slots = input.counting(tokens, 1),
                       .expected_tokens = assert_inputs ? input.counting(tokens) : nullptr,
                       .expected_positions = assert_inputs ? input.counting(tokens) : nullptr,
                       .window_map = input.below(2) ? input.counting(map_size) : nullptr,
                       .window_map_size = map_size};
  const bool bad_context = input.break_one(
      context, {&CanaryContext::num_slots, &CanaryContext::record_stride, &CanaryContext::ring_capacity});
  const bool bad_write = input.break_one(
      write, {&WriteParams::request_capacity, &WriteParams::num_tokens, &WriteParams::window_map_size});
  CHECK_REFUSED_IF(bad_context || bad_write, canary_write(context, write, input.cpu()));

  VerifyParams verify = input.verify_plan();
  if (input.below(2))
    verify.scrub_visits = input.counting<int32_t>(slots, 0, 0), verify.scrub_period = 1 + input.below(4);
  const bool bad_verify = input.break_one(verify, {&VerifyParams::capacity, &VerifyParams::scrub_period});
  CHECK_REFUSED_IF(bad_context || bad_verify, canary_verify(context, verify, input.cpu()));
  CHECK(*context.kernel_run_counter == (bad_context ? 0 : 2 - bad_write - bad_verify));
}

void plan_and_scatter(Hostile& input) {
  const int64_t batch = input.below(6), rows = input.below(7), columns = input.below(12),
                capacity = input.size(50, 70000), requests = batch + input.below(3),
                map_size = input.below(70);
  const RequestTable<int32_t> token_table = input.table(rows, columns),
                              slot_table = input.table(rows, columns);
  ScatterTokensParams scatter = {.tokens = input.counting(batch * 5),
                                 .num_tokens = batch * 5,
                                 .batch_size = batch,
                                 .offsets = input.counting(batch + 1, 0, 5),
                                 .request_rows = input.counting(batch),
                                 .token_table = token_table};
  const bool bad_scatter =
      input.break_one(scatter, {&ScatterTokensParams::num_tokens, &ScatterTokensParams::batch_size});
  CHECK_REFUSED_IF(bad_scatter, canary_scatter_tokens(scatter, input.cpu()));

  PlanParams plan = {.batch_size = batch,
                     .request_rows = input.counting(batch),
                     .prefix_lens = input.counting(batch, capacity > 50 ? 17000 : 3),
                     .extend_lens = input.counting(batch),
                     .token_table_lens = input.below(2) ? input.counting(batch, 4) : nullptr,
                     .slot_table = {slot_table.data, rows, columns, slot_table.row_stride},
                     .token_table = {token_table.data, rows, columns, token_table.row_stride},
                     .token_offset = input.spoil(0),
                     .window = input.spoil(input.below(2) * 4),
                     .window_map = input.below(4) ? input.counting(map_size) : nullptr,
                     .window_map_size = map_size,
                     .verify_capacity = capacity,
                     .slots = input.buffer<int64_t>(capacity),
                     .expected_tokens = input.buffer<int64_t>(capacity),
                     .expected_positions = input.buffer<int64_t>(capacity),
                     .previous_slots = input.buffer<int64_t>(capacity),
                     .num_valid = input.buffer<int32_t>(1),
                     .enable = input.buffer<int32_t>(1),
                     .request_capacity = requests,
                     .offsets = input.buffer<int64_t>(requests + 1),
                     .seed_slots = input.buffer<int64_t>(requests),
                     .num_requests = input.buffer<int32_t>(1)};
  input.break_one(plan, {&PlanParams::batch_size, &PlanParams::window_map_size, &PlanParams::verify_capacity,
                         &PlanParams::request_capacity});
  CHECK_SURVIVES(canary_plan(plan, input.cpu()));
  CHECK(0 <= *plan.num_valid && *plan.num_valid <= capacity);
}

// The runs are the caller's own work and hold pointers, so only the slots in them are hostile.
void sweep_plan(Hostile& input) {
  std::vector<SweepRun> runs(input.below(6));
  int64_t entries = 0;
  for (SweepRun& run : runs) {
    const int64_t length = 1 + input.size(9, 66000);
    run = {entries, input.below(100), input.counting(length), input.below(2) ? input.counting(1) : nullptr};
    entries += length;
  }
  SweepParams sweep = {.runs = runs.data(),
                       .num_runs = int64_t(runs.size()),
                       .num_entries = entries,
                       .slots = input.buffer<int64_t>(entries),
                       .expected_positions = input.buffer<int64_t>(entries),
                       .previous_slots = input.buffer<int64_t>(entries)};
  const bool bad_sweep = input.break_one(sweep, {&SweepParams::num_runs, &SweepParams::num_entries});
  CHECK_REFUSED_IF(bad_sweep, canary_expand_runs(sweep, input.cpu()));
  const int64_t map_size = input.below(9);
  MapSlotsParams map = {.slots = sweep.slots,
                        .count = entries,
                        .window_map = input.counting(map_size),
                        .window_map_size = map_size};
  const bool bad_map = input.break_one(map, {&MapSlotsParams::count, &MapSlotsParams::window_map_size});
  CHECK_REFUSED_IF(bad_map, canary_map_slots(map, input.cpu()));
}
