// The record format. docs/records.md is its specification.
#pragma once

#include "common/portable.h"

namespace kvcanary {

// Word is uint64_t, or a vector of them. By reference, so that a vector never crosses a call.
template <class Word>
KVC_HD void mix_in_place(Word& x) {
  x ^= x >> 30;
  x *= 0xBF58476D1CE4E5B9ull;
  x ^= x >> 27;
  x *= 0x94D049BB133111EBull;
  x ^= x >> 31;
}

KVC_HD uint64_t mix(uint64_t x) {
  mix_in_place(x);
  return x;
}

struct Record {
  int64_t token;
  int64_t position;
  uint64_t prev;
  uint64_t kv;
};

// The `prev` of the token that follows.
KVC_HD uint64_t link(uint64_t prev, int64_t token, int64_t position) {
  return mix(mix(mix(prev) ^ uint64_t(token)) ^ uint64_t(position));
}

KVC_HD uint64_t link(const Record& record) { return link(record.prev, record.token, record.position); }

// The `prev` of a sequence's first token.
KVC_HD uint64_t anchor(int64_t identity = 0) { return mix(0xC0FFEE1234567890ull ^ uint64_t(identity)); }

// Wraps, since a position may be any value.
KVC_HD int64_t next_position(int64_t position) { return int64_t(uint64_t(position) + 1); }

}  // namespace kvcanary
