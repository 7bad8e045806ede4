#include <memory>

#include "guard_log.h"
#include "regions.h"

namespace kvcanary::bindings {
namespace {

class SealObject : public RegionObject {
 public:
  SealObject(const py::dict& named, py::handle scrub_period, const py::function& allocate)
      : RegionObject(named) {
    const SealConfig config = {.tensors = tensors_.sources.data(),
                               .num_tensors = count(),
                               .scrub_period = whole_number(scrub_period, "scrub_period")};
    seal_.reset(make<Seal>(config, allocate, seal_sizes, seal_create));
  }

  template <auto function>
  void compare() {
    call().run([&](const Device& device) { return function(seal_.get(), device); });
  }

  void update(int64_t first, int64_t number) {
    call().run([&](const Device& device) { return seal_update(seal_.get(), first, number, device); });
  }

  void move(const py::dict& named) {
    NamedViews moved(named);
    if (int64_t(moved.sources.size()) != count())
      throw py::value_error("tensors: expected all that are sealed");
    Call moving = call();
    moving.tensor(py::object(moved.views[0]), "the moved tensors");
    moving.run([&](const Device& device) { return seal_move(seal_.get(), moved.sources.data(), device); });
    tensors_ = std::move(moved);
    streams_ = {};
  }

  void take(py::list inbox) {
    take_violations(inbox, 2 * count(), 0,
                    [&](Violation* next, uint64_t*) { return seal_next_violation(seal_.get(), next); });
  }

  py::tuple stats() const {
    RegionStats stats;
    check(seal_stats(seal_.get(), &stats));
    return as_tuple(stats);
  }

 private:
  int64_t count() const { return int64_t(tensors_.sources.size()); }

  std::unique_ptr<Seal, decltype(&seal_destroy)> seal_{nullptr, seal_destroy};
};

void tensor_digests(const py::dict& named, py::handle out) {
  const NamedViews tensors(named);
  Call call(tensors.place, "the tensors");
  auto* const digests = call.tensor(out, "out").vector<uint64_t>(tensors.sources.size());
  for (size_t index = 0; index < tensors.sources.size(); ++index)
    call.run(
        [&](const Device& device) { return tensor_digest(tensors.sources[index], digests + index, device); });
}

}  // namespace

void bind_seal(py::module_& module) {
  module.def("tensor_digests", tensor_digests);
  py::class_<SealObject>(module, "Seal")
      .def(py::init<py::dict, py::handle, py::function>())
      .def("nbytes", [](const SealObject& seal) { return seal.nbytes(); })
      .def("check", &SealObject::compare<seal_check>)
      .def("audit", &SealObject::compare<seal_audit>)
      .def("update", &SealObject::update)
      .def("move", &SealObject::move)
      .def("take", &SealObject::take)
      .def("stats", &SealObject::stats);
}

}  // namespace kvcanary::bindings
