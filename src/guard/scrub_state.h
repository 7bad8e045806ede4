// Where a slot stands in the scrub.
#pragma once

#include "guard/schedule.h"

namespace kvcanary::guard {

enum ScrubFlag : uint32_t {
  kUnread = 1 << 0,        // no step has read it since it was written or moved, so it has no turn yet
  kMoved = 1 << 1,         // its bytes were copied here, which is when they most often go wrong
  kQueued = 1 << 2,        // it is in this call's queue
  kHashedWhole = 1 << 3,   // in the step that last read it, or later
  kDamaged = 1 << 4,       // its bytes differed when last hashed whole. `intact_at` is their last good step
  kNewlyDamaged = 1 << 5,  // and they had not before
  kSumming = 1 << 6,       // a bit for each rotation: its running checksum has all of its group's rows so far
};

// One word, so that of all the requests that read a slot in one step, exactly one moves it on.
struct ScrubState {
  static constexpr uint32_t kStepMask = (1 << 28) - 1, kMaxGap = 127, kMaxRegular = 511;

  uint32_t flags;
  uint32_t step;  // the low bits of the last that read or wrote it
  uint32_t turn;
  // It was also read `gap` steps before that, and so on, `regular` times in all. The gap is 0 at its first
  // read.
  uint32_t gap, regular;

  KVC_HD static ScrubState unpack(uint64_t word) {
    const auto low = uint32_t(word);
    return {low & 0xFF, uint32_t(word >> 36), low >> 8 & 0xFFF, low >> 20 & kMaxGap,
            uint32_t(word >> 27) & kMaxRegular};
  }
  KVC_HD uint64_t pack() const {
    return flags | turn << 8 | gap << 20 | uint64_t{regular} << 27 | uint64_t{step} << 36;
  }
  static_assert(kTurnBits == 12 && kSumming << (kRotations - 1) <= 0xFF);

  KVC_HD uint32_t steps_before(int64_t now) const { return (uint32_t(now) - step) & kStepMask; }
  KVC_HD bool was_read_in(int64_t now) const { return steps_before(now) == 0 && !(flags & kUnread); }
};

}  // namespace kvcanary::guard
