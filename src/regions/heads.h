// Digests that add up over heads, so that engines that split the heads differently can compare their KV.
#pragma once

#include "regions/view.h"

namespace kvcanary::regions {

// A squad takes one slot.
struct DigestHeads {
  View head;  // the first, of slot 0
  int64_t heads, head_stride, num_slots, page_size, page_stride, slot_stride;
  uint64_t first_word;
  const int64_t* slots;
  int64_t num_listed;
  uint64_t* digests;

  KVC_HD static int64_t words_of(const View& head) { return ceil_div<int64_t>(head.bytes, 8); }
  KVC_HD int64_t count() const { return num_listed; }

  KVC_HD int64_t operator()(int64_t item) const {
    const int64_t slot = slots[item], words = words_of(head);
    if (!in_range(slot, num_slots)) return 0;
    const char* start = head.data + slot / page_size * page_stride + slot % page_size * slot_stride;
    Sums sums;
    for (int64_t nth = 0; nth < heads; ++nth, start += head_stride) {
      for (int64_t word = Team::lane(); word < words; word += Team::kLanes)
        sums.add(first_word + nth * words + word, word_at(head, start, 8 * word));
    }
    const uint64_t digest = squad_sum(sums.digest);
    if (Team::lane() == 0) digests[item] += digest;
    return 0;
  }
};

}  // namespace kvcanary::regions
