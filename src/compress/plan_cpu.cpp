#include <cinttypes>

#include "common/parallel.h"
#include "common/vectorised.h"
#include "compress/plan.h"

namespace kvcanary::compress {
namespace {

constexpr int64_t kFillGrain = 1 << 20;

// Raises for the first bad request.
void check_each_request(const PlanPrefillParams& params) {
  for (int64_t i = 0; i < params.batch_size; ++i) {
    const int64_t extend = params.extend_lens[i], seq = params.seq_lens[i];
    const int32_t fault = length_fault(extend, seq);
    KVC_REQUIRE(!fault,
                "extend_lens and seq_lens: expected %s, got %" PRId64 " and %" PRId64 " for request %" PRId64,
                fault == kPlanNegativeLength  ? "no negative length"
                : fault == kPlanExtendPastSeq ? "extend <= seq"
                                              : "lengths that fit in 32 bits",
                extend, seq, i);
  }
}

KVC_HD void check_lengths(const PlanPrefillParams& params) {
  // Any fault sets a high bit here, and this form vectorises.
  uint64_t bits = 0, tokens = 0;
  for (int64_t i = 0; i < params.batch_size; ++i) {
    const uint64_t extend = params.extend_lens[i], seq = params.seq_lens[i];
    bits |= extend | seq | (seq - extend);
    tokens += extend;
  }
  if (bits > kMaxLength) check_each_request(params);
  KVC_REQUIRE(tokens <= token_limit(params),
              "extend_lens: expected at most %" PRIu64 " tokens in all, %s, got %" PRIu64,
              token_limit(params),
              params.capacity > kMaxLength ? "the most for 32 bits" : "the plans' capacity", tokens);
}

constexpr int kBlockRequests = 128;

// A PlanRow in a vector register.
using Lanes = uint32_t __attribute__((vector_size(sizeof(PlanRow))));

// One plan's runs for a block of requests. Working them out together vectorises, which matters when requests
// are a few tokens each.
struct BlockRuns {
  uint32_t first_token[kBlockRequests], count[kBlockRequests];
  alignas(32) PlanRow first[kBlockRequests];  // ragged_id counts within the request

  KVC_HD void set(int i, Run run) {
    first_token[i] = run.first;
    count[i] = run.count;
  }

  // A loop of its own: fused with the caller's, GCC stores the columns one at a time.
  KVC_HD void make_first_rows(const Rules& rules, uint32_t base, const uint32_t* prefix, int requests) {
    for (int i = 0; i < requests; ++i) first[i] = rules.row({base + i, 0, prefix[i]}, first_token[i]);
  }

  // How many of the runs have at least `rows` rows of this block after them.
  KVC_HD int followed_by(uint32_t rows, int requests) const {
    for (uint32_t after = 0; requests > 0 && after < rows;) after += count[--requests];
    return requests;
  }
};

// Writes run i and returns its end. Its first kEager rows are written whether it has them or not, so that a
// short run needs no loop; later runs must cover the excess.
template <uint32_t kEager>
KVC_HD char* append(char* plan, const BlockRuns& runs, int i, Lanes offset, uint32_t step) {
  const Lanes floor = {0, 0, 0, step}, change = {step, 0, step, -step};
  const uint64_t count = runs.count[i];
  Lanes row;
  std::memcpy(&row, &runs.first[i], sizeof(row));
  row += offset;
  const auto emit = [&](uint64_t nth) {
    std::memcpy(plan + nth * sizeof(row), &row, sizeof(row));
    row = (row > floor ? row : floor) + change;  // window_len stops at 0
  };
  for (uint64_t nth = 0; nth != kEager; ++nth) emit(nth);
  if (__builtin_expect(count > kEager, kEager == 0)) {
    for (uint64_t nth = kEager; nth < count; ++nth) emit(nth);
  }
  return plan + count * sizeof(row);
}

// By value, or every store through a char pointer would force the parameters to be read again.
KVC_HD PlanCounts list_rows(const PlanPrefillParams params) {
  constexpr uint32_t kEagerCompress = 1, kEagerWrite = 4;
  check_lengths(params);
  const Rules rules(params);
  char* const compress_begin = static_cast<char*>(params.compress_plan);
  char* const write_begin = static_cast<char*>(params.write_plan);
  char *compress = compress_begin, *write = write_begin;
  BlockRuns compress_runs, write_runs;
  uint32_t extend[kBlockRequests], prefix[kBlockRequests];
  uint64_t tokens = 0;
  Lanes offset = {};  // the next request's first ragged_id

  for (int64_t base = 0; base < params.batch_size; base += kBlockRequests) {
    const int requests = int(std::min(params.batch_size - base, int64_t{kBlockRequests}));
    for (int i = 0; i < requests; ++i) {
      const uint32_t seq = uint32_t(params.seq_lens[base + i]);
      tokens += extend[i] = std::min(uint32_t(params.extend_lens[base + i]), seq);
      prefix[i] = seq - extend[i];
      const Runs runs = rules.runs(extend[i], seq);
      compress_runs.set(i, runs.compress);
      write_runs.set(i, runs.write);
    }
    // Pinned memory may be under a copy, and that must not overrun the plans.
    KVC_REQUIRE(tokens <= token_limit(params),
                "extend_lens: expected lengths that hold still, got some that grew during the call");

    compress_runs.make_first_rows(rules, uint32_t(base), prefix, requests);
    write_runs.make_first_rows(rules, uint32_t(base), prefix, requests);
    const int eager = std::min(compress_runs.followed_by(kEagerCompress, requests),
                               write_runs.followed_by(kEagerWrite, requests));
    for (int i = 0; i < eager; offset += Lanes{extend[i++]}) {
      compress = append<kEagerCompress>(compress, compress_runs, i, offset, rules.ratio);
      write = append<kEagerWrite>(write, write_runs, i, offset, 1);
    }
    for (int i = eager; i < requests; offset += Lanes{extend[i++]}) {
      compress = append<0>(compress, compress_runs, i, offset, rules.ratio);
      write = append<0>(write, write_runs, i, offset, 1);
    }
  }
  constexpr int64_t kRowBytes = sizeof(PlanRow);
  return {(compress - compress_begin) / kRowBytes, (write - write_begin) / kRowBytes};
}

void fill_unused(Cpu cpu, void* plan, int64_t used, int64_t capacity) {
  char* const rest = static_cast<char*>(plan) + used * sizeof(PlanRow);
  parallel_for(cpu, (capacity - used) * sizeof(PlanRow), kFillGrain,
               [&](int64_t begin, int64_t end) { std::memset(rest + begin, 0xFF, end - begin); });
}

}  // namespace

PlanCounts run_plan(Cpu cpu, const PlanPrefillParams& params) {
  const PlanCounts counts = vectorised<list_rows>(params);
  if (params.status) *params.status = 0;
  if (!params.pad) return counts;
  fill_unused(cpu, params.compress_plan, counts.compress_rows, params.capacity);
  fill_unused(cpu, params.write_plan, counts.write_rows, params.capacity);
  return {params.capacity, params.capacity};
}

}  // namespace kvcanary::compress
