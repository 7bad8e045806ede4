#include "guard_cache.h"

#include <algorithm>
#include <unordered_set>

namespace kvcanary::bindings {

GuardedCache::GuardedCache(const py::dict& named, GuardConfig config, const py::function& allocate) {
  Call call;
  names_.reserve(named.size());
  std::vector<Source> sources;
  std::unordered_set<uintptr_t> storages;
  for (const auto& [name, object] : named) {
    const Tensor tensor =
        call.tensor(object, names_.emplace_back("source " + std::string(py::repr(name))).c_str());
    const Source& source = sources.emplace_back(read_view(tensor));
    if (source.num_pages != sources[0].num_pages || source.page_size != sources[0].page_size) {
      tensor.refuse("shape [" + std::to_string(sources[0].num_pages) + ", " +
                        std::to_string(sources[0].page_size) + ", ...], like " + names_[0],
                    tensor.shape_text());
    }
    tensor.expect_memory();
    const py::object& view = views_.emplace_back(object.attr("detach")());
    if (storages.insert(view.attr("untyped_storage")().attr("data_ptr")().cast<uintptr_t>()).second)
      watched_.push_back({view, address_of(view), names_.back().c_str()});
  }
  config.sources = sources.data();
  config.num_sources = int64_t(sources.size());
  int64_t state_bytes, log_bytes;
  check(guard_sizes(config, &state_bytes, &log_bytes));
  memory_ = allocate(views_[0].attr("device"), state_bytes, log_bytes);
  void* state = call.tensor(py::object(memory_[0]), "state").expect_shape({state_bytes}).data();
  void* log = Tensor(memory_[1], "log").expect_shape({log_bytes}).data();
  Guard* created = nullptr;
  call.run([&](const Device& device) { return guard_create(config, state, log, device, &created); });
  guard_.reset(created);
  place_ = call.place();
  page_size_ = sources[0].page_size;
}

Call GuardedCache::checked_call() {
  for (const Held& source : watched_) source.expect_in_place("Make a new Guard");
  return call();
}

Call GuardedCache::export_call() {
  Call result = call();
  GuardStats stats;
  check(guard_stats(guard(), &stats));
  const auto in_place = [](const Held& source) { return address_of(source.tensor) == source.address; };
  if (!stats.keeps_tags || std::all_of(watched_.begin(), watched_.end(), in_place)) return result;
  std::vector<Source> sources;
  for (size_t index = 0; index < views_.size(); ++index)
    sources.push_back(read_view(result.tensor(views_[index], names_[index].c_str()).expect_memory()));
  // From here on they count as moved, even if they come back to where they were.
  for (Held& source : watched_) source.address = in_place(source) ? source.address : this;
  result.run([&](const Device& device) { return guard_move_sources(guard(), sources.data(), device); });
  return result;
}

Call GuardedCache::call() {
  Call result = bare_call();
  streams_.note(result, memory_, [&] {
    py::list views;
    for (const Held& source : watched_) views.append(source.tensor);
    return views;
  });
  return result;
}

}  // namespace kvcanary::bindings
