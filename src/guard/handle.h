// What a Guard* and a Step* point to.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "common/backend.h"
#include "guard/state.h"

namespace kvcanary {

// As it is, a step on a CPU, whose work is finished when its calls return.
struct Step {
  enum class Stage { kOpen, kEnded, kForwardFailed };

  virtual ~Step() = default;
  // These four need the device to be current. The first makes the step's stream wait for the caller's, and
  // returns it.
  virtual void* fork(void* stream) { return stream; }
  // Holds the caller's stream back for a moment, so that the step's next kernel starts before the caller's.
  virtual void go_first(void* /*stream*/) {}
  // Marks the end of the step's work.
  virtual void seal() {}
  // These wait for that mark: the caller's stream, and this thread.
  virtual void join(void* /*stream*/) {}
  virtual void wait() {}

  Guard* guard = nullptr;
  guard::Call call = {};
  Device device = {};  // the one that it began on
  std::atomic<Stage> stage = Stage::kOpen;
  bool is_captured() const { return call.mailbox.keeps_unread; }

  uint64_t last_call_read = 0, last_overflow_read = 0;
  bool ok = false;
  std::vector<DamagedRequest> requests, byte_dates;
  std::vector<int64_t> pages;
};

namespace guard {

struct GpuResources;

// Each gives the step a mailbox of at least this many entries.
std::unique_ptr<Step> new_step(Cpu cpu, Guard& guard, uint64_t entries, bool captured);
std::unique_ptr<Step> new_step(Cuda cuda, Guard& guard, uint64_t entries, bool captured);
inline bool is_capturing(Cpu) { return false; }
bool is_capturing(Cuda cuda);

// The step's own stream, once it has been made to wait for the caller's.
inline Cpu forked(Step&, Cpu cpu) { return cpu; }
inline Cuda forked(Step& step, Cuda cuda) {
  cuda.stream = step.fork(cuda.stream);
  return cuda;
}

// Held through every call. A fork waits for all that are held, so that the child finds each Guard between
// calls.
class CallLock {
 public:
  explicit CallLock(Guard& guard);
  explicit CallLock(std::mutex& own);

 private:
  std::shared_lock<std::shared_mutex> against_fork_;
  std::lock_guard<std::mutex> own_;
};

void expect_own_device(const Guard& guard, const Device& device);
// Makes the device's stream wait for a step that has ended.
void join(Step& step, const Device& device);
// Refuses a call in the middle of a step, and orders it after one that has ended.
void follow_last_step(Guard& guard, const Device& device);
void validate(const char* name, const Indices& indices, bool required);
Batch validated(const State& state, const Batch& given, bool needs_tokens = true);
// `readable` is any 8 bytes on the device.
Batch validated(const Batch& given, const void* readable, bool has_window, bool needs_tokens);
void take_violation(const Log& log, Violation* violation, uint64_t* source_bits);

}  // namespace guard

struct Guard {
  guard::State state;
  DeviceKind kind;
  int32_t ordinal;
  bool check_padding;

  std::mutex mutex;
  std::shared_ptr<guard::GpuResources> gpu;
  std::vector<std::unique_ptr<Step>> steps;
  std::vector<Step*> spare_steps;
  Step* unjoined = nullptr;  // the step that has begun and is not done
};

}  // namespace kvcanary
