// Validates a GuardConfig and lays its tables out in the caller's memory.
#include <cinttypes>
#include <memory>
#include <vector>

#include "guard/calls.h"
#include "guard/handle.h"

namespace kvcanary {
namespace {

using namespace guard;

constexpr int64_t kAlignment = 64;
constexpr int64_t kMaxSlots = int64_t{1} << 30;
constexpr int64_t kMaxLogCapacity = 1 << 16;

void require_between(const char* name, int64_t value, int64_t low, int64_t high) {
  KVC_REQUIRE(low <= value && value <= high, "%s: expected %" PRId64 " to %" PRId64 ", got %" PRId64, name,
              low, high, value);
}

// Hands out aligned pieces of a block. With no block, it only measures.
struct Carver {
  uintptr_t base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* piece = reinterpret_cast<T*>(base + used);
    used += round_up<int64_t>(count * sizeof(T), kAlignment);
    return piece;
  }
};

struct Blueprint {
  std::vector<Layout> layouts;
  std::vector<int64_t> reserved_pages;
  Guard guard = Guard();
  int64_t state_bytes, log_bytes;

  Blueprint(const GuardConfig& given, void* state_memory, void* log_memory) {
    const GuardConfig config = upgraded(given);
    require_between("the number of sources", config.num_sources, 1, kMaxGuardSources);
    require_between("scrub_period", config.scrub_period, 0, INT32_MAX);
    require_between("window", config.window, 0, kMaxPosition / 2);
    const int64_t ring_size = config.ring_size ? config.ring_size : config.window;
    KVC_REQUIRE(config.window || !ring_size, "ring_size: expected none, as there is no window");
    require_between("ring_size", ring_size, config.window, kMaxPosition / 2);
    guard.state.ring_size = int32_t(ring_size);
    require_between("log_capacity", config.log_capacity, 1, kMaxLogCapacity);
    read_sources(config);
    read_reserved_pages(config);
    guard.check_padding = config.check_padding != 0;
    guard.state.check_stale_bytes = config.check_stale_bytes != 0;
    guard.state.scrub_period = uint32_t(config.scrub_period);
    guard.state.window = int32_t(config.window);
    guard.state.log.capacity = uint32_t(config.log_capacity);
    guard.state.log.source_words = uint32_t(ceil_div<int64_t>(config.num_sources, 64));
    carve(Carver{reinterpret_cast<uintptr_t>(state_memory)}, Carver{reinterpret_cast<uintptr_t>(log_memory)});
  }

  void read_sources(const GuardConfig& config) {
    for (int64_t index = 0; index < config.num_sources; ++index) {
      const Layout& layout = layouts.emplace_back(make_layout(source_at(config.sources, index)));
      KVC_REQUIRE(layout.num_slots == layouts[0].num_slots && layout.page_size == layouts[0].page_size,
                  "source %" PRId64 ": expected source 0's num_pages and page_size", index);
      guard.bytes_per_slot += layout.bytes;
    }
    require_between("the number of slots", layouts[0].num_slots, 1, kMaxSlots);
    require_between("page_size", layouts[0].page_size, 1, 1 << 24);
    guard.state.num_slots = layouts[0].num_slots;
    guard.state.page_size = Divisor(uint32_t(layouts[0].page_size));
  }

  void read_reserved_pages(const GuardConfig& config) {
    require_between("num_reserved_pages", config.num_reserved_pages, 0,
                    config.reserved_pages ? kMaxSlots : 0);
    reserved_pages.assign(config.reserved_pages, config.reserved_pages + config.num_reserved_pages);
    for (int64_t page : reserved_pages) require_between("reserved_pages", page, 0, num_pages() - 1);
    guard.state.num_reserved_pages = config.num_reserved_pages;
  }

  int64_t num_pages() const { return guard.state.num_slots / guard.state.page_size.value; }

  void carve(Carver device, Carver host) {
    State& state = guard.state;
    const int64_t slots = state.num_slots;
    state.control = device.take<Control>(1);
    state.sources = {device.take<Layout>(layouts.size()), int(layouts.size())};
    state.reserved_pages = device.take<int64_t>(state.num_reserved_pages);
    state.records = device.take<Record>(slots);
    state.digests = device.take<uint64_t>(slots * state.sources.count);
    state.identities = device.take<int64_t>(slots);
    state.writers = device.take<uint64_t>(slots);
    state.claims = device.take<uint64_t>(slots);
    state.due = device.take<uint32_t>(slots);
    state.queue = device.take<uint32_t>(slots);
    state.clocks = device.take<uint64_t>(num_pages());
    state.log.cells = device.take<LogCell>(kShares * state.log.cells_per_share());
    state.host = host.take<HostHeader>(1);
    state.log.entries = host.take<char>(state.log.ring_size() * state.log.entry_bytes());
    state_bytes = device.used;
    log_bytes = host.used;
  }
};

bool aligned(void* memory) { return memory && reinterpret_cast<uintptr_t>(memory) % kAlignment == 0; }

}  // namespace

Status guard_sizes(const GuardConfig& config, int64_t* state_bytes, int64_t* log_bytes) {
  return at_boundary([&] {
    KVC_REQUIRE(state_bytes && log_bytes, "the result pointers are null");
    const Blueprint blueprint(config, nullptr, nullptr);
    *state_bytes = blueprint.state_bytes;
    *log_bytes = blueprint.log_bytes;
  });
}

Status guard_create(const GuardConfig& config, void* state_memory, void* log, const Device& device,
                    Guard** result) {
  return at_boundary([&] {
    KVC_REQUIRE(result, "the result pointer is null");
    KVC_REQUIRE(aligned(state_memory) && aligned(log),
                "state and log: expected memory aligned to 64 bytes, got %p and %p", state_memory, log);
    const Blueprint blueprint(config, state_memory, log);
    auto guard = std::make_unique<Guard>(blueprint.guard);
    guard->kind = device.kind;
    guard->ordinal = device.ordinal;
    State& state = guard->state;
    state.log.cursor = &state.control->log;
    state.log.taken = &state.host->taken;
    dispatch(device, [&](auto backend) {
      check_log_memory(backend, log);
      std::memset(log, 0, blueprint.log_bytes);
      zero(backend, state_memory, blueprint.state_bytes);
      upload(backend, state.sources.items, blueprint.layouts.data(),
             blueprint.layouts.size() * sizeof(Layout));
      upload(backend, state.reserved_pages, blueprint.reserved_pages.data(),
             state.num_reserved_pages * sizeof(int64_t));
      SlotCalls<decltype(backend)>{backend, state}.initialise();
    });
    *result = guard.release();
  });
}

void guard_destroy(Guard* guard) { delete guard; }

}  // namespace kvcanary
