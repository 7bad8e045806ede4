// The recurrent states of all groups of layers, in the launches that one group would take.
#include "engine/calls.h"
#include "regions/state_guard.h"

namespace kvcanary::engine {
namespace {

using namespace regions;

// Runs one call on the StateGuard of each access that has `needed`. `describe(access)` gives its pass.
template <class Describe>
void for_each_with(Indices StateAccess::* needed, std::span<const StateAccess> accesses, auto backend,
                   Describe&& describe) {
  Several<StatePass> several;
  for (const StateAccess& access : accesses) {
    if ((access.*needed).data) several.passes[several.count++] = describe(access);
    if (several.count == several.kMost || (several.count && &access == &accesses.back())) {
      launch_states(backend, several);
      several.count = 0;
    }
  }
}

Slots slots_of(const StateAccess& access, const Indices& list) {
  return {list, access.table, access.table_size};
}

// Calls `body(backend)`. The step's Guard has the lock for all.
template <class Body>
Status within(Step* step, std::span<const StateAccess> accesses, const Device& device, Body&& body) {
  return at_boundary([&] {
    guard::expect_own_device(*step->guard, device);
    for (const StateAccess& access : accesses) expect_own_device(*access.guard, device);
    const guard::CallLock lock(*step->guard);
    dispatch(device, body);
  });
}

}  // namespace

Status verify_states(Step* step, std::span<const StateAccess> accesses, int64_t* damaged_lengths,
                     const Device& device) {
  return within(step, accesses, device, [&](auto backend) {
    if (step->stage != Step::Stage::kOpen) fail(Status::kOutOfOrder, "this step has ended already");
    const Batch& batch = step->call.batch;
    for_each_with(&StateAccess::copied_from, accesses, backend, [&](const StateAccess& access) {
      return access.guard->on_list(StateCall::kCopy, slots_of(access, access.copied_from),
                                   slots_of(access, access.reads), batch.num_requests);
    });
    for_each_with(&StateAccess::reads, accesses, backend, [&](const StateAccess& access) {
      StatePass pass = access.guard->on_batch(StateCall::kVerify, batch, slots_of(access, access.reads));
      pass.damaged_lengths = damaged_lengths + (&access - accesses.data()) * batch.num_requests;
      return pass;
    });
  });
}

Status record_states(Step* step, std::span<const StateAccess> accesses, const Device& device) {
  return within(step, accesses, device, [&](auto callers) {
    const auto backend = step->stage == Step::Stage::kOpen ? guard::forked(*step, callers) : callers;
    for (const auto writes : {&StateAccess::writes, &StateAccess::also_writes}) {
      for_each_with(writes, accesses, backend, [&](const StateAccess& access) {
        return access.guard->on_batch(StateCall::kRecord, step->call.batch, slots_of(access, access.*writes));
      });
    }
    for_each_with(&StateAccess::checkpoints, accesses, backend, [&](const StateAccess& access) {
      return access.guard->on_list(StateCall::kCheckpoint, slots_of(access, access.checkpoints), {},
                                   access.num_checkpoints);
    });
    for_each_with(&StateAccess::copied_to, accesses, backend, [&](const StateAccess& access) {
      return access.guard->on_list(StateCall::kCopy, slots_of(access, access.checkpoints),
                                   slots_of(access, access.copied_to), access.num_checkpoints);
    });
  });
}

}  // namespace kvcanary::engine
