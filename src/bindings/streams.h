// torch's allocators must know every stream that uses some memory, or they may hand it on while a kernel
// runs.
#pragma once

#include <algorithm>
#include <vector>

#include "tensor.h"

namespace kvcanary::bindings {

class KnownStreams {
 public:
  // Tells them of the call's stream if it is new. `views()` lists the tensors that are used beside `memory`.
  template <class Views>
  void note(const Call& call, const py::tuple& memory, Views&& views) {
    if (call.place().device_type != kDLCUDA) return;
    void* const stream = call.device().stream;
    if (std::find(streams_.begin(), streams_.end(), stream) != streams_.end()) return;
    const py::object use = py::module_::import("kvcanary.guard._memory").attr("use_on_current_stream");
    if (py::cast<bool>(use(memory, views()))) streams_.push_back(stream);
  }

 private:
  std::vector<void*> streams_;
};

}  // namespace kvcanary::bindings
