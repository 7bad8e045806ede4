#include "compat/verify.h"

#include "common/parallel.h"
#include "digest/hash_cpu.h"

namespace kvcanary {
namespace {

// Threads hash a stretch of entries; one thread then checks it, so that rows come in entry order.
constexpr int64_t kStretch = 2048;

void verify(Cpu cpu, const Context& context, const VerifyParams& plan) {
  const int64_t count = entries_to_verify(plan);
  atomic_add(context.kernel_run_counter, 1);
  atomic_add(context.slot_run_counter, count);
  const int64_t grain = hash_grain(context.sources());
  for (int64_t first = 0; first < count; first += kStretch) {
    const int64_t length = std::min(kStretch, count - first);
    int64_t hashed[kStretch];
    uint64_t kv[kStretch];
    for (int64_t i = 0; i < length; ++i) hashed[i] = slot_to_hash(context, plan, first + i);
    parallel_for(cpu, length, grain, [&](int64_t begin, int64_t end) {
      for_each_tile(
          begin, end, [&](int64_t i) { return hashed[i]; },
          [&](CpuTile& tile) {
            tile.hash(context.sources());
            for (int i = 0; i < tile.count; ++i) kv[tile.item[i]] = tile.kv[i];
          });
    });
    for (int64_t i = 0; i < length; ++i) {
      EntryCheck check = check_entry(context, plan, first + i);
      if (hashed[i] >= 0) check.compare_kv(kv[i]);
      context.report(check.row);
    }
  }
}

}  // namespace

Status canary_verify(const CanaryContext& context, const VerifyParams& params, const Device& device) {
  return at_boundary([&] {
    const VerifyParams plan = validated_plan(params);
    dispatch(device, [&](auto backend) { verify(backend, make_context(backend, context), plan); });
  });
}

}  // namespace kvcanary
