#include "kvcanary/guard.h"

#include <memory>
#include <vector>

#include "canary.h"
#include "guard_log.h"
#include "guard_step.h"

namespace kvcanary::bindings {
namespace {

class GuardObject {
 public:
  GuardObject(const py::dict& named, const py::sequence& reserved, py::handle scrub_period, py::handle window,
              py::handle ring_size, py::handle log_capacity, bool check_padding, bool check_stale_bytes,
              const py::function& allocate) {
    std::vector<int64_t> pages;
    for (py::handle page : reserved) pages.push_back(integer(page, "reserved_pages"));
    const GuardConfig config = {.reserved_pages = pages.data(),
                                .num_reserved_pages = int64_t(pages.size()),
                                .scrub_period = whole_number(scrub_period, "scrub_period"),
                                .window = whole_number(window, "window"),
                                .ring_size = whole_number(ring_size, "ring_size"),
                                .log_capacity = whole_number(log_capacity, "log_capacity"),
                                .check_padding = check_padding,
                                .check_stale_bytes = check_stale_bytes};
    cache_ = std::make_shared<GuardedCache>(named, config, allocate);
    most_entries_ = 2 * config.log_capacity;
  }

  template <auto function>
  void on_batch(py::handle object) {
    Call call = cache_->checked_call();
    const Batch batch =
        read_batch(call, object, function == guard_record ? NewTokens::kAll : NewTokens::kAllOrNone);
    call.run([&](const Device& device) { return function(guard(), batch, device); });
  }

  std::unique_ptr<StepObject> begin(py::handle object, py::handle audit_object) {
    Call call = cache_->checked_call();
    const Batch batch = read_batch(call, object, NewTokens::kAll);
    const uint8_t* audit = read_audit(call, audit_object, batch.num_requests);
    Step* step;
    call.run([&](const Device& device) { return guard_step_begin(guard(), batch, audit, device, &step); });
    return std::make_unique<StepObject>(cache_, step, call, batch);
  }

  // The number of requests in a batch that `affected` would take.
  int64_t count_requests(py::handle object) const {
    Call call = cache_->bare_call();
    return read_batch(call, object, NewTokens::kMaybeOnlyStarts).num_requests;
  }

  std::unique_ptr<StepObject> affected(py::handle object, py::handle slots_object, py::handle positions,
                                       int64_t first_step) {
    Call call = cache_->call();
    const Batch batch = read_batch(call, object, NewTokens::kMaybeOnlyStarts);
    const Tensor slots = call.tensor(slots_object, "slots");
    const Reported reported = {
        .slots = read_indices(slots, {kAnySize}),
        .num_slots = slots.size(0),
        .positions = read_indices(call.tensor(positions, "positions"), {batch.num_requests}),
        .first_step = first_step};
    Step* step;
    call.run([&](const Device& device) { return guard_affected(guard(), batch, reported, device, &step); });
    return std::make_unique<StepObject>(cache_, step, call, batch);
  }

  void sweep(py::handle plan) {
    Call call = cache_->checked_call();
    const VerifyParams params = read_verify_plan(call, plan, true);
    call.run([&](const Device& device) { return guard_sweep(guard(), params, device); });
  }

  void audit_pages(py::handle pages, int64_t count, bool part_full) {
    Call call = cache_->checked_call();
    const SlotList list = read_list(call, pages, count, true);
    call.run([&](const Device& device) { return guard_audit_slots(guard(), list, part_full, device); });
  }

  void compare_pages(py::handle pages, int64_t count, int64_t first_source, int64_t num_sources,
                     py::handle out) {
    Call call = cache_->checked_call();
    const SlotList list = read_list(call, pages, count, true);
    auto* const differs = const_cast<uint8_t*>(read_audit(call, out, py::len(pages)));
    call.run([&](const Device& device) {
      return guard_compare_slots(guard(), list, first_source, num_sources, differs, device);
    });
  }

  void free_pages(py::handle pages, int64_t count) {
    Call call = cache_->call();
    const SlotList list = read_list(call, pages, count, true);
    call.run([&](const Device& device) { return guard_free_slots(guard(), list, device); });
  }

  template <auto function>
  void move_rows(py::handle indices, bool are_pages, bool same_guard, py::handle rows_object) {
    const bool exports = std::is_same_v<decltype(function), decltype(&guard_gather)> && !same_guard;
    Call call = exports ? cache_->export_call() : cache_->call();
    const Tensor rows = call.tensor(rows_object, "rows");
    rows.expect_dtype(kInt64)
        .expect_shape({kAnySize, kGuardRowHeadWords + cache_->num_sources()})
        .expect_contiguous();
    SlotList list = read_list(call, indices, rows.size(0), are_pages);
    list.same_guard = same_guard;
    call.run([&](const Device& device) { return function(guard(), list, rows.data<uint64_t>(), device); });
  }

  void take(py::list inbox) {
    take_violations(inbox, most_entries_, cache_->num_sources(), [&](Violation* next, uint64_t* bits) {
      return guard_next_violation(guard(), next, bits);
    });
  }

  size_t nbytes() const { return cache_->nbytes(); }

  void publish_stats() {
    cache_->call().run([&](const Device& device) { return guard_publish_stats(guard(), device); });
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
  Guard* guard() const { return cache_->guard(); }

  GuardStats counters() const {
    GuardStats stats;
    check(guard_stats(guard(), &stats));
    return stats;
  }

  SlotList read_list(Call& call, py::handle indices, int64_t count, bool are_pages) const {
    const Tensor tensor = call.tensor(indices, are_pages ? "pages" : "slots");
    const SlotList list = {
        .indices = read_indices(tensor, {kAnySize}), .count = count, .are_pages = are_pages};
    if (count > tensor.size(0) * (are_pages ? cache_->page_size() : 1))
      tensor.refuse("room for " + std::to_string(count) + " tokens", "shape " + tensor.shape_text());
    return list;
  }

  std::shared_ptr<GuardedCache> cache_;
  int64_t most_entries_;
};

}  // namespace

void bind_guard(py::module_& module) {
  const auto refuse_pickling = [](py::handle) {
    throw py::type_error("a Guard and its steps cannot be pickled or copied: export_pages moves its records");
  };
  py::class_<StepObject>(module, "Step")
      .def("__reduce__", refuse_pickling)
      .def("verify_states", &StepObject::verify_states)
      .def("record_states", &StepObject::record_states)
      .def("byte_dates", &StepObject::byte_dates)
      .def("is_ok", &StepObject::is_ok)
      .def("end", &StepObject::end)
      .def("done", &StepObject::done)
      .def("verdict", &StepObject::verdict);
  py::class_<GuardObject>(module, "Guard")
      .def(py::init<py::dict, py::sequence, py::handle, py::handle, py::handle, py::handle, bool, bool,
                    py::function>())
      .def_property_readonly("nbytes", &GuardObject::nbytes)
      .def("verify", &GuardObject::on_batch<guard_verify>)
      .def("record", &GuardObject::on_batch<guard_record>)
      .def("audit", &GuardObject::on_batch<guard_audit>)
      .def("__reduce__", refuse_pickling)
      .def("begin", &GuardObject::begin)
      .def("count_requests", &GuardObject::count_requests)
      .def("affected", &GuardObject::affected)
      .def("sweep", &GuardObject::sweep)
      .def("audit_pages", &GuardObject::audit_pages)
      .def("compare_pages", &GuardObject::compare_pages)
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
