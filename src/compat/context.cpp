#include "compat/context.h"

#include <cinttypes>

namespace kvcanary {
namespace {

constexpr int32_t kMaxSources = 1 << 20;  // keeps a tile's row count in 32 bits

bool aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 8 == 0; }

void validate(const CanaryContext& given) {
  KVC_REQUIRE(given.num_slots >= 0 && (given.records || given.num_slots == 0),
              "records: expected memory for %" PRId64 " slots", given.num_slots);
  KVC_REQUIRE(aligned(given.records) && given.record_stride >= kRecordBytes && given.record_stride % 8 == 0,
              "records: expected 8-byte aligned rows of at least 32 bytes, got %p with stride %" PRId64,
              given.records, given.record_stride);
  KVC_REQUIRE(given.ring_capacity >= 0 && (given.violation_ring || given.ring_capacity == 0),
              "violation_ring: expected memory for %" PRId64 " rows", given.ring_capacity);
  KVC_REQUIRE(given.violation_write_index && given.slot_run_counter && given.kernel_run_counter,
              "violation_write_index, slot_run_counter and kernel_run_counter: expected memory, got null");
  KVC_REQUIRE(in_range(int(given.hash_mode), 3), "hash_mode: expected 0, 1 or 2, got %d",
              int(given.hash_mode));
  KVC_REQUIRE(in_range(given.num_sources, kMaxSources + 1), "num_sources: expected 0 to %d, got %d",
              kMaxSources, given.num_sources);
}

void store_layouts(Cpu, const LayoutBatch& batch, Layout* target) {
  std::copy_n(batch.items, batch.count, target);
}

template <class Backend>
Context build(Backend backend, const CanaryContext& given) {
  validate(given);
  Context context = {.records = static_cast<char*>(given.records),
                     .num_slots = given.num_slots,
                     .record_stride = given.record_stride,
                     .hashable_slots = given.num_slots,
                     .tag = given.tag,
                     .ring = given.violation_ring,
                     .ring_capacity = given.ring_capacity,
                     .ring_index = given.violation_write_index,
                     .slot_run_counter = given.slot_run_counter,
                     .kernel_run_counter = given.kernel_run_counter,
                     .assert_chain_positions = given.enable_chain_position_assert,
                     .num_sources = given.hash_mode == HashMode::kNone ? 0 : given.num_sources,
                     .spilled = nullptr,
                     .inlined = {}};
  const auto layout = [&](int index) {
    const Layout made = make_layout(source_at(given.sources, index),
                                    given.hash_mode == HashMode::kPartial ? kDigestBlock : kMaxSlotBytes);
    context.hashable_slots = std::min(context.hashable_slots, made.num_slots);
    return made;
  };
  if (context.num_sources <= kInlineSources) {
    for (int index = 0; index < context.num_sources; ++index) context.inlined[index] = layout(index);
    return context;
  }

  KVC_REQUIRE(given.scratch && aligned(given.scratch),
              "scratch: %d sources need %" PRId64 " bytes of it, 8-byte aligned", given.num_sources,
              canary_scratch_bytes(given.num_sources));
  auto* table = static_cast<Layout*>(given.scratch);
  for (int first = 0; first < context.num_sources; first += LayoutBatch::kCapacity) {
    LayoutBatch batch = {std::min(LayoutBatch::kCapacity, context.num_sources - first), {}};
    for (int i = 0; i < batch.count; ++i) batch.items[i] = layout(first + i);
    store_layouts(backend, batch, table + first);
  }
  context.spilled = table;
  return context;
}

}  // namespace

int64_t canary_scratch_bytes(int32_t num_sources) {
  return num_sources > kInlineSources ? num_sources * int64_t{sizeof(Layout)} : 0;
}

Context make_context(Cpu cpu, const CanaryContext& given) { return build(cpu, upgraded(given)); }
#if KVC_WITH_CUDA
Context make_context(Cuda cuda, const CanaryContext& given) { return build(cuda, upgraded(given)); }
#endif

}  // namespace kvcanary
