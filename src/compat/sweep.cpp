#include "compat/sweep.h"

#include "common/parallel.h"
#include "common/region.h"

namespace kvcanary {
namespace {

constexpr int64_t kGrain = 1 << 16;

void validate(const SweepParams& params) {
  KVC_REQUIRE(params.num_runs > 0 || params.num_entries == 0, "runs: expected at least one, got none");
  constexpr int64_t kRunWords = sizeof(SweepRun) / 8;
  expect_apart({{"runs", params.runs, 8, kRunWords, params.num_runs, kRunWords}},
               {{"slots", params.slots, 8, params.num_entries},
                {"expected_positions", params.expected_positions, 8, params.num_entries},
                {"previous_slots", params.previous_slots, 8, params.num_entries}});
}

void expand_runs(Cpu cpu, const SweepParams& shared) {
  parallel_for(cpu, shared.num_entries, kGrain, [&](int64_t entry, int64_t end) {
    const SweepParams params = shared;  // a copy that no store can change stays in registers
    for (int64_t index = run_of(params, entry); entry < end; ++index) {
      const SweepRun run = params.runs[index];
      const int64_t stop =
          index + 1 < params.num_runs ? std::min(params.runs[index + 1].first_entry, end) : end;
      for (; entry < stop; ++entry) store_sweep_entry(params, run, entry);
    }
  });
}

void map_slots(Cpu cpu, const MapSlotsParams& params) {
  parallel_for(cpu, params.count, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) map_slot(params, index);
  });
}

}  // namespace

Status canary_expand_runs(const SweepParams& given, const Device& device) {
  return at_boundary([&] {
    const SweepParams params = upgraded(given);
    validate(params);
    dispatch(device, [&](auto backend) { expand_runs(backend, params); });
  });
}

Status canary_map_slots(const MapSlotsParams& given, const Device& device) {
  return at_boundary([&] {
    const MapSlotsParams params = upgraded(given);
    Region("slots", params.slots, 8, params.count)
        .expect_apart_from({"window_map", params.window_map, 8, params.window_map_size});
    dispatch(device, [&](auto backend) { map_slots(backend, params); });
  });
}

}  // namespace kvcanary
