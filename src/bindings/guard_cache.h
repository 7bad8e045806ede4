// A Guard and the tensors that it must keep alive and in place.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "guard_arguments.h"
#include "streams.h"

namespace kvcanary::bindings {

// Shared by a Guard and its steps, so that whichever Python drops last destroys it.
class GuardedCache {
 public:
  // `config` lacks the sources. `allocate(device, state_bytes, log_bytes)` returns those two uint8 tensors.
  GuardedCache(const py::dict& named, GuardConfig config, const py::function& allocate);

  Guard* guard() const { return guard_.get(); }
  int64_t num_sources() const { return int64_t(views_.size()); }
  int64_t page_size() const { return page_size_; }
  size_t nbytes() const { return py::len(memory_[0]); }

  // For a call that launches nothing, or must not raise.
  Call bare_call() const { return Call(place_, "the Guard's cache"); }
  // For one that touches no KV bytes.
  Call call();
  // For one that checks them. Raises if a source's memory has moved, as after resize_() or share_memory_().
  Call checked_call();
  // Records can still be exported after a move: that is how a new Guard takes them over.
  Call export_call();

 private:
  std::vector<std::string> names_;
  std::vector<py::object> views_;  // our own, which keep the memory alive whatever becomes of the caller's
  std::vector<Held> watched_;      // one for each storage
  py::tuple memory_;
  KnownStreams streams_;
  DLDevice place_;
  int64_t page_size_;
  std::unique_ptr<Guard, decltype(&guard_destroy)> guard_{nullptr, guard_destroy};  // last, so it goes first
};

}  // namespace kvcanary::bindings
