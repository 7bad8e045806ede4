// Digests on the CPU. One digest is a serial chain of multiplies, so vector lanes take different slots.
#pragma once

#include <algorithm>
#include <array>

#include "digest/layout.h"
#include "digest/record.h"

namespace kvcanary {

constexpr int kCpuTile = 16;

using TileDigests = std::array<RowDigest, kCpuTile>;

// One source's digests of `count` (1 to kCpuTile) valid slots.
TileDigests digest_slots(const Layout& layout, const int64_t* slots, int count, bool find_non_finite);

// Up to kCpuTile slots, gathered so that they are hashed side by side.
struct CpuTile {
  int count = 0;
  int64_t item[kCpuTile];  // the caller's name for each
  int64_t slot[kCpuTile];
  uint64_t kv[kCpuTile];

  // Fills `kv`, and calls `visit(index, source, row_digest)` on the way.
  template <class Visit>
  void hash(Layouts sources, bool find_non_finite, Visit&& visit) {
    std::fill_n(kv, count, 0);
    for (int source = 0; source < sources.count; ++source) {
      const TileDigests found = digest_slots(sources.items[source], slot, count, find_non_finite);
      for (int i = 0; i < count; ++i) {
        kv[i] = mix(kv[i] ^ found[i].digest);
        visit(i, source, found[i]);
      }
    }
  }

  void hash(Layouts sources) {
    hash(sources, false, [](int, int, RowDigest) {});
  }
};

// Calls `process(tile)` for the items in [begin, end) whose `slot_of(item)` is not negative.
template <class SlotOf, class Process>
void for_each_tile(int64_t begin, int64_t end, SlotOf&& slot_of, Process&& process) {
  for (int64_t item = begin; item < end;) {
    CpuTile tile;
    for (; item < end && tile.count < kCpuTile; ++item) {
      tile.item[tile.count] = item;
      tile.slot[tile.count] = slot_of(item);
      tile.count += tile.slot[tile.count] >= 0;
    }
    if (tile.count > 0) process(tile);
  }
}

// How many slots are worth a thread.
inline int64_t hash_grain(Layouts sources) {
  int64_t bytes = 64;
  for (int source = 0; source < sources.count; ++source) bytes += sources.items[source].bytes;
  return round_up<int64_t>(ceil_div<int64_t>(512 << 10, bytes), kCpuTile);
}

}  // namespace kvcanary
