#include "logits/logprobs.h"

#include "logits/arguments.h"

namespace kvcanary {

int64_t token_logprobs_scratch_bytes(int64_t rows, int64_t columns) {
  return logits::scratch_bytes(rows, columns, sizeof(logits::Partial));
}

Status token_logprobs(const TokenLogprobsParams& given, const Device& device) {
  return at_boundary([&] {
    const TokenLogprobsParams params = upgraded(given);
    logits::check_settings(params);
    if (params.rows > 0 && params.targets_per_row > 0) logits::check_memory(params, sizeof(logits::Partial));
    dispatch(device, [&](auto backend) {
      if (params.rows > 0 && params.targets_per_row > 0) logits::run_logprobs(backend, params);
    });
  });
}

}  // namespace kvcanary
