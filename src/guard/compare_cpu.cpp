#include "common/parallel.h"
#include "digest/hash_cpu.h"
#include "guard/compare.h"

namespace kvcanary::guard {

void compare(Cpu cpu, const State& state, const Comparison& comparison) {
  const Layouts layouts = comparison.layouts(state);
  const auto process = [&](CpuTile& tile) {
    tile.hash(layouts, false, [&](int i, int source, RowDigest found) {
      comparison.visit(state, tile.item[i], tile.slot[i], source, found);
    });
  };
  parallel_for(cpu, comparison.list.count, hash_grain(layouts), [&](int64_t begin, int64_t end) {
    for_each_tile(begin, end, [&](int64_t item) { return comparison.slot_of(state, item); }, process);
  });
}

}  // namespace kvcanary::guard
