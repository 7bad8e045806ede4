#include "tensor.h"

namespace kvcanary::bindings {

void bind_canary(py::module_& module);
void bind_guard(py::module_& module);
void bind_compress(py::module_& module);
void bind_logits(py::module_& module);
void bind_plan(py::module_& module);
void bind_regions(py::module_& module);
void bind_sweep(py::module_& module);

PYBIND11_MODULE(_native, module) {
  connect_to_torch();

  module.def("version", version);
  module.def("cuda_version", cuda_version);
  module.def("cuda_architectures", cuda_architectures);
  module.def("cpu_isa", cpu_isa);
  module.def("check_gpu", [](int ordinal) { check(check_device({DeviceKind::kCuda, ordinal})); });
  bind_canary(module);
  bind_guard(module);
  bind_compress(module);
  bind_logits(module);
  bind_plan(module);
  bind_regions(module);
  bind_sweep(module);
}

}  // namespace kvcanary::bindings
