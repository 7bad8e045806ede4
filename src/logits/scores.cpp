#include "logits/scores.h"

#include "logits/arguments.h"

namespace kvcanary {
namespace logits {
namespace {

constexpr int64_t kMaxColumns = INT32_MAX;

template <class T>
Region one_for_each_row(const char* name, const T* values, int64_t rows) {
  return {name, values, sizeof(T), values ? rows : 0};
}

void check(const TokenLogprobsParams& logprobs, const TokenScoresParams& params) {
  check_settings(logprobs);
  KVC_REQUIRE(logprobs.columns <= kMaxColumns, "logits: expected at most %" PRId64 " columns, got %" PRId64,
              kMaxColumns, logprobs.columns);
  KVC_REQUIRE(in_range(params.top_k, logprobs.columns + 1), "top_k: expected 0 to %" PRId64 ", got %" PRId64,
              logprobs.columns, params.top_k);
  KVC_REQUIRE(params.keep_top_k >= 1, "keep_top_k: expected 1 or more, got %" PRId64, params.keep_top_k);
  KVC_REQUIRE(is_top_p(params.top_p), "top_p: expected more than 0 and at most 1, got %g", params.top_p);
  KVC_REQUIRE(is_min_p(params.min_p), "min_p: expected 0 to 1, got %g", params.min_p);
  const int64_t rows = logprobs.rows;
  if (rows == 0) return;
  check_memory(logprobs, sizeof(Summary),
               {one_for_each_row("row_keep_top_k", params.row_keep_top_k, rows),
                one_for_each_row("row_top_p", params.row_top_p, rows),
                one_for_each_row("row_min_p", params.row_min_p, rows)},
               {{"top", params.top, sizeof(float), params.top_k, rows, params.top_k},
                {"top_ids", params.top_ids, sizeof(int64_t), params.top_k, rows, params.top_k},
                {"ranks", params.ranks, sizeof(int64_t), rows},
                {"entropy", params.entropy, sizeof(float), rows}});
}

}  // namespace
}  // namespace logits

int64_t token_scores_scratch_bytes(int64_t rows, int64_t columns) {
  return columns > logits::kMaxColumns ? -1 : logits::scratch_bytes(rows, columns, sizeof(logits::Summary));
}

Status token_scores(const TokenLogprobsParams& given_logprobs, const TokenScoresParams& given,
                    const Device& device) {
  return at_boundary([&] {
    const TokenLogprobsParams logprobs = upgraded(given_logprobs);
    const TokenScoresParams params = upgraded(given);
    logits::check(logprobs, params);
    dispatch(device, [&](auto backend) {
      if (logprobs.rows > 0) logits::run_scores(backend, logits::Scores(logprobs, params));
    });
  });
}

}  // namespace kvcanary
