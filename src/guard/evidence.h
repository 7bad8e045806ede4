// What a job gathers about one slot while its rows are hashed, each on any thread of a block.
//
// A job hashes slots whole. It has:
//   count(state, call)
//   subject(state, call, index)                        the slot to hash, if any
//   facts(state, call, subject)                        those that are known beforehand
//   visit(state, slot, source, row_digest, evidence)   returns whether the row calls for the slot's `kv`
//   finish(state, call, subject, kv, evidence)
#pragma once

#include "guard/state.h"

namespace kvcanary::guard {

struct Subject {
  int64_t slot = -1;
  int64_t item = 0;  // the job's name for it
};

// Known before the slot is hashed.
enum Fact : uint32_t { kMayNeedKv = 1, kIsNew = 2, kMayBeStale = 4 };
constexpr int kFactBits = 3;

// Noted from its rows.
enum Sign : uint32_t { kSomeRowDiffers = 1, kNotBlank = 2 };

// A GPU's block hashes this many rows at once, and has this many words for their slots' evidence.
constexpr int kTileRows = 128, kEvidenceWordsPerTile = 256;
constexpr int kMaxEvidenceWords = 2 + kMaxGuardSources / 64 + kMaxGroups;

KVC_HD int evidence_words(const State& state) {
  return 2 + state.log.source_words + state.digests.num_groups;
}

class Evidence {
 public:
  KVC_HD Evidence(const State& state, uint64_t* words) : state_(state), words_(words) {}

  KVC_HD void start(uint32_t facts, int64_t item) const {
    words_[0] = uint64_t(item) << kFactBits | facts;
    for (int word = 1; word < evidence_words(state_); ++word) words_[word] = 0;
  }
  KVC_HD int64_t item() const { return int64_t(words_[0] >> kFactBits); }
  KVC_HD bool has(Fact fact) const { return words_[0] & fact; }

  KVC_HD bool has(Sign sign) const { return words_[1] & sign; }
  KVC_HD void note(uint32_t signs) const { set_bits(words_ + 1, 0, signs); }

  // A bit for each source.
  KVC_HD uint64_t* flagged() const { return words_ + 2; }
  KVC_HD bool is_flagged(int source) const { return flagged()[source / 64] >> source % 64 & 1; }
  KVC_HD void flag(int source) const {
    set_bits(flagged() + source / 64, source / 32 % 2, 1u << source % 32);
  }

  // A NaN spreads to every later layer, so only the first source is news. Returns whether there is one.
  KVC_HD bool keep_first_flag() const {
    bool found = false;
    for (uint32_t word = 0; word < state_.log.source_words; ++word) {
      flagged()[word] = found ? 0 : flagged()[word] & -flagged()[word];
      found |= flagged()[word] != 0;
    }
    return found;
  }

  KVC_HD uint64_t& checksum(uint32_t group) const { return flagged()[state_.log.source_words + group]; }
  KVC_HD void add_to_checksum(int source, uint64_t digest) const {
    if (!state_.digests.are_tags()) return;
    uint64_t& sum = checksum(state_.digests.group_of[source]);
    const uint64_t term = checksum_term(source, digest);
#ifdef __CUDA_ARCH__
    for (int half = 0; half < 2; ++half) atomicXor(halves(&sum) + half, uint32_t(term >> 32 * half));
#else
    sum ^= term;
#endif
  }

 private:
#ifdef __CUDA_ARCH__
  // Shared memory has no 64-bit logical atomics.
  __device__ static uint32_t* halves(uint64_t* word) { return reinterpret_cast<uint32_t*>(word); }
  __device__ static void set_bits(uint64_t* word, int half, uint32_t bits) {
    atomicOr(halves(word) + half, bits);
  }
#else
  static void set_bits(uint64_t* word, int half, uint32_t bits) { *word |= uint64_t{bits} << 32 * half; }
#endif

  const State& state_;
  uint64_t* words_;
};

}  // namespace kvcanary::guard
