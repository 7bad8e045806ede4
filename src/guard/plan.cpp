#include "guard/plan.h"

#include <algorithm>
#include <numeric>

namespace kvcanary::guard {
namespace {

// Whole digests are kept where they take no more than this, however small the cache's rows.
constexpr int64_t kSmallTable = 1 << 20;
// Under this period, closing a group's checksum in time would take too much of the cycle.
constexpr uint32_t kShortestPeriodForTags = 16;

// With `groups` of 0, for whole digests.
Plan plan_cycle(const CacheShape& shape, uint32_t cycle, uint32_t groups) {
  Plan plan = Plan();
  const auto count = uint32_t(shape.layouts.size());
  const int64_t num_slots = shape.layouts[0].num_slots;
  plan.schedule.scrubs = shape.scrub_period > 0;
  plan.schedule.cycle = Divisor(cycle);
  plan.digests.num_sources = count;
  plan.group_of.resize(count);
  plan.sources.resize(count);
  std::iota(plan.sources.begin(), plan.sources.end(), 0);
  const auto is_plain = [&](uint16_t source) { return !shape.layouts[source].interleaves_slots(); };
  const auto plain = uint32_t(std::stable_partition(plan.sources.begin(), plan.sources.end(), is_plain) -
                              plan.sources.begin());
  const bool both_kinds = 0 < plain && plain < count;

  for (uint32_t index = 0, first = 0; first < count; ++index) {
    Rotation& rotation = plan.schedule.rotations[index];
    rotation.staggered = first < plain;
    rotation.num_sources = rotation.staggered ? plain : count - plain;
    rotation.bundle_size =
        ceil_div(rotation.num_sources, std::clamp<uint32_t>(cycle / 2, 1, 1 << kBundleBits));
    rotation.num_bundles = ceil_div(rotation.num_sources, rotation.bundle_size);
    const int64_t mean = num_slots * rotation.num_bundles / cycle;
    rotation.sample_capacity =
        plan.schedule.scrubs ? uint32_t(std::min(mean + mean / 8 + 4096, 2 * num_slots)) : 0;
    if (groups > 0) {
      const uint32_t share = both_kinds ? std::clamp<uint32_t>(groups / 2, 2, 4) : groups;
      rotation.bundles_per_group = Divisor(ceil_div(rotation.num_bundles, share));
      rotation.first_group = plan.digests.num_groups;
      rotation.num_groups = ceil_div(rotation.num_bundles, rotation.bundles_per_group.value);
      plan.digests.num_groups += rotation.num_groups;
      for (uint32_t nth = 0; nth < rotation.num_sources; ++nth) {
        plan.group_of[plan.sources[first + nth]] =
            uint8_t(rotation.first_group + rotation.bundles_per_group.quotient(nth / rotation.bundle_size));
      }
    }
    first += rotation.num_sources;
  }
  return plan;
}

// A change that a tag misses is found when its group's checksum is next complete: at worst, after a cycle and
// a group.
uint32_t longest_delay(const Schedule& schedule) {
  uint32_t group = 0;
  for (const Rotation& rotation : schedule.rotations) {
    if (rotation.num_bundles > 0)
      group = std::max(
          group, ceil_div(rotation.bundles_per_group.value * schedule.cycle.value, rotation.num_bundles));
  }
  return schedule.cycle.value + group + 1;
}

Plan plan_tags(const CacheShape& shape, uint32_t period, uint32_t groups) {
  for (uint32_t cycle = period;; --cycle) {
    Plan plan = plan_cycle(shape, cycle, groups);
    if (!plan.schedule.scrubs || longest_delay(plan.schedule) <= period) return plan;
  }
}

double bytes_per_slot(const CacheShape& shape, const Plan& plan) {
  double bytes = shape.other_bytes_per_slot + plan.digests.bytes_per_slot();
  for (const Rotation& rotation : plan.schedule.rotations) {
    bytes += 8.0 * rotation.sample_capacity / shape.layouts[0].num_slots;
    if (plan.schedule.scrubs && rotation.num_groups > 0) bytes += 8;  // the running checksum
  }
  return bytes;
}

}  // namespace

Plan make_plan(const CacheShape& shape) {
  // A slot stays in a window for at most so many steps, and in a ring the last of them overwrites it.
  const auto period = uint32_t(
      std::min<int64_t>({shape.scrub_period ? shape.scrub_period : 128,
                         shape.window ? std::max<int64_t>(shape.window - 1, 1) : INT32_MAX, 1 << kTurnBits}));
  int64_t cache_bytes = 0;
  for (const Layout& layout : shape.layouts) cache_bytes += layout.bytes;
  // 1% of what the cache takes, or would take in 16 bits.
  const double budget = std::max(cache_bytes, 2 * shape.elements_per_slot) / 100.0;

  const Plan whole = plan_cycle(shape, period, 0);
  if (bytes_per_slot(shape, whole) <= budget || (whole.schedule.scrubs && period < kShortestPeriodForTags) ||
      whole.digests.bytes_per_slot() * shape.layouts[0].num_slots <= kSmallTable)
    return whole;

  // More groups leave a longer cycle, and so fewer bytes a step. Where none fit, four are a fair middle.
  uint32_t groups = kMaxGroups;
  while (groups >= 2 && bytes_per_slot(shape, plan_tags(shape, period, groups)) > budget) --groups;
  const Plan tags = plan_tags(shape, period, groups >= 2 ? groups : 4);
  return bytes_per_slot(shape, tags) < bytes_per_slot(shape, whole) ? tags : whole;
}

}  // namespace kvcanary::guard
