// The StateGuard's entry points.
#include "common/region.h"
#include "regions/state_guard.h"

namespace kvcanary {

using namespace regions;

namespace {

Status on_list(StateGuard* guard, const Device& device, StateCall call, const Indices& slots, int64_t count,
               const Indices& targets = {}) {
  return run(guard, device, [&](auto backend) {
    launch_states(backend, {{guard->on_list(call, {slots}, {targets}, count)}, 1});
  });
}

}  // namespace

Status state_guard_sizes(const StateGuardConfig& config, int64_t* state_bytes, int64_t* log_bytes) {
  return measure<StateGuard>(config, state_bytes, log_bytes);
}

Status state_guard_create(const StateGuardConfig& config, void* state, void* log, const Device& device,
                          StateGuard** guard) {
  return create(config, state, log, device, guard);
}

void state_guard_destroy(StateGuard* guard) { delete guard; }

Status state_guard_verify(StateGuard* guard, const Batch& batch, const Indices& reads, uint8_t* damaged,
                          const Device& device) {
  return run(guard, device, [&](auto backend) {
    StatePass pass = guard->on_batch(StateCall::kVerify, batch, {reads});
    const Region output("damaged", damaged, 1, pass.length);
    pass.damaged = damaged;
    launch_states(backend, {{pass}, 1});
  });
}

Status state_guard_record(StateGuard* guard, const Batch& batch, const Indices& writes,
                          const Device& device) {
  return run(guard, device, [&](auto backend) {
    launch_states(backend, {{guard->on_batch(StateCall::kRecord, batch, {writes})}, 1});
  });
}

Status state_guard_checkpoint(StateGuard* guard, const Indices& slots, int64_t count, const Device& device) {
  return on_list(guard, device, StateCall::kCheckpoint, slots, count);
}

Status state_guard_audit_slots(StateGuard* guard, const Indices& slots, int64_t count, const Device& device) {
  return on_list(guard, device, StateCall::kAudit, slots, count);
}

Status state_guard_free_slots(StateGuard* guard, const Indices& slots, int64_t count, const Device& device) {
  return on_list(guard, device, StateCall::kFree, slots, count);
}

Status state_guard_copy_slots(StateGuard* guard, const Indices& source, const Indices& target, int64_t count,
                              const Device& device) {
  return on_list(guard, device, StateCall::kCopy, source, count, target);
}

Status state_guard_next_violation(StateGuard* guard, Violation* violation, uint64_t* source_bits) {
  return next_violation(guard, violation, source_bits);
}

Status state_guard_stats(const StateGuard* guard, RegionStats* stats) { return read_stats(guard, stats); }

}  // namespace kvcanary
