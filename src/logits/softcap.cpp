#include "logits/softcap.h"

#include "common/region.h"

namespace kvcanary {
namespace logits {
namespace {

void check_memory(const SoftcapParams& params) {
  const int64_t input_bytes = element_bytes(params.input_type, "input_type");
  const Region output("output", params.output, element_bytes(params.output_type, "output_type"),
                      params.columns, params.rows, params.output_row_stride);
  if (params.rows == 0 || params.columns == 0) return;
  KVC_REQUIRE(params.rows == 1 || params.output_row_stride >= params.columns,
              "output: expected rows that do not overlap, got %" PRId64 " columns with stride %" PRId64,
              params.columns, params.output_row_stride);

  // A row's reach, from its first shard to its last.
  const int64_t last = (params.columns - 1) / params.shard_columns;
  const Region first_row("input", params.input, input_bytes, params.shard_columns, last + 1,
                         params.shard_stride);
  const int64_t reach = std::max(last * params.shard_stride + params.columns - last * params.shard_columns,
                                 std::max<int64_t>(last - 1, 0) * params.shard_stride + params.shard_columns);
  const Region input("the input", params.input, input_bytes, reach, params.rows, params.input_row_stride);

  const bool in_place = params.input == params.output && params.input_type == params.output_type &&
                        last == 0 &&
                        (params.rows == 1 || params.input_row_stride == params.output_row_stride);
  if (!in_place) output.expect_apart_from(input);
}

SoftcapParams checked(SoftcapParams params) {
  if (params.cap != kNoCap) expect_positive_float(params.cap, "cap");
  KVC_REQUIRE(std::abs(params.scale) <= FLT_MAX, "scale: expected a number that is finite in fp32, got %g",
              params.scale);
  KVC_REQUIRE(params.shard_columns >= 0, "shard_columns: expected 0 or more, got %" PRId64,
              params.shard_columns);
  if (params.shard_columns == 0 || params.shard_columns > params.columns)
    params.shard_columns = params.columns;
  check_memory(params);

  // Packed rows are one long row, which leaves no thread idle at a row's end.
  if (params.shard_columns == params.columns && params.input_row_stride == params.columns &&
      params.output_row_stride == params.columns) {
    params.shard_columns = params.columns *= params.rows;
    params.rows = 1;
  }
  return params;
}

}  // namespace
}  // namespace logits

Status softcap(const SoftcapParams& given, const Device& device) {
  return at_boundary([&] {
    const SoftcapParams params = logits::checked(upgraded(given));
    dispatch(device, [&](auto backend) {
      if (params.rows > 0 && params.columns > 0) logits::run_softcap(backend, params);
    });
  });
}

}  // namespace kvcanary
