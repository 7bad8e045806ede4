// Moves records and digests as rows, whose words docs/records.md specifies.
#pragma once

#include "guard/byte_rules.h"
#include "guard/slot_list.h"

namespace kvcanary::guard {

enum RowWord { kTokenWord, kPositionWord, kPrevWord, kKvWord, kIdentityWord };
static_assert(kIdentityWord + 1 == kGuardRowHeadWords);

KVC_HD int64_t row_words(const State& state) { return kGuardRowHeadWords + state.sources.count; }

// Being reserved belongs to a page, and does not travel with a row.
KVC_HD int32_t portable_position(int64_t position) {
  return position < kFreedMark ? kUnwrittenMark : int32_t(std::min<int64_t>(position, INT32_MAX));
}

// Within one Guard, a row has `intact_at` in place of `kv`, and each checksum above one of the tags.
struct GatherWord {
  SlotList list;
  uint64_t* rows;

  KVC_HD void operator()(const State& state, int64_t index) const {
    const int64_t item = index / row_words(state), word = index % row_words(state);
    const int32_t slot = word == 0 ? checked_slot(state, list, item) : listed(state, list, item).slot;
    rows[index] = slot >= 0 ? word_of(state, slot, word) : word == kPositionWord ? kUnwrittenMark : 0;
  }

  KVC_HD uint64_t word_of(const State& state, int32_t slot, int64_t word) const {
    const Digests& digests = state.digests;
    switch (word) {
      case kTokenWord:
        return state.links[slot].token;
      case kPositionWord:
        return int64_t{portable_position(state.positions[slot])};
      case kPrevWord:
        return state.links[slot].prev;
      case kKvWord:
        return list.same_guard ? state.intact_at[slot] : stored_kv(state, slot);
      case kIdentityWord:
        return state.identities[slot];
      default:
        const auto source = uint32_t(word - kGuardRowHeadWords);
        return digests.stored(slot, source) |
               (source < digests.num_groups ? digests.checksum(slot, source) : 0);
    }
  }
};

// The job that gives an export whole digests where the Guard keeps tags: it hashes the bytes again. If they
// have changed, the digests are made to agree with the tags and checksums instead, so that the damage travels
// too.
struct ExportDigests {
  SlotList list;
  uint64_t* rows;

  KVC_HD int64_t count(const State&, const Call&) const { return list.count; }
  KVC_HD Subject subject(const State& state, const Call&, int64_t item) const {
    const int32_t slot = listed(state, list, item).slot;
    return {state.has_record(slot) ? slot : -1, item};
  }
  KVC_HD uint32_t facts(const State&, const Call&, const Subject&) const { return 0; }

  KVC_HD bool visit(const State& state, int64_t slot, int source, RowDigest found,
                    const Evidence& evidence) const {
    const uint64_t digest = (found.digest & ~kTagMask) | state.digests.stored(slot, source);
    if (digest != found.digest) evidence.flag(source);
    evidence.add_to_checksum(source, digest);
    rows[evidence.item() * row_words(state) + kGuardRowHeadWords + source] = digest;
    return false;
  }

  KVC_HD void finish(const State& state, const Call&, const Subject& subject, uint64_t,
                     const Evidence& evidence) const {
    uint64_t* const row = rows + subject.item * row_words(state);
    uint64_t* const digests = row + kGuardRowHeadWords;
    for (int group; (group = first_changed_group(state, subject.slot, evidence)) >= 0;) {
      int blamed = -1;  // a row of the group that is known to differ, or else its first
      for (int source = 0; source < state.sources.count; ++source) {
        if (state.digests.group_of[source] == group && (blamed < 0 || evidence.is_flagged(source)))
          blamed = source;
      }
      const uint64_t error =
          (evidence.checksum(group) & ~kTagMask) ^ state.digests.checksum(subject.slot, group);
      digests[blamed] = (checksum_term(blamed, digests[blamed]) ^ error) * inverse(checksum_factor(blamed));
      evidence.checksum(group) ^= error;
    }
    row[kKvWord] = fold_digests(state, [&](int source) { return digests[source]; });
  }

  // Modulo 2^64, by Newton's method: each round doubles the bits that are right.
  KVC_HD static uint64_t inverse(uint64_t odd) {
    uint64_t result = odd;
    for (int round = 0; round < 5; ++round) result *= 2 - odd * result;
    return result;
  }
};

struct ScatterWord {
  SlotList list;
  const uint64_t* rows;

  KVC_HD void operator()(const State& state, int64_t index) const {
    const int64_t item = index / row_words(state), word = index % row_words(state);
    const int32_t slot = word == 0 ? checked_slot(state, list, item) : listed(state, list, item).slot;
    if (slot < 0 || atomic_load(state.positions + slot) == kReservedMark) return;
    const uint64_t value = rows[index];
    switch (word) {
      case kTokenWord:
        return atomic_store(&state.links[slot].token, int64_t(value));
      case kPositionWord:
        return atomic_store(state.positions + slot, portable_position(int64_t(value)));
      case kPrevWord:
        return atomic_store(&state.links[slot].prev, value);
      case kKvWord:
        atomic_store(state.reported + slot, 0);
        return restart_scrub(state, state.control->call, slot, true, list.same_guard ? int64_t(value) : 0);
      case kIdentityWord:
        return atomic_store(state.identities + slot, int64_t(value));
      default:
        store_digest(state, slot, uint32_t(word - kGuardRowHeadWords),
                     rows + index - word + kGuardRowHeadWords);
    }
  }

  // The first few sources each see to one group's checksum too.
  KVC_HD void store_digest(const State& state, int32_t slot, uint32_t nth, const uint64_t* digests) const {
    state.digests.store(slot, nth, digests[nth]);
    if (nth >= state.digests.num_groups) return;
    uint64_t checksum = list.same_guard ? digests[nth] : 0;
    for (int source = 0; !list.same_guard && source < state.sources.count; ++source) {
      if (state.digests.group_of[source] == nth) checksum ^= checksum_term(source, digests[source]);
    }
    state.digests.store_checksum(slot, nth, checksum);
  }
};

}  // namespace kvcanary::guard
