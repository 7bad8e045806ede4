#include "regions.h"

namespace kvcanary::bindings {

NamedViews::NamedViews(const py::dict& named) {
  Call call;
  std::vector<std::string> names;
  names.reserve(named.size());
  for (const auto& [name, object] : named) {
    const Tensor tensor =
        call.tensor(object, names.emplace_back("tensor " + std::string(py::repr(name))).c_str());
    sources.push_back(tensor.numel() == 0 ? Source{} : read_view(tensor.expect_memory()));
    views.append(object);
  }
  place = call.place();
}

void bind_regions(py::module_& module) {
  // Equal for as long as no tensor's memory moves.
  module.def("addresses", [](const py::list& tensors) {
    std::vector<const void*> addresses;
    addresses.reserve(tensors.size());
    for (py::handle tensor : tensors) addresses.push_back(is_tensor(tensor) ? address_of(tensor) : nullptr);
    return py::bytes(reinterpret_cast<const char*>(addresses.data()), addresses.size() * sizeof(void*));
  });
  bind_seal(module);
  bind_state_guard(module);
}

}  // namespace kvcanary::bindings
