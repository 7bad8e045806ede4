#include "regions.h"

#include "engine/calls.h"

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

namespace {

void add_head_digests(const py::dict& named, int64_t shard, py::handle slots_object, py::handle out) {
  const NamedViews group(named);
  Call call(group.place, "the sources");
  const Tensor listed = call.tensor(slots_object, "slots");
  const int64_t* const slots = listed.vector<const int64_t>();
  auto* const digests = call.tensor(out, "out").vector<uint64_t>(listed.size(0));
  for (size_t number = 0; number < group.sources.size(); ++number) {
    const Source& source = group.sources[number];
    call.run([&](const Device& device) {
      return engine::add_head_digests(source, number, shard * source.shape[0], slots, listed.size(0), digests,
                                      device);
    });
  }
}

}  // namespace

void bind_regions(py::module_& module) {
  module.def("add_head_digests", add_head_digests);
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
