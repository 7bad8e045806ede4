#include <cinttypes>

#include "common/isa.h"
#include "common/parallel.h"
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

// Where the runs of a block of requests start. Working these out together vectorises, which matters when
// requests are a few tokens each.
struct Block {
  static constexpr int kRequests = 64;

  uint32_t extend[kRequests], compress_count[kRequests], write_count[kRequests];
  PlanRow compress_first[kRequests], write_first[kRequests];  // ragged_id counts from the request's start

  // Returns the block's tokens.
  KVC_HD uint64_t load(const PlanPrefillParams& params, const Rules& rules, int64_t base, int count) {
    uint64_t tokens = 0;
    for (int i = 0; i < count; ++i) {
      const uint32_t seq = uint32_t(params.seq_lens[base + i]);
      tokens += extend[i] = std::min(uint32_t(params.extend_lens[base + i]), seq);
      const Request request{uint32_t(base) + i, 0, seq - extend[i]};
      const Runs runs = rules.runs(extend[i], seq);
      compress_count[i] = runs.compress.count;
      write_count[i] = runs.write.count;
      compress_first[i] = rules.row(request, runs.compress.first);
      write_first[i] = rules.row(request, runs.write.first);
    }
    return tokens;
  }
};

using Lanes = uint32_t __attribute__((vector_size(sizeof(PlanRow))));

// Steps from one row to the next with two vector instructions. window_len stops at 0.
KVC_HD char* append(char* plan, const PlanRow& first, uint32_t first_ragged_id, uint32_t count,
                    uint32_t step) {
  const Lanes floor = {0, 0, 0, step}, change = {step, 0, step, -step};
  Lanes row;
  std::memcpy(&row, &first, sizeof(row));
  row += Lanes{first_ragged_id};
  for (const char* end = plan + count * sizeof(row); plan != end; plan += sizeof(row)) {
    std::memcpy(plan, &row, sizeof(row));
    row = (row > floor ? row : floor) + change;
  }
  return plan;
}

// By value, or every store through a char pointer would force the parameters to be read again.
KVC_HD PlanCounts list_rows(const PlanPrefillParams params) {
  check_lengths(params);
  const Rules rules(params);
  char* const compress_begin = static_cast<char*>(params.compress_plan);
  char* const write_begin = static_cast<char*>(params.write_plan);
  char *compress = compress_begin, *write = write_begin;
  uint32_t tokens = 0;
  Block block;
  for (int64_t base = 0; base < params.batch_size; base += Block::kRequests) {
    const int count = int(std::min<int64_t>(params.batch_size - base, Block::kRequests));
    // Pinned memory may be under a copy, and that must not overrun the plans.
    KVC_REQUIRE(tokens + block.load(params, rules, base, count) <= token_limit(params),
                "extend_lens: expected lengths that hold still, got some that grew during the call");
    for (int i = 0; i < count; tokens += block.extend[i++]) {
      compress = append(compress, block.compress_first[i], tokens, block.compress_count[i], rules.ratio);
      write = append(write, block.write_first[i], tokens, block.write_count[i], 1);
    }
  }
  constexpr int64_t kRowBytes = sizeof(PlanRow);
  return {(compress - compress_begin) / kRowBytes, (write - write_begin) / kRowBytes};
}

KVC_TARGET_AVX2 PlanCounts list_rows_avx2(const PlanPrefillParams& params) { return list_rows(params); }

void fill_unused(Cpu cpu, void* plan, int64_t used, int64_t capacity) {
  char* const rest = static_cast<char*>(plan) + used * sizeof(PlanRow);
  parallel_for(cpu, (capacity - used) * sizeof(PlanRow), kFillGrain,
               [&](int64_t begin, int64_t end) { std::memset(rest + begin, 0xFF, end - begin); });
}

}  // namespace

PlanCounts run_plan(Cpu cpu, const PlanPrefillParams& params) {
  const PlanCounts counts = best_isa() >= Isa::kAvx2 ? list_rows_avx2(params) : list_rows(params);
  if (params.status) *params.status = 0;
  if (!params.pad) return counts;
  fill_unused(cpu, params.compress_plan, counts.compress_rows, params.capacity);
  fill_unused(cpu, params.write_plan, counts.write_rows, params.capacity);
  return {params.capacity, params.capacity};
}

}  // namespace kvcanary::compress
