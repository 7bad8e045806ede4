#include <bit>

#include "hostile.h"

using namespace kvcanary;

namespace {

int64_t bytes_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// Rows of any bit patterns, the last without its padding.
void* matrix(Hostile& input, int64_t rows, int64_t columns, int64_t stride, FloatType type) {
  const int64_t bytes = rows ? ((rows - 1) * stride + columns) * bytes_of(type) : 0;
  auto* data = input.buffer<uint8_t>(bytes);
  for (int64_t i = 0; i < bytes; ++i) data[i] = uint8_t(input.below(256));
  return data;
}

double scalar(Hostile& input, double honest) {
  return std::bit_cast<double>(input.spoil(std::bit_cast<int64_t>(honest)));
}

}  // namespace

void queries(Hostile& input) {
  const Device device = {.kind = DeviceKind(input.spoil(input.below(2))),
                         .ordinal = int32_t(input.spoil(0)),
                         .threads = int32_t(input.spoil(1))};
  const Status status = check_device(device);
  CHECK(status != Status::kInternalError && (status == Status::kOk || device.kind != DeviceKind::kCpu));
  CHECK(canary_scratch_bytes(int32_t(input.spoil(5))) >= 0);
  CHECK(token_logprobs_scratch_bytes(input.spoil(3), input.spoil(2000)) >= -1);
}

void compress_plan(Hostile& input) {
  const int64_t batch = input.size(8, 300), capacity = batch > 8 ? 70000 : input.below(120);
  // Among hundreds of lengths one would always be spoilt.
  const auto lengths = [&](int64_t first, int64_t step) {
    int64_t* values = input.counting(batch, first, step);
    for (int64_t i = 8; i < batch; ++i) values[i] = first + i % 8 * step;
    return values;
  };
  PlanPrefillParams params = {.batch_size = batch,
                              .extend_lens = lengths(input.below(9), 1),
                              .seq_lens = lengths(input.below(200), 3),
                              .capacity = capacity,
                              .compress_plan = input.buffer<PlanRow>(capacity),
                              .write_plan = input.buffer<PlanRow>(capacity),
                              .compress_ratio = input.spoil(4),
                              .overlap = input.below(2) == 1,
                              .pad = input.below(2) == 1,
                              .status = input.buffer<int32_t>(1),
                              .keep_last = input.spoil(input.below(4))};
  input.break_one(params, {&PlanPrefillParams::batch_size, &PlanPrefillParams::capacity});
  PlanCounts counts;
  CHECK_SURVIVES(plan_prefill(params, &counts, input.cpu()));
  CHECK(counts.compress_rows <= capacity && counts.write_rows <= capacity);
}

void ring_plans(Hostile& input) {
  const int64_t batch = input.below(6), slots = input.below(250);
  const RequestTable<int32_t> table = input.table(input.below(8), input.below(40));
  const int64_t ratio = input.below(4) ? 4 : 128, ring_size = ratio * (1 + input.below(4));
  RingParams ring = {.batch_size = batch,
                     .seq_lens = input.counting(batch, 8 + input.below(20), 3),
                     .rid = input.counting(batch),
                     .req_to_token = {table.data, table.rows, table.columns, table.row_stride},
                     .full_to_state = input.counting(slots),
                     .num_slots = slots,
                     .compress_ratio = input.spoil(ratio),
                     .ring_size = input.spoil(ring_size),
                     .swa_page_size = input.spoil(ring_size * (1 + input.below(2))),
                     .use_req_ring = input.below(4) == 0,
                     .status = input.buffer<int32_t>(1)};
  input.break_one(ring, {&RingParams::batch_size, &RingParams::num_slots});
  CHECK_SURVIVES(plan_ring_decode(ring, input.buffer<RingDecodeRow>(batch), input.cpu()));

  const int64_t capacity = input.below(120);
  RingPrefillParams params = {.extend_lens = input.counting(batch, input.below(9), 3),
                              .pad = input.below(2) == 1,
                              .capacity = capacity,
                              .compress_plan = input.buffer<RingCompressRow>(capacity),
                              .write_plan = input.buffer<RingWriteRow>(capacity)};
  input.break_one(params, {&RingPrefillParams::capacity});
  PlanCounts counts;
  CHECK_SURVIVES(plan_ring_prefill(ring, params, &counts, input.cpu()));
  CHECK(counts.compress_rows <= capacity && counts.write_rows <= capacity);
}

void cap_logits(Hostile& input) {
  using P = SoftcapParams;
  const int64_t rows = input.below(4), columns = input.size(100, 33000),
                shard = input.below(2) * input.below(40);
  const int64_t shards = shard && columns ? (columns - 1) / shard + 1 : 1, shard_stride = input.below(60);
  const int64_t reach = shard ? (shards - 1) * shard_stride + shard : columns;
  const int64_t stride = input.below(2) ? reach : input.below(120), output_stride = columns + input.below(5);
  const auto from = FloatType(input.below(3)), to = FloatType(input.below(3));
  P params = {.rows = rows,
              .columns = columns,
              .input = matrix(input, rows, reach, stride, from),
              .input_row_stride = stride,
              .shard_columns = shard,
              .shard_stride = shard_stride,
              .output = matrix(input, rows, columns, output_stride, to),
              .output_row_stride = output_stride,
              .input_type = from,
              .output_type = to,
              .scale = scalar(input, 1),
              .cap = scalar(input, 30)};
  input.break_one(params, {&P::rows, &P::columns, &P::input_row_stride, &P::shard_columns, &P::shard_stride,
                           &P::output_row_stride});
  CHECK_SURVIVES(softcap(params, input.cpu()));
}

void score_logits(Hostile& input) {
  using P = TokenLogprobsParams;
  const int64_t rows = input.below(4), columns = input.size(100, 33000),
                stride = input.below(2) * columns + input.below(5);
  const int64_t targets = input.below(4), across = input.below(3), down = input.below(9);
  const int64_t reach = rows && targets ? (rows - 1) * down + (targets - 1) * across + 1 : 0;
  const bool all_scores = input.below(2);
  const auto scratch_bytes = all_scores ? token_scores_scratch_bytes : token_logprobs_scratch_bytes;
  const int64_t scratch = std::max<int64_t>(scratch_bytes(rows, columns), 0);
  const auto type = FloatType(input.below(3));
  const bool narrow = input.below(2);
  P params = {.rows = rows,
              .columns = columns,
              .logits = matrix(input, rows, columns, stride, type),
              .logits_row_stride = stride,
              .logits_type = type,
              .target_bytes = narrow ? 4 : 8,
              .targets = narrow ? static_cast<void*>(input.counting<int32_t>(reach)) : input.counting(reach),
              .targets_per_row = targets,
              .targets_row_stride = down,
              .targets_column_stride = across,
              .cap = scalar(input, 0),
              .temperature = scalar(input, 1),
              .row_temperatures = input.below(2) ? input.counting<float>(rows) : nullptr,
              .output = input.buffer<float>(rows * targets),
              .scratch = input.buffer<char>(scratch),
              .scratch_bytes = scratch};
  input.break_one(params, {&P::rows, &P::columns, &P::logits_row_stride, &P::targets_per_row,
                           &P::targets_row_stride, &P::targets_column_stride, &P::scratch_bytes});
  if (!all_scores) {
    CHECK_SURVIVES(token_logprobs(params, input.cpu()));
    return;
  }

  const int64_t top_k = std::min(input.size(40, 1100), columns);
  const auto fractions = [&] { return input.values<float>(rows, [](int64_t row) { return row % 2; }); };
  TokenScoresParams scores = {.top_k = top_k,
                              .top = input.buffer<float>(rows * top_k),
                              .top_ids = input.buffer<int64_t>(rows * top_k),
                              .ranks = input.buffer<int64_t>(rows),
                              .entropy = input.buffer<float>(rows),
                              .keep_top_k = input.spoil(1 + input.below(200)),
                              .top_p = scalar(input, 0.9),
                              .min_p = scalar(input, 0.01),
                              .row_keep_top_k = input.below(4) ? nullptr : input.counting(rows),
                              .row_top_p = input.below(4) ? nullptr : fractions(),
                              .row_min_p = input.below(4) ? nullptr : fractions()};
  input.break_one(scores, {&TokenScoresParams::top_k, &TokenScoresParams::keep_top_k});
  CHECK_SURVIVES(token_scores(params, scores, input.cpu()));
  for (int64_t i = 0; i < rows * top_k; ++i) CHECK(scores.top_ids[i] >= 0 && scores.top_ids[i] < columns);
}
