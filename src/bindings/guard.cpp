#include "kvcanary/guard.h"

#include <memory>
#include <mutex>
#include <vector>

#include "canary.h"
#include "guard_arguments.h"

namespace kvcanary::bindings {
namespace {

class GuardObject {
 public:
  // `allocate(device, state_bytes, log_bytes)` returns those two uint8 tensors.
  GuardObject(const py::dict& named, const py::sequence& reserved, py::handle scrub_period, py::handle window,
              py::handle ring_size, py::handle log_capacity, bool check_padding, bool check_stale_bytes,
              const py::function& allocate) {
    Call call;
    std::vector<std::string> names;
    names.reserve(named.size());
    std::vector<Source> sources;
    for (const auto& [name, object] : named) {
      const Tensor tensor =
          call.tensor(object, names.emplace_back("source " + std::string(py::repr(name))).c_str());
      const Source& source = sources.emplace_back(read_view(tensor));
      if (source.num_pages != sources[0].num_pages || source.page_size != sources[0].page_size) {
        tensor.refuse("shape [" + std::to_string(sources[0].num_pages) + ", " +
                          std::to_string(sources[0].page_size) + ", ...], like " + names[0],
                      tensor.shape_text());
      }
    }
    std::vector<int64_t> pages;
    for (py::handle page : reserved) pages.push_back(integer(page, "reserved_pages"));
    const GuardConfig config = {.sources = sources.data(),
                                .num_sources = int64_t(sources.size()),
                                .reserved_pages = pages.data(),
                                .num_reserved_pages = int64_t(pages.size()),
                                .scrub_period = integer(scrub_period, "scrub_period"),
                                .window = integer(window, "window"),
                                .ring_size = integer(ring_size, "ring_size"),
                                .log_capacity = integer(log_capacity, "log_capacity"),
                                .check_padding = check_padding,
                                .check_stale_bytes = check_stale_bytes};
    int64_t state_bytes, log_bytes;
    check(guard_sizes(config, &state_bytes, &log_bytes));
    memory_ = allocate(named.begin()->second.attr("device"), state_bytes, log_bytes);
    void* state = call.tensor(py::object(memory_[0]), "state").expect_shape({state_bytes}).data();
    void* log = Tensor(memory_[1], "log").expect_shape({log_bytes}).data();
    Guard* created = nullptr;
    call.run([&](const Device& device) { return guard_create(config, state, log, device, &created); });
    guard_.reset(created);
    place_ = call.place();
    num_sources_ = config.num_sources;
    page_size_ = sources[0].page_size;
  }

  template <auto function>
  void step(py::handle object) {
    Call call = start();
    const Batch batch = read_batch(call, object, function == guard_record);
    run(call, [&](const Device& device) { return function(guard_.get(), batch, device); });
  }

  void sweep(py::handle plan) {
    Call call = start();
    const VerifyParams params = read_verify_plan(call, plan, true);
    run(call, [&](const Device& device) { return guard_sweep(guard_.get(), params, device); });
  }

  void audit_pages(py::handle pages, int64_t count, bool part_full) {
    Call call = start();
    const SlotList list = read_list(call, pages, count, true);
    run(call, [&](const Device& device) { return guard_audit_slots(guard_.get(), list, part_full, device); });
  }

  void free_pages(py::handle pages, int64_t count) {
    Call call = start();
    const SlotList list = read_list(call, pages, count, true);
    run(call, [&](const Device& device) { return guard_free_slots(guard_.get(), list, device); });
  }

  template <auto function>
  void move_rows(py::handle indices, bool are_pages, py::handle rows_object) {
    Call call = start();
    const Tensor rows = call.tensor(rows_object, "rows");
    rows.expect_dtype(kInt64).expect_shape({kAnySize, kGuardRowHeadWords + num_sources_}).expect_contiguous();
    const SlotList list = read_list(call, indices, rows.size(0), are_pages);
    run(call,
        [&](const Device& device) { return function(guard_.get(), list, rows.data<uint64_t>(), device); });
  }

  // Each is (reasons, request, position, slot, source indices, step, count, expected, found).
  py::list take() {
    py::list taken;
    uint64_t bits[kMaxGuardSources / 64];
    for (Violation next; check(guard_next_violation(guard_.get(), &next, bits)), next.reasons;) {
      py::list sources;
      for (int64_t source = 0; source < num_sources_; ++source) {
        if (bits[source / 64] >> source % 64 & 1) sources.append(source);
      }
      const py::object request = next.has_request ? py::cast(next.request) : py::none();
      taken.append(py::make_tuple(next.reasons, request, next.position, next.slot, sources, next.step,
                                  next.count, next.expected, next.found));
    }
    return taken;
  }

  size_t nbytes() const { return py::len(memory_[0]); }

  void publish_stats() {
    run(start(), [&](const Device& device) { return guard_publish_stats(guard_.get(), device); });
  }

  // The few counters that every poll looks at.
  py::tuple progress() const {
    const GuardStats stats = counters();
    return py::make_tuple(stats.steps, stats.slots_recorded, stats.slots_recorded_blank, stats.slots_checked,
                          stats.violations_dropped);
  }

  py::dict stats() const {
    const GuardStats stats = counters();
    const py::int_ slot_bytes(stats.bytes_per_slot);
    using namespace py::literals;
    return py::dict("steps"_a = stats.steps, "slots_recorded"_a = stats.slots_recorded,
                    "slots_checked"_a = stats.slots_checked, "slots_skipped"_a = stats.slots_skipped,
                    "slots_without_history"_a = stats.slots_without_history,
                    "bytes_checked"_a = py::int_(stats.slots_hashed) * slot_bytes,
                    "bytes_skipped"_a = py::int_(stats.slots_not_hashed) * slot_bytes,
                    "violations_found"_a = stats.violations_found,
                    "violations_dropped"_a = stats.violations_dropped);
  }

 private:
  Call start() const { return Call(place_, "the Guard's cache"); }

  GuardStats counters() const {
    GuardStats stats;
    check(guard_stats(guard_.get(), &stats));
    return stats;
  }

  // CPU calls run without the GIL, and two at once would share a queue.
  template <class Function>
  void run(const Call& call, Function&& function) {
    call.run([&](const Device& device) {
      const std::lock_guard lock(mutex_);
      return function(device);
    });
  }

  SlotList read_list(Call& call, py::handle indices, int64_t count, bool are_pages) const {
    const Tensor tensor = call.tensor(indices, are_pages ? "pages" : "slots");
    const SlotList list = {
        .indices = read_indices(tensor, {kAnySize}), .count = count, .are_pages = are_pages};
    if (count > tensor.size(0) * (are_pages ? page_size_ : 1))
      tensor.refuse("room for " + std::to_string(count) + " tokens", "shape " + tensor.shape_text());
    return list;
  }

  py::tuple memory_;
  std::unique_ptr<Guard, decltype(&guard_destroy)> guard_{nullptr, guard_destroy};
  DLDevice place_;
  int64_t num_sources_, page_size_;
  std::mutex mutex_;
};

}  // namespace

void bind_guard(py::module_& module) {
  py::class_<GuardObject>(module, "Guard")
      .def(py::init<py::dict, py::sequence, py::handle, py::handle, py::handle, py::handle, bool, bool,
                    py::function>())
      .def_property_readonly("nbytes", &GuardObject::nbytes)
      .def("verify", &GuardObject::step<guard_verify>)
      .def("record", &GuardObject::step<guard_record>)
      .def("audit", &GuardObject::step<guard_audit>)
      .def("sweep", &GuardObject::sweep)
      .def("audit_pages", &GuardObject::audit_pages)
      .def("free_pages", &GuardObject::free_pages)
      .def("gather", &GuardObject::move_rows<guard_gather>)
      .def("scatter", &GuardObject::move_rows<guard_scatter>)
      .def("take", &GuardObject::take)
      .def("publish_stats", &GuardObject::publish_stats)
      .def("progress", &GuardObject::progress)
      .def("stats", &GuardObject::stats);
  using namespace py::literals;
  module.attr("ROW_HEAD_WORDS") = kGuardRowHeadWords;
  module.attr("REASONS") =
      py::dict("BYTES"_a = +kBytes, "TOKEN"_a = +kToken, "POSITION"_a = +kPosition, "CHAIN"_a = +kChain,
               "IDENTITY"_a = +kIdentity, "RESERVED_PAGE"_a = +kReservedPage, "RANGE"_a = +kRange,
               "UNWRITTEN"_a = +kUnwritten, "FREED"_a = +kFreed, "COLLISION"_a = +kCollision,
               "MAPPING"_a = +kMapping, "NON_FINITE"_a = +kNonFinite, "STALE_BYTES"_a = +kStaleBytes);
}

}  // namespace kvcanary::bindings
