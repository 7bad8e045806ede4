// Where a slot's bytes lie: a Source, reduced to what the kernels need.
#pragma once

#include "common/portable.h"
#include "kvcanary/source.h"

namespace kvcanary {

// A digest covers its slot's bytes, zero-padded to a multiple of this.
constexpr uint32_t kDigestBlock = 16;
constexpr int64_t kMaxSlotBytes = int64_t{1} << 30;

// Finds NaN and Inf among the elements packed in a word: those whose masked bits equal the pattern.
struct NonFiniteTest {
  uint64_t mask, pattern;
  uint64_t low_bits, high_bits;  // of each element

  // Subtracting 1 borrows into an element's high bit only where it, or a lower element, is zero.
  template <class Word>
  KVC_HD void scan(const Word& word, Word& seen) const {
    const Word differing = (word ^ pattern) & mask;
    seen |= (differing - low_bits) & ~differing;
  }
  KVC_HD bool found(uint64_t seen) const { return (seen & high_bits) != 0; }
};

KVC_HD NonFiniteTest non_finite_test(FloatFormat format) {
  const auto repeated = [](int bits, uint64_t mask, uint64_t pattern) {
    const uint64_t low_bits = ~0ull / (~0ull >> (64 - bits));
    return NonFiniteTest{mask * low_bits, pattern * low_bits, low_bits, low_bits << (bits - 1)};
  };
  switch (format) {
    case FloatFormat::kF64:
      return repeated(64, 0x7FFull << 52, 0x7FFull << 52);
    case FloatFormat::kF32:
      return repeated(32, 0x7F800000, 0x7F800000);
    case FloatFormat::kF16:
      return repeated(16, 0x7C00, 0x7C00);
    case FloatFormat::kBF16:
      return repeated(16, 0x7F80, 0x7F80);
    case FloatFormat::kF8E4M3:
      return repeated(8, 0x7F, 0x7F);
    case FloatFormat::kF8E5M2:
      return repeated(8, 0x7C, 0x7C);
    case FloatFormat::kF8Fnuz:
      return repeated(8, 0xFF, 0x80);
    case FloatFormat::kF8E8M0:
      return repeated(8, 0xFF, 0xFF);
    default:
      return {};
  }
}

// A slot is a grid of contiguous runs. A slot that is one run has no dimensions.
struct Layout {
  const char* data;
  int64_t num_slots, page_size, page_stride, slot_stride;
  uint32_t bytes, run_bytes;
  // With at most one dimension, byte b lies in run (b * run_reciprocal) >> 32, unless `irregular`.
  uint32_t run_reciprocal;
  FloatFormat format;
  uint8_t granule;  // the largest power of two up to 16 that divides every run's address and length
  uint8_t irregular;
  uint8_t ndim;
  uint32_t shape[kMaxSlotDims];  // innermost first
  int64_t strides[kMaxSlotDims];

  KVC_HD const char* slot_start(int64_t slot) const {
    const int64_t page = int64_t(uint64_t(slot) / uint64_t(page_size));
    return data + page * page_stride + (slot - page * page_size) * slot_stride;
  }

  // Whether neighbouring slots share cache lines all along their rows, as transposed keys do. Reading one
  // such slot moves the bytes of all of them.
  KVC_HD bool interleaves_slots() const {
    constexpr int64_t kLine = 64;
    return ndim > 0 && page_size > 1 && run_bytes < kLine && -kLine < slot_stride && slot_stride < kLine;
  }

  // How far a slot's byte lies from its start.
  KVC_HD int64_t offset_of(uint32_t byte) const {
    int64_t offset = byte % run_bytes;
    uint32_t run = byte / run_bytes;
    for (int dim = 0; dim < ndim; run /= shape[dim++]) offset += run % shape[dim] * strides[dim];
    return offset;
  }
};

// What hashing one source of one slot finds.
struct RowDigest {
  uint64_t digest;
  bool non_finite;
};

struct Layouts {
  const Layout* items;
  int count;
};

// Element `index` of a caller's array, whose stride is that caller's sizeof(Source).
Source source_at(const Source* sources, int64_t index);

// Validates `source`. At most `max_bytes` of each slot are hashed.
Layout make_layout(const Source& source, int64_t max_bytes = kMaxSlotBytes);

}  // namespace kvcanary
