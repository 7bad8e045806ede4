// Runs passes and hashing jobs on the CPU.
#pragma once

#include "common/parallel.h"
#include "digest/hash_cpu.h"
#include "guard/state.h"

namespace kvcanary::guard {

constexpr int64_t kPassGrain = 4096;

// Calls `pass(state, i)` for each i in [0, count).
template <Role role, class Pass>
void run_pass(Cpu cpu, const State& state, int64_t count, const Pass& pass) {
  state.take_role<role>();
  parallel_for(cpu, count, kPassGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) pass(state, i);
  });
}

// The second number bounds the job's count, for a back end that cannot read it.
template <class Job>
void run_job(Cpu cpu, const State& state, int64_t, const Job& job) {
  const auto process = [&](CpuTile& tile) {
    uint64_t flagged[kCpuTile][kMaxGuardSources / 64];
    for (int i = 0; i < tile.count; ++i) std::fill_n(flagged[i], state.log.source_words, 0);
    tile.hash(state.sources, Job::kFindNonFinite, [&](int i, int source, RowDigest found) {
      flagged[i][source / 64] |= uint64_t{job.flag(state, tile.slot[i], source, found)} << source % 64;
    });
    for (int i = 0; i < tile.count; ++i)
      job.finish(state, tile.item[i], tile.slot[i], tile.kv[i], flagged[i]);
  };
  parallel_for(cpu, job.count(state), hash_grain(state.sources), [&](int64_t begin, int64_t end) {
    for_each_tile(begin, end, [&](int64_t item) { return job.slot(state, item); }, process);
  });
}

}  // namespace kvcanary::guard
