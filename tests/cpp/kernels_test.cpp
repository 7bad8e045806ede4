// Logits and planner calls as a user makes them, then with sizes, strides and pointers that no tensor can
// have.
#include <cmath>
#include <cstddef>
#include <cstring>
#include <initializer_list>

#include "check.h"

using namespace kvcanary;

template <class Params, class Field, class Call>
void expect_refused(Call call, Params params, Field Params::* field, std::initializer_list<Field> values) {
  for (const Field& value : values) {
    params.*field = value;
    CHECK(call(params, Device{}) == Status::kInvalidArgument && std::strstr(last_error(), "expected"));
  }
}

const std::initializer_list<int64_t> kImpossible = {-1, INT64_MIN, INT64_MAX, int64_t{1} << 62};

void check_softcap() {
  using P = SoftcapParams;
  const float shards[2][2][2] = {{{0, 2000}, {3, 0}}, {{-2000, 9}, {0, 9}}};
  float output[2][3];
  const P good{.rows = 2,
               .columns = 3,
               .input = shards,
               .input_row_stride = 2,
               .shard_columns = 2,
               .shard_stride = 4,
               .output = output,
               .output_row_stride = 3,
               .cap = 30};
  CHECK_OK(softcap(good, Device{}));
  CHECK(output[0][1] == 30 && output[0][2] == -30 && std::abs(output[1][0] - 30 * std::tanh(0.1)) < 1e-5);

  for (auto field : {&P::rows, &P::columns, &P::input_row_stride, &P::shard_stride, &P::output_row_stride}) {
    expect_refused(softcap, good, field, kImpossible);
  }
  expect_refused(softcap, good, &P::shard_columns, {int64_t{-1}});
  expect_refused<P, const void*>(softcap, good, &P::input,
                                 {nullptr, reinterpret_cast<const char*>(shards) + 1});
  expect_refused(softcap, good, &P::output_type, {FloatType{3}, FloatType{-1}});
  expect_refused(softcap, good, &P::struct_size, {uint64_t{0}, uint64_t{sizeof(P) + 8}});
}

void check_token_logprobs() {
  using P = TokenLogprobsParams;
  const float logits[2][4] = {{1, 1, 1, 1}, {0, 0, -INFINITY, -INFINITY}};
  const int64_t targets[2][2] = {{0, 4}, {1, 2}};
  float output[2][2];
  uint64_t scratch[2];
  CHECK(token_logprobs_scratch_bytes(2, 4) == sizeof(scratch));
  CHECK(token_logprobs_scratch_bytes(INT64_MAX, INT64_MAX) == -1);
  const P good{.rows = 2,
               .columns = 4,
               .logits = logits,
               .logits_row_stride = 4,
               .targets = targets,
               .targets_per_row = 2,
               .targets_row_stride = 2,
               .output = output[0],
               .scratch = scratch,
               .scratch_bytes = sizeof(scratch)};
  CHECK_OK(token_logprobs(good, Device{}));
  CHECK(std::abs(output[0][0] + std::log(4)) < 1e-6 && std::abs(output[1][0] + std::log(2)) < 1e-6);
  CHECK(std::isnan(output[0][1]) && output[1][1] == -INFINITY);

  for (auto field : {&P::rows, &P::columns, &P::logits_row_stride, &P::targets_per_row,
                     &P::targets_row_stride, &P::targets_column_stride}) {
    expect_refused(token_logprobs, good, field, kImpossible);
  }
  expect_refused(token_logprobs, good, &P::scratch_bytes, {int64_t{15}});
  expect_refused<P, void*>(token_logprobs, good, &P::scratch, {nullptr, output});
  expect_refused(token_logprobs, good, &P::target_bytes, {0, 2});
}

void check_token_scores() {
  using P = TokenScoresParams;
  const float logits[4] = {1, 1, -INFINITY, 1};
  const int64_t target = 3;
  float logprob, top[2], entropy;
  int64_t top_ids[2], rank;
  alignas(16) char scratch[32];
  CHECK(token_scores_scratch_bytes(1, 4) == 16 && token_scores_scratch_bytes(1, int64_t{1} << 31) == -1);
  TokenLogprobsParams logprobs{.rows = 1,
                               .columns = 4,
                               .logits = logits,
                               .targets = &target,
                               .output = &logprob,
                               .scratch = scratch,
                               .scratch_bytes = 16};
  const auto score = [&](const P& params, const Device& device) {
    return token_scores(logprobs, params, device);
  };
  const P good{.top_k = 2, .top = top, .top_ids = top_ids, .ranks = &rank, .entropy = &entropy, .top_p = 0.5};
  CHECK_OK(score(good, Device{}));
  CHECK(logprob == -INFINITY && rank == 3 && top_ids[0] == 0 && top_ids[1] == 1);
  CHECK(std::abs(top[1] + std::log(2)) < 1e-6 && std::abs(entropy - std::log(2)) < 1e-6);

  expect_refused(score, good, &P::top_k, kImpossible);
  expect_refused<P, float*>(score, good, &P::entropy, {nullptr, top + 1, &logprob});
  expect_refused<P, const float*>(score, good, &P::row_top_p, {top, &logprob});
  expect_refused(score, good, &P::struct_size, {uint64_t{0}, uint64_t{sizeof(P) + 8}});
  logprobs.scratch = scratch + 8;
  CHECK(score(good, Device{}) == Status::kInvalidArgument && std::strstr(last_error(), "aligned to 16"));
}

void check_planner() {
  using P = PlanPrefillParams;
  const int64_t lengths[] = {6, 6};
  PlanRow compress[12], write[12];
  const P good{.batch_size = 2,
               .extend_lens = lengths,
               .seq_lens = lengths,
               .capacity = 12,
               .compress_plan = compress,
               .write_plan = write,
               .compress_ratio = 4,
               .overlap = true};
  PlanCounts counts;
  CHECK_OK(plan_prefill(good, &counts, Device{}));
  CHECK(counts.compress_rows == 2 && counts.write_rows == 12 && compress[1].ragged_id == 9);

  const auto plan = [](const P& params, const Device& device) {
    return plan_prefill(params, nullptr, device);
  };
  CHECK_OK(plan(good, Device{}));
  for (auto field : {&P::batch_size, &P::capacity, &P::compress_ratio})
    expect_refused(plan, good, field, kImpossible);
  expect_refused(plan, good, &P::keep_last, {int64_t{-1}});

  P keeping = good;
  keeping.overlap = false;
  keeping.keep_last = 3;
  CHECK_OK(plan_prefill(keeping, &counts, Device{}));
  CHECK(counts.write_rows == 6);
  keeping.struct_size = offsetof(P, keep_last);  // a caller whose header lacks the field
  CHECK_OK(plan_prefill(keeping, &counts, Device{}));
  CHECK(counts.write_rows == 4);

  expect_refused<P, void*>(plan, good, &P::write_plan, {nullptr, compress + 11});
  expect_refused<P, const int64_t*>(plan, good, &P::seq_lens, {nullptr});
}

void check_ring_planner() {
  using P = RingParams;
  const int64_t length = 4, rid = 1, states[] = {0, 16, 17, 18, 19};
  const int32_t slots[2][4] = {{}, {1, 2, 3, 4}};
  RingCompressRow compress[4];
  RingWriteRow write[4];
  RingDecodeRow last;
  const P good{.batch_size = 1,
               .seq_lens = &length,
               .rid = &rid,
               .req_to_token = {slots[0], 2, 4, 4},
               .full_to_state = states,
               .num_slots = 5,
               .compress_ratio = 4,
               .ring_size = 8,
               .swa_page_size = 16};
  const auto prefill = [&](const P& ring, const Device& device) {
    return plan_ring_prefill(
        ring,
        {.extend_lens = &length, .pad = true, .capacity = 4, .compress_plan = compress, .write_plan = write},
        nullptr, device);
  };
  const auto decode = [&](const P& ring, const Device& device) {
    return plan_ring_decode(ring, &last, device);
  };
  CHECK_OK(prefill(good, Device{}));
  CHECK(compress[0].seq_len == 4 && compress[0].ragged_id == 3 && compress[0].window_len == 4);
  CHECK(compress[0].pages[1] == 2 && compress[1].seq_len == ~0u && write[1].ragged_id == 1 &&
        write[1].loc == 9);
  CHECK_OK(decode(good, Device{}));
  CHECK(last.seq_len == 4 && last.loc == 11 && last.pages[0] == 2);

  for (auto field : {&P::batch_size, &P::num_slots, &P::compress_ratio, &P::ring_size, &P::swa_page_size}) {
    expect_refused(prefill, good, field, kImpossible);
    expect_refused(decode, good, field, kImpossible);
  }
  expect_refused<P, const int64_t*>(decode, good, &P::full_to_state, {nullptr});
  CHECK(plan_ring_decode(good, nullptr, Device{}) == Status::kInvalidArgument);
}

int main() {
  check_softcap();
  check_token_logprobs();
  check_token_scores();
  check_planner();
  check_ring_planner();
}
