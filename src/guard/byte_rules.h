// What a call does with the bytes that it hashes: it stores a new token's digests, and compares all others.
#pragma once

#include "guard/last_good.h"

namespace kvcanary::guard {

// The record format's `kv` word, of a slot's digests in order.
template <class DigestOf>
KVC_HD uint64_t fold_digests(const State& state, DigestOf&& digest_of) {
  uint64_t kv = 0;
  for (int source = 0; source < state.sources.count; ++source) kv = mix(kv ^ digest_of(source));
  return kv;
}

KVC_HD uint64_t stored_kv(const State& state, int64_t slot) {
  return fold_digests(state, [&](int source) { return state.digests.stored(slot, source); });
}

// The first group whose checksum differs from the stored one, or -1.
KVC_HD int first_changed_group(const State& state, int64_t slot, const Evidence& evidence) {
  int first = -1;
  for (int group = state.digests.num_groups - 1; group >= 0; --group)
    first = state.digests.checksum_matches(slot, group, evidence.checksum(group)) ? first : group;
  return first;
}

// The job that empties the queue. Its items are requests.
struct HashQueued {
  KVC_HD int64_t count(const State& state, const Call&) const { return state.control->progress.queued; }

  KVC_HD Subject subject(const State& state, const Call&, int64_t index) const {
    const QueuedSlot queued = state.queue[index];
    return {queued.slot, queued.request};
  }

  KVC_HD uint32_t facts(const State& state, const Call& call, const Subject& subject) const {
    if (!call.writes() || writer_of(state, call, subject.slot) < 0)
      return state.digests.are_tags() ? 0u : kMayNeedKv;
    const bool may_be_stale = state.check_stale_bytes && (state.writers[subject.slot] & kHeldAnotherToken);
    return kIsNew | (may_be_stale ? kMayBeStale : 0u);
  }

  KVC_HD bool visit(const State& state, int64_t slot, int source, RowDigest found,
                    const Evidence& evidence) const {
    const bool is_new = evidence.has(kIsNew);
    const bool differs =
        (!is_new || evidence.has(kMayBeStale)) && !state.digests.matches(slot, source, found.digest);
    if (is_new) state.digests.store(slot, source, found.digest);
    if (is_new ? found.non_finite : differs) evidence.flag(source);
    if (is_new || differs) evidence.note((differs ? kSomeRowDiffers : 0u) | (found.digest ? kNotBlank : 0u));
    evidence.add_to_checksum(source, found.digest);
    return differs && !is_new;
  }

  KVC_HD void finish(const State& state, const Call& call, const Subject& subject, uint64_t kv,
                     const Evidence& evidence) const {
    const bool same =
        !evidence.has(kSomeRowDiffers) && first_changed_group(state, subject.slot, evidence) < 0;
    if (evidence.has(kIsNew))
      return finish_new(state, call, subject, same && evidence.has(kMayBeStale), evidence);
    if (!same) return finish_damaged(state, call, subject, kv, evidence);
    change_flags(state, subject.slot, kQueued | kMoved | kDamaged | kNewlyDamaged, 0);
    state.intact_at[subject.slot] = uint32_t(call.forward_step);
  }

 private:
  // Other threads may set other flags meanwhile.
  KVC_HD static void change_flags(const State& state, int64_t slot, uint32_t mask, uint32_t value) {
    atomic_xor(state.scrub + slot, (atomic_load(state.scrub + slot) ^ value) & mask);
  }

  KVC_HD static void finish_new(const State& state, const Call& call, const Subject& subject, bool stale,
                                const Evidence& evidence) {
    for (uint32_t group = 0; group < state.digests.num_groups; ++group)
      state.digests.store_checksum(subject.slot, group, evidence.checksum(group));
    restart_scrub(state, call, subject.slot, false, call.step);
    atomic_add(&state.control->totals.slots_recorded, 1);
    if (!evidence.has(kNotBlank)) atomic_add(&state.control->totals.slots_recorded_blank, 1);
    const bool non_finite = evidence.keep_first_flag();
    if (!stale && !non_finite) return;
    const int64_t token = writer_of(state, call, subject.slot);
    const Finding result = {(stale ? kStaleBytes : 0u) | (non_finite ? kNonFinite : 0u), -1,
                            stale ? at(call.batch.tokens, token) : -1};
    state.report(
        call,
        place_of(call.batch, request_of_token(call, token), at(call.batch.positions, token), subject.slot),
        result, evidence.flagged());
  }

  static KVC_HD_COLD void finish_damaged(const State& state, const Call& call, const Subject& subject,
                                         uint64_t kv, const Evidence& evidence) {
    const int64_t slot = subject.slot, request = subject.item;
    // Before the forward, a slot that another request is about to compute may hold anything.
    if (request != kNoRequest &&
        pending_in(state, call, slot).position < span_of(state, call.batch, request).end)
      return change_flags(state, slot, kQueued, 0);

    const bool fresh = !(atomic_load(state.scrub + slot) & kDamaged);
    if (fresh) {
      state.intact_at[slot] = uint32_t(
          std::max(intact_step(state, call, slot), last_sample_of_flagged(state, call, slot, evidence)));
    }
    change_flags(state, slot, kQueued | kMoved | kDamaged | kNewlyDamaged,
                 kDamaged | (fresh ? kNewlyDamaged : 0u));

    Finding result = finding(kBytes, state.digests.are_tags() ? 0 : stored_kv(state, slot), kv);
    if (const int group = first_changed_group(state, slot, evidence); group >= 0) {
      result = finding(kBytes, state.digests.checksum(slot, group), evidence.checksum(group) & ~kTagMask);
      // Where every tag has missed the change, the group is as much as is known.
      for (int source = 0; !evidence.has(kSomeRowDiffers) && source < state.sources.count; ++source) {
        if (state.digests.group_of[source] == group) evidence.flag(source);
      }
    }
    const Place place = request == kNoRequest ? Place{false, 0, state.positions[slot], slot}
                                              : place_of(call.batch, request, state.positions[slot], slot);
    state.report(call, place, result, evidence.flagged());
  }
};

// Once per row of a sample. Returns whether it is as it was recorded. `stored` is what Digests has for it.
KVC_HD bool check_sampled_row(const State& state, const Rotation& rotation, const Sample& sample, int source,
                              uint64_t stored, uint64_t digest) {
  if (state.digests.are_tags() && !sample.extra)
    atomic_xor(rotation.running_checksums + sample.slot, checksum_term(source, digest));
  return state.digests.kept_part(digest) == stored;
}

// The slots to hash whole once a sample has failed. A step takes the neighbours too, to date the damage.
// Empty if another sample has seen to it.
KVC_HD Neighbours suspects_of(const State& state, const Call& call, const Sample& failed) {
  if (atomic_load(state.scrub + failed.slot) & kHashedWhole) return {0, 0};
  return call.purpose == Purpose::kStep ? neighbours_of(state, failed.slot)
                                        : Neighbours{failed.slot, failed.slot + 1};
}

// Whether the caller is to hash this suspect: the sample's request reads it, and nothing else has it hashed.
KVC_HD_COLD bool claim_suspect(const State& state, const Call& call, const Sample& failed, int32_t slot) {
  if (slot != failed.slot) {
    const Span span = span_of(state, call.batch, failed.request);
    const int32_t position = state.positions[slot];
    if (position < span.first || position >= span.end ||
        locate(state, call.batch, span, position).slot != slot || is_overwritten(state, call, slot))
      return false;
  }
  return !(atomic_or(state.scrub + slot, kHashedWhole) & kHashedWhole);
}

}  // namespace kvcanary::guard
