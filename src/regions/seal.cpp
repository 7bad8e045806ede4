// The Seal's entry points.
#include "regions/seal.h"

#include "common/region.h"
#include "regions/handle.h"
#include "regions/passes.h"

namespace kvcanary {

using namespace regions;

struct Seal : Handle {
  static constexpr int64_t kMaxTensors = 1 << 18, kMaxBytes = int64_t{1} << 42;

  SealTables tables = {};
  std::vector<View> views;
  std::vector<int64_t> first_chunks = {0}, small_chunks;

  Seal(const SealConfig& config, Blocks memory) : Handle{memory} {
    guard::require_between("the number of tensors", config.num_tensors, 1, kMaxTensors);
    guard::require_between("scrub_period", config.scrub_period, 1, INT32_MAX);
    for (int64_t index = 0; index < config.num_tensors; ++index) {
      const int64_t bytes = views.emplace_back(view_of_tensor(source_at(config.tensors, index))).bytes;
      if (0 < bytes && bytes <= kSmallBytes) small_chunks.push_back(first_chunks.back());
      first_chunks.push_back(first_chunks.back() + ceil_div(bytes, kChunkBytes));
      tables.bytes += bytes;
    }
    guard::require_between("the tensors' bytes", tables.bytes, 1, kMaxBytes);
    tables.num_tensors = config.num_tensors;
    tables.num_small = int64_t(small_chunks.size());
    tables.num_chunks = first_chunks.back();
    tables.period = config.scrub_period;
    tables.ledger = blocks.take_ledger(config.num_tensors, 0);  // room for all, so that no name is lost
    tables.views = blocks.device.take<View>(views.size());
    tables.first_chunks = blocks.device.take<int64_t>(first_chunks.size());
    tables.small_chunks = blocks.device.take<int64_t>(small_chunks.size());
    tables.digests = blocks.device.take<uint64_t>(tables.num_chunks);
    tables.tensors = blocks.device.take<SealedTensor>(views.size());
    tables.any_differs = blocks.device.take<uint32_t>(1);
  }

  void initialise(auto backend) const {
    fill(backend, tables.views, views);
    fill(backend, tables.first_chunks, first_chunks);
    fill(backend, tables.small_chunks, small_chunks);
    update(backend, 0, tables.num_tensors);
  }

  void update(auto backend, int64_t first, int64_t count) const {
    const HashSealed pass = {tables, SealCall::kUpdate, first_chunks[first], first_chunks[first + count]};
    run_items(backend, pass, pass.count(), nullptr);
  }

  void compare(auto backend, SealCall call) const {
    const HashSealed pass = {tables, call, 0, tables.num_chunks};
    run_items(backend, pass, pass.count(), &tables.ledger.device->counters.bytes_checked);
    run_team(backend, CloseSeal{tables, call});
  }
};

Status seal_sizes(const SealConfig& config, int64_t* state_bytes, int64_t* log_bytes) {
  return measure<Seal>(config, state_bytes, log_bytes);
}

Status seal_create(const SealConfig& config, void* state, void* log, const Device& device, Seal** seal) {
  return create(config, state, log, device, seal);
}

void seal_destroy(Seal* seal) { delete seal; }

Status seal_move(Seal* seal, const Source* tensors, const Device& device) {
  return run(seal, device, [&](auto backend) {
    expect_no_capture(backend, "the move of a sealed tensor");
    std::vector<View> views;
    for (const View& old : seal->views) {
      const View& view = views.emplace_back(view_of_tensor(source_at(tensors, views.size())));
      KVC_REQUIRE(view.bytes == old.bytes, "tensor %zu: expected %" PRId64 " bytes, got %" PRId64,
                  views.size() - 1, old.bytes, view.bytes);
    }
    fill(backend, seal->tables.views, views);
  });
}

Status seal_check(Seal* seal, const Device& device) {
  return run(seal, device, [&](auto backend) { seal->compare(backend, SealCall::kCheck); });
}

Status seal_audit(Seal* seal, const Device& device) {
  return run(seal, device, [&](auto backend) { seal->compare(backend, SealCall::kAudit); });
}

Status seal_update(Seal* seal, int64_t first, int64_t count, const Device& device) {
  return run(seal, device, [&](auto backend) {
    guard::require_between("first", first, 0, seal->tables.num_tensors);
    guard::require_between("count", count, 0, seal->tables.num_tensors - first);
    seal->update(backend, first, count);
  });
}

Status seal_next_violation(Seal* seal, Violation* violation) {
  return next_violation(seal, violation, nullptr);
}

Status seal_stats(const Seal* seal, RegionStats* stats) { return read_stats(seal, stats); }

Status tensor_digest(const Source& tensor, uint64_t* digest, const Device& device) {
  return at_boundary([&] {
    const Region output("digest", digest, sizeof(*digest), 1);
    const DigestTensor pass = {view_of_tensor(upgraded(tensor)), digest};
    dispatch(device, [&](auto backend) {
      guard::zero(backend, digest, sizeof(*digest));
      run_items(backend, pass, pass.count(), nullptr);
    });
  });
}

}  // namespace kvcanary
