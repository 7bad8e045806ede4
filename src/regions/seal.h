// A Seal's tables and passes. It keeps a digest for each chunk, and numbers the chunks across all tensors.
#pragma once

#include "regions/ledger.h"
#include "regions/view.h"

namespace kvcanary::regions {

// A tensor up to this size, such as a scale, is checked at every step.
constexpr int64_t kSmallBytes = kPieceBytes;

struct SealedTensor {
  int64_t intact_at;  // a step after which all its bytes were right. Once it is damaged, its last good step
  uint32_t differs;   // in this call
  uint32_t damaged;
};

struct SealTables {
  Ledger ledger;
  int64_t num_tensors, num_small, num_chunks, bytes, period;
  const View* views;
  const int64_t* first_chunks;  // by tensor
  const int64_t* small_chunks;
  uint64_t* digests;  // by chunk
  SealedTensor* tensors;
  uint32_t* any_differs;
};

enum class SealCall : int32_t { kCheck, kAudit, kUpdate };

// A check takes every period-th chunk, and not a run of them, so that large damage is found sooner than
// small.
struct HashSealed {
  SealTables seal;
  SealCall call;
  int64_t first_chunk, end_chunk;  // not for a check

  KVC_HD int64_t count() const {
    return call == SealCall::kCheck ? seal.num_small + ceil_div(seal.num_chunks, seal.period)
                                    : end_chunk - first_chunk;
  }

  KVC_HD int64_t operator()(int64_t item) const {
    const bool scrubs = call == SealCall::kCheck && item >= seal.num_small;
    const int64_t steps = seal.ledger.counters().steps;
    const int64_t chunk = scrubs ? (item - seal.num_small) * seal.period + steps % seal.period
                          : call == SealCall::kCheck ? seal.small_chunks[item]
                                                     : first_chunk + item;
    if (chunk >= seal.num_chunks) return 0;
    const int64_t tensor = owner_of(seal.first_chunks, seal.num_tensors, chunk);
    const View& view = seal.views[tensor];
    if (scrubs && view.bytes <= kSmallBytes) return 0;
    const int64_t nth = chunk - seal.first_chunks[tensor];
    const uint64_t sealed = seal.digests[chunk];  // loaded here, so that it travels beside the bytes
    const Sums sums = sum_pieces(view, view.data, all_pieces(view).chunk(nth));
    if (Team::lane() != 0) return 0;
    if (call == SealCall::kUpdate) {
      seal.digests[chunk] = sums.digest;
      if (nth == 0) seal.tensors[tensor] = {steps, false, false};
    } else if (sums.digest != sealed) {
      atomic_store(&seal.tensors[tensor].differs, true);
      atomic_store(seal.any_differs, true);
    }
    return sums.bytes;
  }
};

// Reports each tensor that differs, once.
struct CloseSeal {
  SealTables seal;
  SealCall call;

  KVC_HD void operator()() const {
    const bool looks = call == SealCall::kAudit || *seal.any_differs;
    seal.ledger.open(call == SealCall::kCheck);
    for (int64_t index = Team::member(); looks && index < seal.num_tensors; index += Team::size())
      settle(index);
    if (Team::member() == 0) {
      *seal.any_differs = false;
      seal.ledger.device->bytes_due += seal.bytes;
    }
    seal.ledger.close([&](int64_t index) { return seal.tensors[index].intact_at; });
  }

 private:
  KVC_HD void settle(int64_t index) const {
    SealedTensor& tensor = seal.tensors[index];
    const int64_t step = seal.ledger.counters().steps;
    if (!tensor.differs) {
      if (call == SealCall::kAudit) tensor = {step, false, false};
      return;
    }
    // Each chunk passed in one of the last `period` steps, or it would have been found then.
    const int64_t passed = step - (seal.views[index].bytes <= kSmallBytes ? 1 : seal.period);
    tensor = {tensor.damaged ? tensor.intact_at : std::max(tensor.intact_at, passed), false, true};
    seal.ledger.log.report(step, {false, 0, -1, index}, guard::finding(kBytes, 0, 0), nullptr);
  }
};

// Adds a tensor's digest to `*digest`.
struct DigestTensor {
  View view;
  uint64_t* digest;

  KVC_HD int64_t count() const { return ceil_div(view.bytes, kChunkBytes); }

  KVC_HD int64_t operator()(int64_t chunk) const {
    const Sums sums = sum_pieces(view, view.data, all_pieces(view).chunk(chunk));
    if (Team::lane() == 0) atomic_add(digest, sums.digest);
    return 0;
  }
};

}  // namespace kvcanary::regions
