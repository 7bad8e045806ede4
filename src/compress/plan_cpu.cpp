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

// One PlanRow, and two, in a vector register.
using Row = uint32_t __attribute__((vector_size(sizeof(PlanRow))));
using RowPair = uint32_t __attribute__((vector_size(2 * sizeof(PlanRow))));

// A block of requests. Working their runs out together vectorises, which matters when they are a few tokens
// each.
struct Block {
  int requests;
  uint32_t first_batch_id, first_ragged_id[kBlockRequests], prefix[kBlockRequests];
};

// One plan's runs for a block.
struct BlockRuns {
  uint32_t first_token[kBlockRequests], count[kBlockRequests];

  KVC_HD void set(int i, Run run) {
    first_token[i] = run.first;
    count[i] = run.count;
  }

  // How many of the runs have at least `rows` rows of this block after them.
  KVC_HD int followed_by(uint32_t rows, int requests) const {
    for (uint32_t after = 0; requests > 0 && after < rows;) after += count[--requests];
    return requests;
  }
};

// Writes a run and returns its end. Its first kEager rows are written whether it has them or not, so that a
// short run needs no loop; later runs must cover the excess.
template <uint32_t kEager>
KVC_HD char* append_run(char* plan, const PlanRow& first, uint64_t count, uint32_t step) {
  Row row;
  std::memcpy(&row, &first, sizeof(row));
  RowPair pair = __builtin_shufflevector(row, row, 0, 1, 2, 3, 0, 1, 2, 3);
  const auto advance = [&](uint32_t low, uint32_t high) {
    const RowPair floor = {0, 0, 0, low, 0, 0, 0, high};  // window_len stops at 0
    pair = (pair > floor ? pair : floor) + RowPair{low, 0, low, -low, high, 0, high, -high};
  };
  advance(0, step);
  uint64_t nth = 0;
  const auto emit_pair = [&] {
    std::memcpy(plan + nth * sizeof(Row), &pair, sizeof(pair));
    advance(2 * step, 2 * step);  // wraps only for a step too long to have a third row
    nth += 2;
  };
  if (kEager == 1) std::memcpy(plan, &row, sizeof(row));
  while (nth + 2 <= kEager) emit_pair();
  if (__builtin_expect(count > kEager, kEager == 0)) {
    while (nth + 2 <= count) emit_pair();
    row = __builtin_shufflevector(pair, pair, 0, 1, 2, 3);
    if (nth < count) std::memcpy(plan + nth * sizeof(Row), &row, sizeof(row));
  }
  return plan + count * sizeof(Row);
}

// One plan at a time: stores that alternate between the two take half as long again on a Xeon.
template <uint32_t kEager>
KVC_HD char* append_block(char* plan, const Rules& rules, const Block& block, const BlockRuns& runs,
                          uint32_t step) {
  alignas(64) PlanRow first[kBlockRequests];
  const int requests = block.requests, eager = runs.followed_by(kEager, requests);
  // A loop of its own: fused with the one that finds the runs, GCC stores the columns one at a time.
  for (int i = 0; i < requests; ++i)
    first[i] =
        rules.row({block.first_batch_id + i, block.first_ragged_id[i], block.prefix[i]}, runs.first_token[i]);
  for (int i = 0; i < eager; ++i) plan = append_run<kEager>(plan, first[i], runs.count[i], step);
  for (int i = eager; i < requests; ++i) plan = append_run<0>(plan, first[i], runs.count[i], step);
  return plan;
}

// By value, or every store through a char pointer would force the parameters to be read again.
KVC_HD PlanCounts list_rows(const PlanPrefillParams params) {
  constexpr uint32_t kEagerCompress = 1, kEagerWrite = 4;
  check_lengths(params);
  const KeepingRules rules(params);
  char* const compress_begin = static_cast<char*>(params.compress_plan);
  char* const write_begin = static_cast<char*>(params.write_plan);
  char *compress = compress_begin, *write = write_begin;
  Block block;
  BlockRuns compress_runs, write_runs;
  uint32_t extend[kBlockRequests];
  uint64_t tokens = 0;

  for (int64_t base = 0; base < params.batch_size; base += kBlockRequests) {
    const int requests = block.requests = int(std::min(params.batch_size - base, int64_t{kBlockRequests}));
    block.first_batch_id = uint32_t(base);
    for (int i = 0; i < requests; ++i) {
      const uint32_t seq = uint32_t(params.seq_lens[base + i]);
      extend[i] = std::min(uint32_t(params.extend_lens[base + i]), seq);
      block.prefix[i] = seq - extend[i];
      const Runs runs = rules.runs(extend[i], seq);
      compress_runs.set(i, runs.compress);
      write_runs.set(i, runs.write);
    }
#pragma GCC unroll 8
    for (int i = 0; i < requests; ++i) {
      block.first_ragged_id[i] = uint32_t(tokens);
      tokens += extend[i];
    }
    // Pinned memory may be under a copy, and that must not overrun the plans.
    KVC_REQUIRE(tokens <= token_limit(params),
                "extend_lens: expected lengths that hold still, got some that grew during the call");
    compress = append_block<kEagerCompress>(compress, rules, block, compress_runs, rules.ratio);
    write = append_block<kEagerWrite>(write, rules, block, write_runs, 1);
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

void expect_good_lengths(const PlanPrefillParams& params) { check_lengths(params); }

PlanCounts run_plan(Cpu cpu, const PlanPrefillParams& params) {
  const PlanCounts counts = vectorised<list_rows>(params);
  if (params.status) *params.status = 0;
  if (!params.pad) return counts;
  fill_unused(cpu, params.compress_plan, counts.compress_rows, params.capacity);
  fill_unused(cpu, params.write_plan, counts.write_rows, params.capacity);
  return {params.capacity, params.capacity};
}

}  // namespace kvcanary::compress
