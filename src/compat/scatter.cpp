#include "compat/scatter.h"

#include "common/region.h"

namespace kvcanary {
namespace {

void validate(const ScatterTokensParams& params) {
  const auto& table = params.token_table;
  const Region target("token_table", table.data, 4, table.columns, table.rows, table.row_stride);
  target.expect_apart_from({"tokens", params.tokens, 8, params.num_tokens});
  target.expect_apart_from({"request_rows", params.request_rows, 8, params.batch_size});
  target.expect_apart_from({"offsets", params.offsets, 8, params.batch_size + 1});
}

// On one thread: two requests may name the same row.
void scatter_tokens(Cpu, const ScatterTokensParams& params) {
  for (int64_t request = 0; request < params.batch_size; ++request) copy_tokens(params, request, 0, 1);
}

}  // namespace

Status canary_scatter_tokens(const ScatterTokensParams& given, const Device& device) {
  return at_boundary([&] {
    const ScatterTokensParams params = upgraded(given);
    validate(params);
    dispatch(device, [&](auto backend) { scatter_tokens(backend, params); });
  });
}

}  // namespace kvcanary
