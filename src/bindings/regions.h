// What the bindings of the Seal and the StateGuard share.
#pragma once

#include "guard_arguments.h"
#include "kvcanary/seal.h"
#include "streams.h"

namespace kvcanary::bindings {

// Some tensors by name, each of 2 to 8 axes, on one device.
struct NamedViews {
  py::list views;
  std::vector<Source> sources;
  DLDevice place;

  explicit NamedViews(const py::dict& named);
};

// The memory behind a handle, and the tensors that it reads.
class RegionObject {
 public:
  size_t nbytes() const { return py::len(memory_[0]); }

 protected:
  explicit RegionObject(const py::dict& named) : tensors_(named) {}

  // `allocate` is as for a Guard.
  template <class Handle, class Config, class Sizes, class Create>
  Handle* make(const Config& config, const py::function& allocate, Sizes sizes, Create create) {
    int64_t state_bytes, log_bytes;
    check(sizes(config, &state_bytes, &log_bytes));
    memory_ = allocate(tensors_.views[0].attr("device"), state_bytes, log_bytes);
    Call made = call();
    void* state = made.tensor(py::object(memory_[0]), "state").expect_shape({state_bytes}).data();
    void* log = Tensor(memory_[1], "log").expect_shape({log_bytes}).data();
    Handle* handle = nullptr;
    made.run([&](const Device& device) { return create(config, state, log, device, &handle); });
    return handle;
  }

  Call call() {
    Call result(tensors_.place, "the guarded tensors");
    streams_.note(result, memory_, [&] { return tensors_.views; });
    return result;
  }

  // In the order of kvcanary.Stats.
  static py::tuple as_tuple(const RegionStats& stats) {
    return py::make_tuple(stats.steps, stats.slots_recorded, stats.slots_checked, stats.slots_skipped,
                          stats.slots_without_history, stats.bytes_checked, stats.bytes_skipped,
                          stats.violations_found, stats.violations_dropped);
  }

  NamedViews tensors_;
  py::tuple memory_;
  KnownStreams streams_;
};

// Of a _native.StateGuard.
StateGuard* state_guard_of(py::handle object);

void bind_seal(py::module_& module);
void bind_state_guard(py::module_& module);

}  // namespace kvcanary::bindings
