// The Guard's calls on one back end.
#pragma once

#include "common/backend.h"
#include "guard/scrub.h"

namespace kvcanary::guard {

// The hot calls are written for each back end. `hashing` is kAll for an audit; anything else is a step.
void verify(Cpu cpu, const State& state, const Batch& batch, Hashing hashing);
void verify(Cuda cuda, const State& state, const Batch& batch, Hashing hashing);
void record(Cpu cpu, const State& state, const Batch& batch);
void record(Cuda cuda, const State& state, const Batch& batch);

void zero(Cpu cpu, void* memory, int64_t bytes);
void zero(Cuda cuda, void* memory, int64_t bytes);
void upload(Cpu cpu, const void* target, const void* source, int64_t bytes);
void upload(Cuda cuda, const void* target, const void* source, int64_t bytes);
// Refuses a log that the back end cannot write.
void check_log_memory(Cpu cpu, void* log);
void check_log_memory(Cuda cuda, void* log);

// The rest are written once, in slot_calls.h, as passes that either back end runs.
template <class Backend>
struct SlotCalls {
  Backend backend;
  const State& state;

  void initialise() const;
  void publish_stats() const;
  void scan_padding(const Batch& batch) const;
  void sweep(const VerifyParams& plan) const;
  void audit(const SlotList& list, bool part_full) const;
  void free(const SlotList& list) const;
  void gather(const SlotList& list, uint64_t* rows) const;
  void scatter(const SlotList& list, const uint64_t* rows) const;
};

}  // namespace kvcanary::guard
