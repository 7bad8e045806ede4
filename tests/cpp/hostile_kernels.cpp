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

void compress_plan(Hostile& input) {
  const int64_t batch = input.below(8), capacity = input.below(120);
  const PlanPrefillParams params = {.batch_size = batch,
                                    .extend_lens = input.counting(batch, input.below(9)),
                                    .seq_lens = input.counting(batch, input.below(200), 3),
                                    .capacity = capacity,
                                    .compress_plan = input.buffer<PlanRow>(capacity),
                                    .write_plan = input.buffer<PlanRow>(capacity),
                                    .status = input.buffer<int32_t>(1),
                                    .compress_ratio = input.spoil(4),
                                    .overlap = input.below(2) == 1,
                                    .pad = input.below(2) == 1};
  PlanCounts counts;
  CHECK_SURVIVES(plan_prefill(params, &counts, input.cpu()));
  CHECK(counts.compress_rows <= capacity && counts.write_rows <= capacity);
}

void logits(Hostile& input) {
  const int64_t rows = input.below(4), columns = input.below(100), stride = columns + input.below(5),
                targets = input.below(4);
  const auto from = FloatType(input.below(3)), to = FloatType(input.below(3));
  const void* values = matrix(input, rows, columns, stride, from);
  const int64_t shard = input.below(2) * input.below(40);
  CHECK_SURVIVES(softcap({.rows = rows,
                          .columns = columns,
                          .input = values,
                          .input_row_stride = stride,
                          .shard_columns = shard,
                          .shard_stride = shard,
                          .output = matrix(input, rows, columns, stride, to),
                          .output_row_stride = stride,
                          .input_type = from,
                          .output_type = to,
                          .scale = scalar(input, 1),
                          .cap = scalar(input, 30)},
                         input.cpu()));

  const int64_t scratch = std::max<int64_t>(token_logprobs_scratch_bytes(rows, columns), 0);
  CHECK_SURVIVES(token_logprobs({.rows = rows,
                                 .columns = columns,
                                 .logits = values,
                                 .logits_row_stride = stride,
                                 .logits_type = from,
                                 .targets = input.counting(rows * targets),
                                 .targets_per_row = targets,
                                 .targets_row_stride = targets,
                                 .cap = scalar(input, 0),
                                 .temperature = scalar(input, 1),
                                 .row_temperatures = input.below(2) ? input.counting<float>(rows) : nullptr,
                                 .output = input.buffer<float>(rows * targets),
                                 .scratch = input.buffer<char>(scratch),
                                 .scratch_bytes = scratch},
                                input.cpu()));
}
