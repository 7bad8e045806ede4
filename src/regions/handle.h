// What the handles of this folder share: their device, their lock, and the host's side of a Ledger.
#pragma once

#include "guard/calls.h"
#include "guard/handle.h"
#include "guard/setup.h"
#include "kvcanary/seal.h"
#include "regions/ledger.h"

namespace kvcanary::regions {

// Hands out the pieces of both blocks of memory.
struct Blocks {
  guard::Carver device, host;

  Blocks(void* state, void* log)
      : device{reinterpret_cast<uintptr_t>(state)}, host{reinterpret_cast<uintptr_t>(log)} {}

  Ledger take_ledger(int64_t capacity, int64_t source_words) {
    Ledger ledger = {{}, device.take<Ledger::OnDevice>(1), host.take<Ledger::OnHost>(1)};
    guard::Log& log = ledger.log;
    log.capacity = uint32_t(capacity);
    log.source_words = uint32_t(source_words);
    log.cursor = reinterpret_cast<guard::LogCursor*>(ledger.device);  // each is its struct's first member
    log.taken = reinterpret_cast<uint64_t*>(ledger.host);
    log.cells = device.take<guard::LogCell>(guard::kShares * log.cells_per_share());
    log.entries = host.take<char>(log.ring_size() * log.entry_bytes());
    return ledger;
  }
};

struct Handle {
  Blocks blocks;
  Device place = {};
  std::mutex mutex = {};
};

template <class Backend>
void expect_no_capture(Backend backend, const char* what) {
  KVC_REQUIRE(!guard::is_capturing(backend), "%s cannot be captured in a graph", what);
}

template <class Backend, class T>
void fill(Backend backend, const T* table, const std::vector<T>& values) {
  guard::upload(backend, table, values.data(), values.size() * sizeof(T));
}

// A `Kind` is a Handle that is made from a config and Blocks, and has `tables.ledger` and `initialise`.
template <class Kind, class Config>
Status measure(const Config& config, int64_t* state_bytes, int64_t* log_bytes) {
  return at_boundary([&] {
    KVC_REQUIRE(state_bytes && log_bytes, "the result pointers are null");
    const Kind measured(upgraded(config), Blocks(nullptr, nullptr));
    *state_bytes = measured.blocks.device.used;
    *log_bytes = measured.blocks.host.used;
  });
}

template <class Kind, class Config>
Status create(const Config& config, void* state, void* log, const Device& device, Kind** result) {
  return at_boundary([&] {
    KVC_REQUIRE(result, "the result pointer is null");
    guard::expect_blocks(state, log);
    auto handle = std::make_unique<Kind>(upgraded(config), Blocks(state, log));
    handle->place = device;
    dispatch(device, [&](auto backend) {
      expect_no_capture(backend, "the creation of a handle");
      guard::expect_writable_log(backend, log);
      std::memset(log, 0, handle->blocks.host.used);
      guard::zero(backend, state, handle->blocks.device.used);
      handle->initialise(backend);
    });
    *result = handle.release();
  });
}

inline void expect_own_device(const Handle& handle, const Device& device) {
  KVC_REQUIRE(device.kind == handle.place.kind &&
                  (device.kind == DeviceKind::kCpu || device.ordinal == handle.place.ordinal),
              "device: expected the one that this handle was created on");
}

// Calls `body(backend)`.
template <class Body>
Status run(Handle* handle, const Device& device, Body&& body) {
  return at_boundary([&] {
    KVC_REQUIRE(handle, "the handle is null");
    expect_own_device(*handle, device);
    const guard::CallLock lock(handle->mutex);
    dispatch(device, body);
  });
}

template <class Kind>
Status next_violation(Kind* handle, Violation* violation, uint64_t* source_bits) {
  return at_boundary([&] {
    KVC_REQUIRE(handle, "the handle is null");
    guard::take_violation(handle->tables.ledger.log, violation, source_bits);
  });
}

template <class Kind>
Status read_stats(const Kind* handle, RegionStats* stats) {
  return at_boundary([&] {
    KVC_REQUIRE(handle, "the handle is null");
    const Counters seen = handle->tables.ledger.host->counters;
    deliver(RegionStats{sizeof(RegionStats), seen.steps, seen.slots_recorded, seen.slots_checked,
                        seen.slots_skipped, seen.slots_without_history, seen.bytes_checked,
                        seen.bytes_skipped, seen.violations_found, seen.violations_dropped},
            stats);
  });
}

}  // namespace kvcanary::regions
