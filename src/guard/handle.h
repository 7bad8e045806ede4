// What a Guard* points to.
#pragma once

#include "guard/state.h"

namespace kvcanary {

struct Guard {
  guard::State state;
  DeviceKind kind;
  int32_t ordinal;
  int64_t bytes_per_slot;
  bool check_padding;
};

}  // namespace kvcanary
