// Validates a GuardConfig and lays its tables out in the caller's memory.
#include <cinttypes>
#include <memory>
#include <vector>

#include "guard/batch.h"
#include "guard/calls.h"
#include "guard/evidence.h"
#include "guard/handle.h"
#include "guard/plan.h"
#include "guard/setup.h"

namespace kvcanary {
namespace {

using namespace guard;

constexpr int64_t kMaxSlots = int64_t{1} << 30;
constexpr int64_t kMaxLogCapacity = 1 << 16;

struct Blueprint {
  std::vector<Layout> layouts;
  std::vector<int64_t> reserved_pages;
  State state = State();
  Plan plan;
  bool check_padding;
  int64_t elements_per_slot = 0;
  int64_t state_bytes, log_bytes;

  Blueprint(const GuardConfig& given, void* state_memory, void* log_memory) {
    const GuardConfig config = upgraded(given);
    require_between("the number of sources", config.num_sources, 1, kMaxGuardSources);
    require_between("scrub_period", config.scrub_period, 0, INT32_MAX);
    require_between("window", config.window, 0, kMaxPosition / 2);
    const int64_t ring_size = config.ring_size ? config.ring_size : config.window;
    KVC_REQUIRE(config.window || !ring_size, "ring_size: expected none, as there is no window");
    require_between("ring_size", ring_size, config.window, kMaxPosition / 2);
    state.ring_size = int32_t(ring_size);
    require_between("log_capacity", config.log_capacity, 1, kMaxLogCapacity);
    read_sources(config);
    read_reserved_pages(config);
    check_padding = config.check_padding != 0;
    state.check_stale_bytes = config.check_stale_bytes != 0;
    state.window = int32_t(config.window);
    state.log.capacity = uint32_t(config.log_capacity);
    state.log.source_words = uint32_t(ceil_div<int64_t>(config.num_sources, 64));
    state.schedule.scrubs = config.scrub_period > 0;
    carve({}, {});  // with no plan yet, it measures the other tables
    plan = make_plan({layouts, elements_per_slot, config.scrub_period, config.window,
                      double(state_bytes) / state.num_slots});
    state.schedule = plan.schedule;
    state.digests = plan.digests;
    state.tile_slots = slots_per_tile();
    carve(Carver{reinterpret_cast<uintptr_t>(state_memory)}, Carver{reinterpret_cast<uintptr_t>(log_memory)});
  }

  void read_sources(const GuardConfig& config) {
    for (int64_t index = 0; index < config.num_sources; ++index) {
      const Source source = source_at(config.sources, index);
      const Layout& layout = layouts.emplace_back(make_layout(source));
      KVC_REQUIRE(layout.num_slots == layouts[0].num_slots && layout.page_size == layouts[0].page_size,
                  "source %" PRId64 ": expected source 0's num_pages and page_size", index);
      state.bytes_per_slot += layout.bytes;
      state.interleaved |= layout.interleaves_slots();
      elements_per_slot += layout.bytes / source.element_bytes;
    }
    require_between("the number of slots", layouts[0].num_slots, 1, kMaxSlots);
    require_between("page_size", layouts[0].page_size, 1, 1 << 24);
    state.num_slots = layouts[0].num_slots;
    state.page_size = Divisor(uint32_t(layouts[0].page_size));
  }

  void read_reserved_pages(const GuardConfig& config) {
    require_between("num_reserved_pages", config.num_reserved_pages, 0,
                    config.reserved_pages ? kMaxSlots : 0);
    reserved_pages.assign(config.reserved_pages, config.reserved_pages + config.num_reserved_pages);
    for (int64_t page : reserved_pages) require_between("reserved_pages", page, 0, state.num_pages() - 1);
    state.num_reserved_pages = config.num_reserved_pages;
  }

  // Enough slots to give each of a block's threads a row, and a whole run where neighbours share cache lines.
  int32_t slots_per_tile() const {
    const int wanted = std::max<int>(kTileRows / int(layouts.size()), state.interleaved ? kRunLength : 1);
    return std::min(wanted, kEvidenceWordsPerTile / evidence_words(state));
  }

  void carve(Carver device, Carver host) {
    const int64_t slots = state.num_slots, pages = state.num_pages();
    state.control = device.take<Control>(1);
    state.sources = {device.take<Layout>(layouts.size()), int(layouts.size())};
    state.reserved_pages = device.take<int64_t>(state.num_reserved_pages);
    state.links = device.take<Link>(slots);
    state.positions = device.take<int32_t>(slots);
    state.identities = device.take<int64_t>(slots);
    state.writers = device.take<uint64_t>(slots);
    state.scrub = device.take<uint64_t>(slots);
    state.intact_at = device.take<uint32_t>(slots);
    state.reported = device.take<uint16_t>(slots);
    state.queue = device.take<QueuedSlot>(slots);
    state.digests.table = device.take<char>(slots * state.digests.bytes_per_slot());
    state.digests.group_of = device.take<uint8_t>(layouts.size());
    const uint16_t* sources = device.take<uint16_t>(layouts.size());
    for (Rotation& rotation : state.schedule.rotations) {
      rotation.sources = sources;
      sources += rotation.num_sources;
      rotation.samples = device.take<uint64_t>(rotation.sample_capacity);
      rotation.running_checksums =
          device.take<uint64_t>(state.schedule.scrubs && rotation.num_groups ? slots : 0);
    }
    state.visits = state.schedule.scrubs && pages < slots ? device.take<uint64_t>(pages) : nullptr;
    state.bad_pages = {device.take<uint64_t>(ceil_div<int64_t>(pages, 64))};
    state.later_pages = {device.take<uint64_t>(ceil_div<int64_t>(pages, 64))};
    state.log.cells = device.take<LogCell>(kShares * state.log.cells_per_share());
    state.host = host.take<HostHeader>(1);
    state.log.entries = host.take<char>(state.log.ring_size() * state.log.entry_bytes());
    state_bytes = device.used;
    log_bytes = host.used;
  }
};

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
    expect_blocks(state_memory, log);
    const Blueprint blueprint(config, state_memory, log);
    auto guard = std::make_unique<Guard>();
    guard->state = blueprint.state;
    guard->check_padding = blueprint.check_padding;
    guard->kind = device.kind;
    guard->ordinal = device.ordinal;
    State& state = guard->state;
    state.log.cursor = &state.control->log;
    state.log.taken = &state.host->taken;
    dispatch(device, [&](auto backend) {
      connect(backend, *guard);
      std::memset(log, 0, blueprint.log_bytes);
      zero(backend, state_memory, blueprint.state_bytes);
      const auto fill = [&](const void* table, const auto& values) {
        upload(backend, table, values.data(), values.size() * sizeof(values[0]));
      };
      fill(state.sources.items, blueprint.layouts);
      fill(state.reserved_pages, blueprint.reserved_pages);
      fill(state.schedule.rotations[0].sources, blueprint.plan.sources);
      fill(state.digests.group_of, blueprint.plan.group_of);
      SlotCalls<decltype(backend)>{backend, state}.initialise();
    });
    *result = guard.release();
  });
}

Status guard_move_sources(Guard* guard, const Source* sources, const Device& device) {
  return at_boundary([&] {
    KVC_REQUIRE(guard, "guard: expected a Guard, got null");
    expect_own_device(*guard, device);
    const State& state = guard->state;
    std::vector<Layout> layouts;
    int64_t bytes = 0;
    for (int index = 0; index < state.sources.count; ++index) {
      const Layout& layout = layouts.emplace_back(make_layout(source_at(sources, index)));
      KVC_REQUIRE(layout.num_slots == state.num_slots && layout.page_size == state.page_size.value,
                  "source %d: expected the num_pages and page_size that the Guard was created with", index);
      bytes += layout.bytes;
    }
    KVC_REQUIRE(bytes == state.bytes_per_slot, "sources: expected %" PRId64 " bytes a slot, got %" PRId64,
                state.bytes_per_slot, bytes);
    const CallLock lock(*guard);
    follow_last_step(*guard, device);
    dispatch(device, [&](auto backend) {
      upload(backend, state.sources.items, layouts.data(), layouts.size() * sizeof(Layout));
    });
  });
}

void guard_destroy(Guard* guard) { delete guard; }

}  // namespace kvcanary
