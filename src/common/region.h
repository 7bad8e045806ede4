// The memory that an argument covers: enough to refuse null, misaligned and overlapping arguments.
#pragma once

#include <cinttypes>
#include <cstdint>
#include <initializer_list>

#include "common/error.h"

namespace kvcanary {

// `rows` runs of `columns` elements.
class Region {
 public:
  Region(const char* name, const void* data, int64_t element_bytes, int64_t columns, int64_t rows = 1,
         int64_t row_stride = 0)
      : name_(name), begin_(reinterpret_cast<uintptr_t>(data)) {
    KVC_REQUIRE(rows >= 0 && columns >= 0 && row_stride >= 0,
                "%s: expected no negative size or stride, got %" PRId64 " x %" PRId64 " with stride %" PRId64,
                name, rows, columns, row_stride);
    if (rows == 0 || columns == 0) return;
    KVC_REQUIRE(data && begin_ % element_bytes == 0,
                "%s: expected memory aligned to %" PRId64 " bytes, got %p", name, element_bytes, data);
    const __int128 elements = __int128{rows - 1} * row_stride + columns;
    KVC_REQUIRE(elements <= kMaxBytes / element_bytes && rows <= kMaxBytes / columns,
                "%s: expected a size that fits in memory, got %" PRId64 " x %" PRId64 " with stride %" PRId64,
                name, rows, columns, row_stride);
    bytes_ = uint64_t(elements) * element_bytes;
    row_bytes_ = columns * element_bytes;
    pitch_ = rows > 1 ? row_stride * element_bytes : 0;
  }

  // Exact for single runs and for column ranges of one matrix. Other interleavings count as overlap.
  void expect_apart_from(const Region& other) const {
    const Region& low = begin_ <= other.begin_ ? *this : other;
    const Region& high = begin_ <= other.begin_ ? other : *this;
    const uint64_t gap = high.begin_ - low.begin_;
    if (gap >= low.bytes_ || high.bytes_ == 0) return;
    const bool interleaved = pitch_ != 0 && pitch_ == other.pitch_ && gap % pitch_ >= low.row_bytes_ &&
                             gap % pitch_ + high.row_bytes_ <= pitch_;
    KVC_REQUIRE(interleaved, "%s: expected memory of its own, got memory that overlaps %s", name_,
                other.name_);
  }

 private:
  static constexpr int64_t kMaxBytes = int64_t{1} << 60;

  const char* name_;
  uintptr_t begin_;
  uint64_t bytes_ = 0, row_bytes_ = 0, pitch_ = 0;
};

// Each output must be apart from every input and from the other outputs.
inline void expect_apart(std::initializer_list<Region> inputs, std::initializer_list<Region> outputs) {
  for (const Region& output : outputs) {
    for (const Region& input : inputs) output.expect_apart_from(input);
    for (const Region* other = outputs.begin(); other != &output; ++other) output.expect_apart_from(*other);
  }
}

}  // namespace kvcanary
