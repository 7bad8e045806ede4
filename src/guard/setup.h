// What it takes to lay tables out in a caller's memory.
#pragma once

#include <cinttypes>

#include "common/error.h"
#include "common/portable.h"

namespace kvcanary::guard {

constexpr int64_t kAlignment = 64;

inline void require_between(const char* name, int64_t value, int64_t low, int64_t high) {
  KVC_REQUIRE(low <= value && value <= high, "%s: expected %" PRId64 " to %" PRId64 ", got %" PRId64, name,
              low, high, value);
}

// Hands out aligned pieces of a block. With no block, it only measures.
struct Carver {
  uintptr_t base;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    T* piece = reinterpret_cast<T*>(base + used);
    used += round_up<int64_t>(count * sizeof(T), kAlignment);
    return piece;
  }
};

inline void expect_blocks(const void* state, const void* log) {
  const auto aligned = [](const void* memory) {
    return memory && reinterpret_cast<uintptr_t>(memory) % kAlignment == 0;
  };
  KVC_REQUIRE(aligned(state) && aligned(log),
              "state and log: expected memory aligned to 64 bytes, got %p and %p", state, log);
}

}  // namespace kvcanary::guard
