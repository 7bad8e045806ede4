#include "kvcanary/state_guard.h"

#include <memory>

#include "guard_log.h"
#include "regions.h"

namespace kvcanary::bindings {
namespace {

class StateGuardObject : public RegionObject {
 public:
  StateGuardObject(const py::dict& named, const py::sequence& reserved, py::handle scrub_period,
                   const py::function& allocate)
      : RegionObject(named) {
    std::vector<int64_t> slots;
    for (py::handle slot : reserved) slots.push_back(integer(slot, "reserved_slots"));
    const StateGuardConfig config = {.sources = tensors_.sources.data(),
                                     .num_sources = int64_t(tensors_.sources.size()),
                                     .reserved_slots = slots.data(),
                                     .num_reserved_slots = int64_t(slots.size()),
                                     .scrub_period = whole_number(scrub_period, "scrub_period")};
    guard_.reset(make<StateGuard>(config, allocate, state_guard_sizes, state_guard_create));
  }

  // `make_result(requests)` gives a bool tensor, which this fills and returns.
  py::object verify(py::handle object, py::handle reads_object, const py::function& make_result) {
    Call verifying = call();
    const Batch batch = read_batch(verifying, object, NewTokens::kStartsAndIds);
    const Indices reads = read_indices(verifying.tensor(reads_object, "reads"), {batch.num_requests});
    py::object result = make_result(batch.num_requests);
    auto* const damaged = const_cast<uint8_t*>(read_audit(verifying, result, batch.num_requests));
    verifying.run(
        [&](const Device& device) { return state_guard_verify(guard(), batch, reads, damaged, device); });
    return result;
  }

  void record(py::handle object, py::handle writes_object) {
    Call recording = call();
    const Batch batch = read_batch(recording, object, NewTokens::kStartsAndIds);
    const Indices writes = read_indices(recording.tensor(writes_object, "writes"), {batch.num_tokens});
    recording.run([&](const Device& device) { return state_guard_record(guard(), batch, writes, device); });
  }

  template <auto function>
  void on_slots(py::handle object) {
    Call listing = call();
    const Tensor tensor = listing.tensor(object, "slots");
    const Indices slots = read_indices(tensor, {kAnySize});
    const int64_t count = tensor.size(0);
    listing.run([&](const Device& device) { return function(guard(), slots, count, device); });
  }

  void copy_slots(py::handle source_object, py::handle target_object) {
    Call copying = call();
    const Tensor tensor = copying.tensor(source_object, "source");
    const Indices source = read_indices(tensor, {kAnySize});
    const int64_t count = tensor.size(0);
    const Indices target = read_indices(copying.tensor(target_object, "target"), {count});
    copying.run(
        [&](const Device& device) { return state_guard_copy_slots(guard(), source, target, count, device); });
  }

  void take(py::list inbox) {
    constexpr int64_t kMostEntries = 2048;  // what its log holds
    take_violations(inbox, kMostEntries, tensors_.sources.size(), [&](Violation* next, uint64_t* bits) {
      return state_guard_next_violation(guard(), next, bits);
    });
  }

  StateGuard* guard() const { return guard_.get(); }

  py::tuple stats() const {
    RegionStats stats;
    check(state_guard_stats(guard(), &stats));
    return as_tuple(stats);
  }

 private:
  std::unique_ptr<StateGuard, decltype(&state_guard_destroy)> guard_{nullptr, state_guard_destroy};
};

}  // namespace

StateGuard* state_guard_of(py::handle object) { return object.cast<const StateGuardObject&>().guard(); }

void bind_state_guard(py::module_& module) {
  py::class_<StateGuardObject>(module, "StateGuard")
      .def(py::init<py::dict, py::sequence, py::handle, py::function>())
      .def("nbytes", [](const StateGuardObject& guard) { return guard.nbytes(); })
      .def("verify", &StateGuardObject::verify)
      .def("record", &StateGuardObject::record)
      .def("checkpoint", &StateGuardObject::on_slots<state_guard_checkpoint>)
      .def("audit_slots", &StateGuardObject::on_slots<state_guard_audit_slots>)
      .def("free_slots", &StateGuardObject::on_slots<state_guard_free_slots>)
      .def("copy_slots", &StateGuardObject::copy_slots)
      .def("take", &StateGuardObject::take)
      .def("stats", &StateGuardObject::stats);
}

}  // namespace kvcanary::bindings
