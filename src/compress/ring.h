// What the ring plans add to the rules of plan.h, for both back ends.
#pragma once

#include "compress/plan.h"

namespace kvcanary::compress {

constexpr int64_t kMaxRingTokens = 65536;  // a ragged_id has 16 bits
constexpr int64_t kOverlappingRatio = 4;

// Whether each window page has a ring, which the tables lead to. Otherwise each request has one.
KVC_HD bool has_page_rings(const RingParams& params) {
  return params.compress_ratio == kOverlappingRatio && !params.use_req_ring;
}

// In place of a loc: the index that was out of range.
enum BadIndex : int32_t { kBadRid = -1, kBadPosition = -2, kBadSlot = -3, kBadState = -4 };

// Finds a token's state. It takes checked parameters, and trusts nothing that they point to.
class Ring {
 public:
  explicit Ring(const RingParams& given)
      : params(given),
        ratio(uint32_t(given.compress_ratio)),
        swa_page(has_page_rings(given) ? uint32_t(given.swa_page_size) : 1),
        ring_(uint32_t(given.ring_size)),
        rids_(has_page_rings(given)
                  ? given.req_to_token.rows
                  : std::min(given.req_to_token.rows, (int64_t{1} << 31) / given.ring_size)) {}

  // A loc, or a BadIndex.
  KVC_HD int32_t locate(int64_t request, uint32_t position) const {
    int32_t locs[1];
    locate_all(request, {position}, locs);
    return locs[0];
  }

  // Where the group before this position's ends.
  KVC_HD uint32_t earlier(uint32_t position) const {
    return position > ratio.value ? position - ratio.value : 0;
  }

  // A decode row, of which a compress row takes the pages. Unused if either lookup fails.
  KVC_HD RingDecodeRow window(int64_t request, uint32_t position) const {
    int32_t locs[2];
    locate_all(request, {earlier(position), position}, locs);
    const auto [before, loc] = locs;
    if (before < 0 || loc < 0) return unused_decode_row();
    return {position + 1, loc, {int32_t(ratio.quotient(before)), int32_t(ratio.quotient(loc))}};
  }

  // Stores a request's row, and returns its PlanFault or 0.
  KVC_HD int32_t decode(int64_t request, RingDecodeRow* plan) const {
    const int64_t seq = params.seq_lens[request];
    const int32_t fault = length_fault(0, seq);
    const bool has_token = !fault && seq > 0;
    const RingDecodeRow found = window(request, has_token ? uint32_t(seq - 1) : 0);
    const RingDecodeRow row = has_token ? found : unused_decode_row();
    plan[request] = row;
    return has_token && row.loc < 0 ? kPlanBadIndex : fault;
  }

  // How many values of rid are good: the table's rows, as far as their locs fit in an int32.
  int64_t rids() const { return rids_; }

  RingParams params;
  Divisor ratio, swa_page;

 private:
  // Each level's loads are made together and with no branch between them, so that a GPU waits for them once.
  template <int kCount>
  KVC_HD void locate_all(int64_t request, const uint32_t (&positions)[kCount],
                         int32_t (&locs)[kCount]) const {
    const int64_t rid = params.rid[request];
    const bool has_row = in_range(rid, rids_);
    if (!has_page_rings(params)) {
      for (int i = 0; i < kCount; ++i)
        locs[i] = has_row ? int32_t(uint32_t(rid) * ring_.value + ring_.remainder(positions[i])) : kBadRid;
      return;
    }
    const auto& table = params.req_to_token;
    int32_t slots[kCount] = {};
    int64_t states[kCount];
    // A bad index reads the first cell. A condition on each load would make the second wait for the first.
    for (int i = 0; i < kCount && rids_ > 0 && table.columns > 0; ++i)
      slots[i] =
          table.data[has_row & (positions[i] < table.columns) ? rid * table.row_stride + positions[i] : 0];
    for (int i = 0; i < kCount; ++i)
      states[i] = in_range(slots[i], params.num_slots) ? params.full_to_state[slots[i]] : -1;
    for (int i = 0; i < kCount; ++i) {
      const auto state = uint32_t(states[i]);
      // No more than `state`, since a ring is no longer than its page.
      locs[i] = int32_t(swa_page.quotient(state) * ring_.value + ring_.remainder(state));
      if (!in_range(states[i], int64_t{1} << 31)) locs[i] = kBadState;
      if (!in_range(slots[i], params.num_slots)) locs[i] = kBadSlot;
      if (positions[i] >= table.columns) locs[i] = kBadPosition;
      if (!has_row) locs[i] = kBadRid;
    }
  }

  KVC_HD static RingDecodeRow unused_decode_row() { return {~0u, -1, {-1, -1}}; }

  Divisor ring_;
  int64_t rids_;
};

// With a ring for each window page, a prefix hit may resume at the end of any page, and its first group
// overlaps that page's last. So every page's tail, its last `ratio` positions, is written too. A request's
// write plan is the tails that come before its kept run, and then that run.
struct RingRuns : Runs {
  uint32_t prefix;
  uint32_t first_tail;  // counted from the start of the sequence
  uint32_t tails;       // of write.count
};

class RingRules : public KeepingRules {
 public:
  RingRules(const PlanPrefillParams& batch, const RingParams& params) : KeepingRules(batch), ring(params) {}

  KVC_HD RingRuns runs(uint32_t extend, uint32_t seq) const {
    const Runs kept = KeepingRules::runs(extend, seq);
    const uint32_t prefix = seq - extend, first_tail = tails_before(prefix);
    const uint32_t tails = tails_before(prefix + kept.write.first) - first_tail;
    return {{kept.compress, {kept.write.first, tails + kept.write.count}}, prefix, first_tail, tails};
  }

  KVC_HD uint32_t token(Plan plan, const RingRuns& runs, uint32_t nth) const {
    if (plan == kCompress) return Rules::token(plan, runs, nth);
    if (nth >= runs.tails) return Rules::token(plan, runs, nth - runs.tails);
    const uint32_t tail = runs.first_tail + nth, page = ring.ratio.quotient(tail);
    return page * ring.swa_page.value + tail_start() + (tail - page * ratio) - runs.prefix;
  }

  // Stores a token's row in this format. False if a bad index left it unused.
  KVC_HD bool store(Plan plan, void* rows, int64_t index, const PlanRow& token) const {
    if (plan == kWrite) {
      const int32_t loc = ring.locate(token.batch_id, token.position);
      static_cast<RingWriteRow*>(rows)[index] =
          loc < 0 ? unused_write_row() : RingWriteRow{token.ragged_id, loc};
      return loc >= 0;
    }
    RingCompressRow row = {token.position + 1,
                           uint16_t(token.ragged_id),
                           uint16_t(token.window_len),
                           {-1, int32_t(token.batch_id)}};
    bool good = true;
    if (token.window_len > 0) {
      const RingDecodeRow found = ring.window(token.batch_id, token.position);
      row.pages[0] = found.pages[0];
      row.pages[1] = found.pages[1];
      good = found.loc >= 0;
    }
    static_cast<RingCompressRow*>(rows)[index] = good ? row : unused_compress_row();
    return good;
  }

  KVC_HD static void store_unused(Plan plan, void* rows, int64_t index) {
    if (plan == kWrite) {
      static_cast<RingWriteRow*>(rows)[index] = unused_write_row();
    } else {
      static_cast<RingCompressRow*>(rows)[index] = unused_compress_row();
    }
  }

  Ring ring;

 private:
  KVC_HD static RingCompressRow unused_compress_row() { return {~0u, 0, 0, {-1, -1}}; }
  KVC_HD static RingWriteRow unused_write_row() { return {~0u, -1}; }

  KVC_HD uint32_t tail_start() const { return ring.swa_page.value - ratio; }  // within a page

  KVC_HD uint32_t tails_before(uint32_t position) const {
    if (!has_page_rings(ring.params)) return 0;
    const uint32_t pages = ring.swa_page.quotient(position), rest = position - pages * ring.swa_page.value;
    return pages * ratio + (rest > tail_start() ? rest - tail_start() : 0);
  }
};

// `batch` holds the lengths, the plans, and the overlap and keep_last that follow from the ring.
PlanCounts run_ring_prefill(Cpu cpu, const PlanPrefillParams& batch, const RingRules& rules);
PlanCounts run_ring_prefill(Cuda cuda, const PlanPrefillParams& batch, const RingRules& rules);
void run_ring_decode(Cpu cpu, const Ring& ring, RingDecodeRow* plan);
void run_ring_decode(Cuda cuda, const Ring& ring, RingDecodeRow* plan);

}  // namespace kvcanary::compress
