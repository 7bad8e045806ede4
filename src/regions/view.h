// The digest of a region: a tensor, or one source of a state. docs/records.md is its specification.
//
// A row's digest is a serial chain, which suits many short rows. A region may be gigabytes, so its digest is
// a sum with a term for each word: any number of warps can share it, and any subset of it can be compared.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/team.h"
#include "digest/layout.h"
#include "digest/record.h"

namespace kvcanary::regions {

constexpr int64_t kPieceBytes = 512;  // what a warp loads at once
constexpr int64_t kChunkPieces = 32;  // what one squad takes on
constexpr int64_t kChunkBytes = kChunkPieces * kPieceBytes;
constexpr int kMaxAxes = 2 + kMaxSlotDims;

// A grid of contiguous runs, as a Layout's slot is, but of any size. One run has no dimensions.
struct View {
  const char* data;
  int64_t bytes, run_bytes;
  int32_t granule;  // the largest power of two up to 8 that divides the runs' offsets and length
  int32_t ndim;
  int64_t shape[kMaxAxes], strides[kMaxAxes];  // innermost first

  KVC_HD int64_t pieces() const { return ceil_div(bytes, kPieceBytes); }

  KVC_HD int64_t offset_of(int64_t byte) const {
    if (ndim == 0) return byte;
    int64_t offset = byte % run_bytes, run = byte / run_bytes;
    for (int dim = 0; dim < ndim; run /= shape[dim++]) offset += run % shape[dim] * strides[dim];
    return offset;
  }
};

// These validate `source`. The first covers all of it, and the second its first page.
View view_of_tensor(const Source& source);
View view_of_page(const Source& source);

KVC_HD uint64_t squad_sum(uint64_t value) {
  return Team::reduce(value, [](uint64_t a, uint64_t b) { return a + b; });
}

struct Sums {
  uint64_t digest = 0;
  uint64_t bits = 0;  // the OR of the words
  int64_t bytes = 0;

  KVC_HD void add(uint64_t index, uint64_t word) {
    digest += mix(word ^ (index + 1) * 0x9E3779B97F4A7C15ull);
    bits |= word;
  }
};

// `count` pieces, at least one, of which only the last may be short.
struct Pieces {
  int64_t first, stride, count;

  KVC_HD int64_t byte_of(int64_t nth) const { return (first + nth * stride) * kPieceBytes; }
  // As many of them as one squad takes on.
  KVC_HD Pieces chunk(int64_t nth) const {
    return {first + nth * kChunkPieces * stride, stride, std::min(count - nth * kChunkPieces, +kChunkPieces)};
  }
};

KVC_HD Pieces all_pieces(const View& view) { return {0, 1, view.pieces()}; }

Sums sum_packed_on_cpu(const char* start, Pieces pieces);

// This lane's share of pieces that are full, contiguous and, on a GPU, aligned to 16.
KVC_HD Sums sum_packed(const char* start, const Pieces& pieces) {
#ifdef __CUDA_ARCH__
  constexpr int kInFlight = 8;
  Sums sums;
  const auto* blocks = reinterpret_cast<const ulonglong2*>(start);
  const int64_t apart = pieces.stride * kWarp;
  int64_t block = pieces.first * kWarp + lane_id();
  for (int left = int(pieces.count); left > 0; left -= kInFlight, block += kInFlight * apart) {
    ulonglong2 loaded[kInFlight];
    // Past the end it loads the last again. A branch would keep the loads from being in flight together.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = __ldcs(blocks + block + min(i, left - 1) * apart);
    Sums running = sums;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      running.add(2 * (block + i * apart), loaded[i].x);
      running.add(2 * (block + i * apart) + 1, loaded[i].y);
      sums.digest = i < left ? running.digest : sums.digest;
    }
    sums.bits = running.bits;
  }
  return sums;
#else
  return sum_packed_on_cpu(start, pieces);
#endif
}

// The word at `byte` of the region, whose end is padded with zeros.
template <class Unit>
KVC_HD uint64_t gather_word(const View& view, const char* start, int64_t byte) {
  uint64_t word = 0;
  for (int part = 0; part < 8 && byte + part < view.bytes; part += sizeof(Unit)) {
    Unit unit;
    memcpy(&unit, __builtin_assume_aligned(start + view.offset_of(byte + part), sizeof(Unit)), sizeof(Unit));
    word |= uint64_t{unit} << 8 * part;
  }
  return word;
}

// The same, in the largest units that its alignment allows.
KVC_HD uint64_t word_at(const View& view, const char* start, int64_t byte) {
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(start) | uintptr_t(view.granule);
  return alignment % 8 == 0   ? gather_word<uint64_t>(view, start, byte)
         : alignment % 2 == 0 ? gather_word<uint16_t>(view, start, byte)
                              : gather_word<uint8_t>(view, start, byte);
}

// One squad. `start` is the view's `data`, or the same place in another slot.
KVC_HD Sums sum_pieces(const View& view, const char* start, const Pieces& pieces) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  const int64_t last_bytes = std::min(view.bytes - pieces.byte_of(pieces.count - 1), +kPieceBytes);
  const bool packed = view.ndim == 0 && (Team::kLanes == 1 || address % 16 == 0);
  const int64_t fast = packed ? pieces.count - (last_bytes < kPieceBytes) : 0;
  Sums sums = sum_packed(start, {pieces.first, pieces.stride, fast});
  for (int64_t nth = fast; nth < pieces.count; ++nth) {
    const int64_t first = pieces.byte_of(nth), end = std::min(first + kPieceBytes, view.bytes);
    for (int64_t byte = first + 8 * Team::lane(); byte < end; byte += 8 * Team::kLanes)
      sums.add(byte / 8, word_at(view, start, byte));
  }
  return {squad_sum(sums.digest), Team::reduce(sums.bits, [](uint64_t a, uint64_t b) { return a | b; }),
          (pieces.count - 1) * kPieceBytes + last_bytes};
}

// The last of `count` rising offsets that is at most `value`. The first is 0.
KVC_HD int64_t owner_of(const int64_t* offsets, int64_t count, int64_t value) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (offsets[middle] <= value ? low : high) = middle;
  }
  return low;
}

}  // namespace kvcanary::regions
