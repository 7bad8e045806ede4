#include "digest/hash_cpu.h"

#include <cstring>

#include "common/isa.h"

namespace kvcanary {
namespace {

using Pair = uint64_t __attribute__((vector_size(16)));
using Quad = uint64_t __attribute__((vector_size(32)));

constexpr int kGroup = 4;  // the rows in a Quad, and those that the scalar path interleaves
constexpr uint32_t kGatherBytes = 512;
constexpr uint32_t kLine = 64;
constexpr uint32_t kPrefetchBytes = 256;

struct Lanes {
  const char* row[kCpuTile];
  uint64_t digest[kCpuTile] = {};
  uint64_t seen[kCpuTile] = {};  // NonFiniteTest's
};

template <class T>
KVC_HD T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <bool kScan, class Word>
KVC_HD void absorb_word(const Word& word, Word& digest, Word& seen, const NonFiniteTest& test) {
  digest ^= word;
  mix_in_place(digest);
  if constexpr (kScan) test.scan(word, seen);
}

// Each absorb_* takes `bytes`, a multiple of kDigestBlock, from the first `count` rows, and maybe from the
// rest.
template <bool kScan>
void absorb_scalar(Lanes& lanes, int count, uint32_t bytes, NonFiniteTest test) {
  for (int first = 0; first < count; first += kGroup) {
    uint64_t digest[kGroup], seen[kGroup];
    std::copy_n(lanes.digest + first, kGroup, digest);
    std::copy_n(lanes.seen + first, kGroup, seen);
    for (uint32_t at = 0; at < bytes; at += 8) {
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; ++i) {
        absorb_word<kScan>(load<uint64_t>(lanes.row[first + i] + at), digest[i], seen[i], test);
        asm("" : "+r"(digest[i]));  // SSE2 and NEON have no 64-bit multiply, so vectorising this loses
      }
    }
    std::copy_n(digest, kGroup, lanes.digest + first);
    std::copy_n(seen, kGroup, lanes.seen + first);
  }
}

#if defined(__aarch64__)

// The integer units mix eight rows at a time, which hides the latency of each row's multiplies, while NEON
// looks for NaN and Inf. Mixing in NEON too would halve the speed: it has no 64-bit multiply.
template <bool kScan>
void absorb_neon(Lanes& lanes, int count, uint32_t bytes, NonFiniteTest test) {
  constexpr int kRows = 8;
  for (int first = 0; first < count; first += kRows) {
    const char* const* row = lanes.row + first;
    uint64_t digest[kRows];
    Pair seen[kRows] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) digest[i] = lanes.digest[first + i];
    for (size_t at = 0; at < bytes; at += kDigestBlock) {
#pragma GCC unroll 16
      for (int word = 0; word < 2 * kRows; ++word) {
        const int i = word % kRows;
        digest[i] = mix(digest[i] ^ load<uint64_t>(row[i] + at + word / kRows * 8));
        asm("" : "+r"(digest[i]));  // keeps it out of a vector
      }
      if constexpr (kScan) {
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) test.scan(load<Pair>(row[i] + at), seen[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      lanes.digest[first + i] = digest[i];
      lanes.seen[first + i] |= seen[i][0] | seen[i][1];
    }
  }
}

template <bool kScan>
auto choose_absorb(int count) {
  return count <= kGroup || best_isa() == Isa::kBaseline ? absorb_scalar<kScan> : absorb_neon<kScan>;
}

#else

template <bool kScan>
KVC_HD void absorb_vector(Lanes& lanes, uint32_t bytes, const NonFiniteTest& test) {
  constexpr int kQuads = kCpuTile / kGroup;
  Quad digest[kQuads], seen[kQuads];
  std::memcpy(digest, lanes.digest, sizeof(digest));
  std::memcpy(seen, lanes.seen, sizeof(seen));
  for (uint32_t at = 0; at < bytes; at += kDigestBlock) {
    // Sixteen short streams are more than the hardware's prefetcher follows.
    if (at % kLine == 0 && at + kPrefetchBytes < bytes) {
      for (const char* row : lanes.row) __builtin_prefetch(row + at + kPrefetchBytes);
    }
    Quad second[kQuads];
#pragma GCC unroll 4
    for (int q = 0; q < kQuads; ++q) {
      const char* const* row = lanes.row + q * kGroup;
      const Quad even = __builtin_shufflevector(load<Pair>(row[0] + at), load<Pair>(row[2] + at), 0, 1, 2, 3);
      const Quad odd = __builtin_shufflevector(load<Pair>(row[1] + at), load<Pair>(row[3] + at), 0, 1, 2, 3);
      const Quad first = __builtin_shufflevector(even, odd, 0, 4, 2, 6);
      second[q] = __builtin_shufflevector(even, odd, 1, 5, 3, 7);
      absorb_word<kScan>(first, digest[q], seen[q], test);
    }
#pragma GCC unroll 4
    for (int q = 0; q < kQuads; ++q) absorb_word<kScan>(second[q], digest[q], seen[q], test);
  }
  std::memcpy(lanes.digest, digest, sizeof(digest));
  std::memcpy(lanes.seen, seen, sizeof(seen));
}

template <bool kScan>
KVC_TARGET_AVX2 void absorb_avx2(Lanes& lanes, int, uint32_t bytes, NonFiniteTest test) {
  absorb_vector<kScan>(lanes, bytes, test);
}

template <bool kScan>
KVC_TARGET_AVX512 void absorb_avx512(Lanes& lanes, int, uint32_t bytes, NonFiniteTest test) {
  absorb_vector<kScan>(lanes, bytes, test);
}

template <bool kScan>
auto choose_absorb(int count) {
  if (count <= kGroup || best_isa() == Isa::kBaseline) return absorb_scalar<kScan>;
  return best_isa() == Isa::kAvx2 ? absorb_avx2<kScan> : absorb_avx512<kScan>;
}

#endif

// Copies bytes [begin, end) of each slot to its row of `gathered`. The slots share a layout, so each run is
// located once.
void gather(const Layout& layout, const char* const* starts, int count, uint32_t begin, uint32_t end,
            char (*gathered)[kGatherBytes]) {
  for (uint32_t at = begin, length; at < end; at += length) {
    length = std::min(layout.run_bytes - at % layout.run_bytes, end - at);
    const int64_t offset = layout.offset_of(at);
    const auto copy = [&](auto size) {
      for (int i = 0; i < count; ++i) std::memcpy(gathered[i] + (at - begin), starts[i] + offset, size);
    };
    switch (length) {  // transposed keys come one element at a time
      case 1:
        copy(std::integral_constant<size_t, 1>());
        break;
      case 2:
        copy(std::integral_constant<size_t, 2>());
        break;
      case 4:
        copy(std::integral_constant<size_t, 4>());
        break;
      default:
        copy(length);
    }
  }
}

}  // namespace

TileDigests digest_slots(const Layout& layout, const int64_t* slots, int count, bool find_non_finite) {
  const bool scan = find_non_finite && layout.format != FloatFormat::kNone;
  const auto absorb = scan ? choose_absorb<true>(count) : choose_absorb<false>(count);
  const NonFiniteTest test = non_finite_test(layout.format);
  const char* starts[kCpuTile];
  for (int i = 0; i < count; ++i) {
    starts[i] = layout.slot_start(slots[i]);
    for (uint32_t at = 0; at < std::min(kPrefetchBytes, layout.run_bytes); at += kLine)
      __builtin_prefetch(starts[i] + at);
  }

  Lanes lanes;
  alignas(kLine) char gathered[kCpuTile][kGatherBytes];
  for (uint32_t at = 0, length; at < layout.bytes; at += length) {
    const uint32_t left = layout.bytes - at;
    length = std::min(layout.run_bytes - at % layout.run_bytes, left) / kDigestBlock * kDigestBlock;
    if (length >= kLine || length == left) {
      const int64_t offset = layout.offset_of(at);
      for (int i = 0; i < count; ++i) lanes.row[i] = starts[i] + offset;
    } else {
      const uint32_t real = std::min(left, kGatherBytes);
      length = round_up(real, kDigestBlock);
      for (int i = 0; i < count; ++i) {
        std::memset(gathered[i] + length - kDigestBlock, 0, kDigestBlock);
        lanes.row[i] = gathered[i];
      }
      gather(layout, starts, count, at, at + real, gathered);
    }
    std::fill(lanes.row + count, lanes.row + kCpuTile, lanes.row[0]);
    absorb(lanes, count, length, test);
  }

  TileDigests result;
  for (int i = 0; i < kCpuTile; ++i) result[i] = {lanes.digest[i], test.found(lanes.seen[i])};
  return result;
}

}  // namespace kvcanary
