// What only a C++ caller can get wrong or rely on.
#include <cstddef>
#include <cstring>
#include <initializer_list>

#include "check.h"

using namespace kvcanary;

namespace {

bool refused(Status status, const char* words, Status expected = Status::kInvalidArgument) {
  return status == expected && std::strstr(last_error(), words);
}

struct Canary {
  int64_t records[3][4] = {}, ring[4][kViolationFields] = {}, slots_run = 0, kernels_run = 0;
  int32_t ring_index = 0, one = 1;
  int64_t offsets[2] = {0, 2}, seed = -1, tokens[2] = {101, 7}, positions[2] = {0, 1}, slots[2] = {1, 2};
  CanaryContext context = {.records = records,
                           .num_slots = 3,
                           .violation_ring = ring[0],
                           .ring_capacity = 4,
                           .violation_write_index = &ring_index,
                           .slot_run_counter = &slots_run,
                           .kernel_run_counter = &kernels_run};
  WriteParams write = {.request_capacity = 1,
                       .offsets = offsets,
                       .seed_slots = &seed,
                       .num_requests = &one,
                       .num_tokens = 2,
                       .tokens = tokens,
                       .positions = positions,
                       .slots = slots};
};

// One at a time: they share their memory.
Guard* tiny_guard() {
  alignas(64) static char state[1 << 16], log[1 << 12];
  static const char cache[4] = {};
  const Source source = {.data = cache, .num_pages = 4, .page_stride = 1};
  Guard* guard;
  CHECK_OK(guard_create({.sources = &source, .num_sources = 1, .log_capacity = 4}, state, log, {}, &guard));
  return guard;
}

void an_older_callers_shorter_struct_takes_the_defaults() {
  Canary canary;
  canary.write.struct_size = offsetof(WriteParams, window_map);
  std::memset(&canary.write.window_map, 0xFF, sizeof(WriteParams) - canary.write.struct_size);
  CHECK_OK(canary_write(canary.context, canary.write, {}));
  CHECK(uint64_t(canary.records[1][2]) == 0xde7fae23a9a1b716 &&
        uint64_t(canary.records[2][2]) == 0x542fe5061275a6ab);
}

void a_newer_callers_longer_struct_is_refused() {
  Canary canary;
  canary.write.struct_size += 8;
  CHECK(refused(canary_write(canary.context, canary.write, {}), "struct_size"));
  CHECK(canary.kernels_run == 0);
}

void a_result_fills_only_the_callers_struct() {
  Guard* guard = tiny_guard();
  CHECK_OK(guard_verify(guard, {}, {}));
  GuardStats stats = {.struct_size = offsetof(GuardStats, slots_recorded), .slots_recorded = -1};
  CHECK_OK(guard_stats(guard, &stats));
  CHECK(stats.steps == 1 && stats.slots_recorded == -1);
  CHECK(refused(guard_verify(guard, {}, {.kind = DeviceKind::kCuda}), "created on"));
  CHECK(refused(guard_verify(guard, {.num_requests = 1}, {}), "prefix_lens"));
  guard_destroy(guard);
}

void a_cleared_struct_is_refused_and_loses_nothing() {
  Guard* guard = tiny_guard();
  const int64_t wild = 9;
  CHECK_OK(guard_free_slots(guard, {.indices = {&wild}, .count = 1}, {}));
  for (uint64_t size : {0, 8, 1024}) {
    Violation violation = {.struct_size = size};
    GuardStats stats = {.struct_size = size};
    CHECK(refused(guard_next_violation(guard, &violation, nullptr), "struct_size"));
    CHECK(refused(guard_stats(guard, &stats), "struct_size"));
    CHECK(refused(guard_verify(guard, {.struct_size = size}, {}), "struct_size"));
  }
  Violation violation;
  CHECK_OK(guard_next_violation(guard, &violation, nullptr));
  CHECK(violation.reasons == kRange && violation.found == wild);
  guard_destroy(guard);
}

void a_step_gives_its_verdict_in_order() {
  Guard* guard = tiny_guard();
  const int64_t page = 2, length = 1, id = 77;
  const Batch batch = {.num_requests = 1,
                       .table_width = 1,
                       .block_table = {&page},
                       .prefix_lens = {&length},
                       .request_ids = {&id}};
  Step* step;
  Verdict verdict;
  CHECK_OK(guard_step_begin(guard, batch, nullptr, {}, &step));
  CHECK(refused(guard_step_verdict(step, &verdict), "not ended", Status::kOutOfOrder));
  CHECK(refused(guard_verify(guard, batch, {}), "middle of a step", Status::kOutOfOrder));
  CHECK_OK(guard_step_end(step, true, {}));
  CHECK(refused(guard_step_end(step, true, {}), "ended already", Status::kOutOfOrder));
  CHECK_OK(guard_step_done(step, {}));
  CHECK_OK(guard_step_verdict(step, &verdict));
  CHECK(verdict.step == 1 && !verdict.ok && verdict.num_requests == 1 && verdict.num_pages == 1);
  CHECK(verdict.requests[0].request == id && verdict.requests[0].position == 0 && verdict.pages[0] == page);
  guard_step_release(step);
  guard_destroy(guard);
}

void null_arguments_are_refused() {
  CHECK(refused(guard_step_end(nullptr, true, {}), "null"));
  CHECK(refused(guard_step_begin(nullptr, {}, nullptr, {}, nullptr), "null"));
  int64_t bytes;
  CHECK(refused(canary_write({}, {}, {}), "null"));
  CHECK(refused(canary_verify({}, {}, {}), "null"));
  CHECK(refused(guard_sizes({.num_sources = 1}, &bytes, &bytes), "null"));
  CHECK(refused(guard_record(nullptr, {}, {}), "null"));
  CHECK(refused(guard_next_violation(nullptr, nullptr, nullptr), "null"));
}

void a_cpu_only_build_names_the_cause() {
  if (*cuda_version()) return;
  Canary canary;
  CHECK(refused(canary_write(canary.context, canary.write, {.kind = DeviceKind::kCuda}), "without nvcc",
                Status::kUnavailable));
}

}  // namespace

int main() {
  an_older_callers_shorter_struct_takes_the_defaults();
  a_newer_callers_longer_struct_is_refused();
  a_result_fills_only_the_callers_struct();
  a_cleared_struct_is_refused_and_loses_nothing();
  a_step_gives_its_verdict_in_order();
  null_arguments_are_refused();
  a_cpu_only_build_names_the_cause();
}
