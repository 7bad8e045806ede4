// Runs passes and hashing jobs on the CPU.
#pragma once

#include "common/parallel.h"
#include "digest/hash_cpu.h"
#include "guard/evidence.h"

namespace kvcanary::guard {

constexpr int64_t kPassGrain = 4096;

// Calls `pass(state, i)` for each i in [0, count).
template <class Pass>
void run_pass(Cpu cpu, const State& state, int64_t count, const Pass& pass) {
  parallel_for(cpu, count, kPassGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) pass(state, i);
  });
}

template <class Body>
void run_team(Cpu, const State& state, const Body& body) {
  body(state);
}

// The number bounds the job's count, for a back end that cannot read it. kScan looks for NaN and Inf too.
template <bool kScan = false, class Job>
void run_job(Cpu cpu, const State& state, int64_t, const Job& job) {
  const Call& call = state.control->call;
  const auto process = [&](CpuTile& tile) {
    uint64_t words[kCpuTile][kMaxEvidenceWords];
    Subject subjects[kCpuTile];
    for (int i = 0; i < tile.count; ++i) {
      subjects[i] = job.subject(state, call, tile.item[i]);
      Evidence(state, words[i]).start(job.facts(state, call, subjects[i]), subjects[i].item);
    }
    tile.hash(state.sources, kScan, [&](int i, int source, RowDigest found) {
      job.visit(state, tile.slot[i], source, found, Evidence(state, words[i]));
    });
    for (int i = 0; i < tile.count; ++i)
      job.finish(state, call, subjects[i], tile.kv[i], Evidence(state, words[i]));
  };
  parallel_for(cpu, job.count(state, call), hash_grain(state.sources), [&](int64_t begin, int64_t end) {
    for_each_tile(begin, end, [&](int64_t index) { return job.subject(state, call, index).slot; }, process);
  });
}

}  // namespace kvcanary::guard
