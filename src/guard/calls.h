// The Guard's calls on one back end.
#pragma once

#include "common/backend.h"
#include "guard/state.h"

namespace kvcanary::guard {

// A call on a batch has two halves. A step puts the forward between them, and the others run both at once.
enum Halves { kRecords = 1, kBytesAfter = 2, kBothHalves = kRecords | kBytesAfter };

void run_batch(Cpu cpu, Guard& guard, const Call& call, Halves halves);
void run_batch(Cuda cuda, Guard& guard, const Call& call, Halves halves);

// Every call starts with this.
void open_call(Cpu cpu, const State& state, const Call& call);
void open_call(Cuda cuda, const State& state, const Call& call);
// Hashes what the call has queued, which is at most `max_slots`, and releases its findings.
void hash_and_close(Cpu cpu, const State& state, int64_t max_slots);
void hash_and_close(Cuda cuda, const State& state, int64_t max_slots);

void zero(Cpu cpu, void* memory, int64_t bytes);
void zero(Cuda cuda, void* memory, int64_t bytes);
void upload(Cpu cpu, const void* target, const void* source, int64_t bytes);
void upload(Cuda cuda, const void* target, const void* source, int64_t bytes);
// Refuses a log that the back end cannot write.
inline void expect_writable_log(Cpu, const void*) {}
void expect_writable_log(Cuda cuda, const void* log);
// Does that, and gives a new Guard what it needs of the back end.
void connect(Cpu cpu, Guard& guard);
void connect(Cuda cuda, Guard& guard);

// The rest are written once, in slot_calls.h, as passes that either back end runs.
template <class Backend>
struct SlotCalls {
  Backend backend;
  const State& state;

  void initialise() const;
  void publish_stats() const;
  void abandon_step() const;
  void sweep(const VerifyParams& plan) const;
  void audit(const SlotList& list, bool part_full) const;
  void free(const SlotList& list) const;
  void gather(const SlotList& list, uint64_t* rows) const;
  void scatter(const SlotList& list, const uint64_t* rows) const;
  void affected(const Call& call, const Reported& reported) const;
};

}  // namespace kvcanary::guard
