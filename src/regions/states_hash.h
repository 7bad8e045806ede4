// A StateGuard's second pass: squads sum the requests' histories, and the chunks of the queued slots.
#pragma once

#include "regions/states.h"

namespace kvcanary::regions {

struct HashStates : StatePass {
  static constexpr int64_t kHistoryParts = 16, kLeastPart = 1024;

  KVC_HD int64_t history_items() const { return call == StateCall::kVerify ? length * kHistoryParts : 0; }

  KVC_HD int64_t count() const { return history_items() + items(kSample) + items(kWhole) + items(kBlank); }

  // Only the device knows which slots are checkpoints, so the host counts all as such.
  int64_t expected() const {
    return history_items() + (call == StateCall::kRecord ? batch.num_tokens * states.chunks_per_sample
                                                         : length * states.chunks_per_slot);
  }
  KVC_HD int64_t* compared() const { return &states.ledger.device->counters.bytes_checked; }

  KVC_HD int64_t operator()(int64_t item) const {
    if (item < history_items()) return sum_history(states.readers[item % length], item / length), 0;
    item -= history_items();
    Hashing how = kSample;
    for (; item >= items(how); how = Hashing(how + 1)) item -= items(how);
    const int64_t* const firsts = first_chunks(how);
    const int64_t per_slot = firsts[states.num_sources], nth = item / per_slot, chunk = item - nth * per_slot;
    const int64_t slot = states.queued(how, nth), index = owner_of(firsts, states.num_sources, chunk);
    const StateSource& source = states.sources[index];
    const Pieces pieces =
        (how == kSample ? source.sample(states.period, states.records[slot].turn) : all_pieces(source.view))
            .chunk(chunk - firsts[index]);
    if (pieces.count <= 0) return 0;
    const bool compares = how == kBlank || !adopts(how, slot);
    const Sums sums = sum_pieces(source.view, source.view.data + slot * source.slot_stride, pieces);
    if (Team::lane() != 0) return 0;
    uint64_t* const total = states.sums_of(how, slot) + index;
    how == kBlank ? atomic_or(total, sums.bits) : atomic_add(total, sums.digest);
    return compares ? sums.bytes : 0;
  }

 private:
  KVC_HD const int64_t* first_chunks(Hashing how) const {
    return how == kSample ? states.first_sample_chunks : states.first_chunks;
  }
  KVC_HD int64_t items(Hashing how) const {
    return states.control->queued[how] * first_chunks(how)[states.num_sources];
  }

  KVC_HD void sum_history(Reader& reader, int64_t part) const {
    if (!reader.has_history) return;
    const int64_t size = std::max(ceil_div(reader.seed.length, +kHistoryParts), +kLeastPart);
    const int64_t end = std::min((part + 1) * size, reader.seed.length);
    if (part * size >= end) return;
    uint64_t terms = 0, unknown = 0;
    for (int64_t position = part * size + Team::lane(); position < end; position += Team::kLanes) {
      const int64_t token = at(batch.history, position, reader.row);
      terms += token_term(token, position);
      unknown += token == guard::kUnknownToken;
    }
    terms = squad_sum(terms), unknown = squad_sum(unknown);
    if (Team::lane() != 0) return;
    atomic_add(&reader.believed, terms);
    if (unknown) atomic_store(&reader.has_unknown_token, true);
  }
};

}  // namespace kvcanary::regions
