// A StateGuard's last pass: one team compares or stores what was hashed, and reports.
#pragma once

#include "regions/states.h"

namespace kvcanary::regions {

struct CloseStates : StatePass {
  KVC_HD void operator()() const {
    // Samples first: a live state that becomes a checkpoint is compared before its digests are replaced.
    for (Hashing how = kSample; how != kHashings; how = Hashing(how + 1)) {
      for (int64_t nth = squad(); nth < states.control->queued[how]; nth += num_squads())
        settle(how, states.queued(how, nth));
      Team::sync();
    }
    for (int64_t request = Team::member(); call == StateCall::kVerify && request < length;
         request += Team::size()) {
      const bool is_damaged = judge(request);
      if (damaged) damaged[request] = is_damaged;
      if (damaged_lengths)
        damaged_lengths[request] =
            is_damaged ? std::max<int64_t>(states.readers[request].seed.length, 0) : -1;
    }
    states.ledger.close([&](int64_t slot) { return states.records[slot].last_good_step; });
  }

 private:
  // The latest step whose tokens cannot have come from damage that is first found now.
  KVC_HD int64_t last_forward() const { return states.step() - (call == StateCall::kVerify); }

  // One squad.
  KVC_HD void settle(Hashing how, int64_t slot) const {
    uint64_t *const sums = states.sums_of(how, slot), *const digests = states.digests_of(slot);
    uint64_t* const bits = states.differing_of(how, slot);
    const bool stores = how != kBlank && adopts(how, slot);
    for (uint32_t word = Team::lane(); word < states.ledger.log.source_words; word += Team::kLanes)
      bits[word] = 0;
    Team::sync_squad();
    bool differs = false;
    for (int64_t index = Team::lane(); index < states.num_sources; index += Team::kLanes) {
      if (stores) {
        digests[index] = sums[index];
      } else if (sums[index] != (how == kBlank ? 0 : digests[index])) {
        atomic_or(bits + index / 64, uint64_t{1} << index % 64);
        differs = true;
      }
      sums[index] = 0;
    }
    differs = Team::least(!differs) == 0;
    if (Team::lane() != 0) return;
    StateRecord& record = states.records[slot];
    if (stores && how == kWhole) record.holds = Holds::kCheckpoint;
    if (stores) return;
    atomic_add(&states.ledger.device->bytes_due, states.bytes_per_slot);
    if (differs && how != kBlank) record.taint(last_forward());
    if (call == StateCall::kVerify) return;
    atomic_add(&states.ledger.counters().slots_checked, 1);
    if (record.tainted)
      states.report({false, 0, record.length, slot}, finding(differs ? kBytes : kChain, 0, 0), bits);
  }

  // Returns whether the request is to be dropped.
  KVC_HD bool judge(int64_t request) const {
    Reader& reader = states.readers[request];
    StateRecord& seed = reader.seed;
    Counters& counters = states.ledger.counters();
    const bool compares_tokens = reader.has_history && !reader.has_unknown_token;
    if (reader.hashing != kNotHashed) {
      atomic_add(&counters.slots_checked, 1);
      if (reader.hashing != kBlank && !compares_tokens) atomic_add(&counters.slots_without_history, 1);
    } else if (reader.finding.reasons) {
      atomic_add(&counters.slots_skipped, 1);
    }

    const uint64_t* const bits =
        reader.hashing == kNotHashed ? nullptr : states.differing_of(reader.hashing, reader.slot);
    bool differs = false;
    for (uint32_t word = 0; bits && word < states.ledger.log.source_words; ++word) differs |= bits[word] != 0;
    Finding found = reader.finding;
    if (compares_tokens && reader.believed != seed.chain) found.add(kChain, reader.believed, seed.chain);
    if (seed.tainted && !differs && !found.reasons) found = finding(kChain, 0, 0);
    if (!differs && !found.reasons) return false;

    const guard::Place place = guard::place_of(batch, request, seed.length, reader.slot);
    states.report(place, found);
    if (differs) states.report(place, finding(reader.hashing == kBlank ? kStaleBytes : kBytes, 0, 0), bits);
    seed.taint(last_forward());
    return true;
  }
};

}  // namespace kvcanary::regions
