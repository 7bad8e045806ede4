// Softcap and log-probabilities over rows of logits. Strides count elements, and a row's elements are
// adjacent.
#pragma once

#include "kvcanary/core.h"

namespace kvcanary {

enum class FloatType : int32_t { kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2 };

// As a cap: leave the values as they are. Any other cap must be positive and finite.
constexpr double kNoCap = 0;

// output = cap * tanh(scale * input / cap), computed in fp32.
struct SoftcapParams {
  uint64_t struct_size = sizeof(SoftcapParams);
  int64_t rows = 0;
  int64_t columns = 0;  // of the output; the input's further columns are not read

  const void* input = nullptr;
  int64_t input_row_stride = 0;
  // If shard_columns is not 0, column c lies in shard c / shard_columns, and shards are shard_stride apart.
  int64_t shard_columns = 0;
  int64_t shard_stride = 0;

  void* output = nullptr;  // exactly the input, or apart from it
  int64_t output_row_stride = 0;

  FloatType input_type = FloatType::kFloat32;
  FloatType output_type = FloatType::kFloat32;
  double scale = 1;
  double cap = kNoCap;
};

KVCANARY_API Status softcap(const SoftcapParams& params, const Device& device);

// output[r, i] = log_softmax(softcap(logits[r]) / temperature)[targets[r, i]], or NaN if that target is not a
// column.
struct TokenLogprobsParams {
  uint64_t struct_size = sizeof(TokenLogprobsParams);
  int64_t rows = 0;
  int64_t columns = 0;

  const void* logits = nullptr;
  int64_t logits_row_stride = 0;
  FloatType logits_type = FloatType::kFloat32;

  int32_t target_bytes = 8;  // 8 for int64, 4 for int32
  const void* targets = nullptr;
  int64_t targets_per_row = 1;
  int64_t targets_row_stride = 1;
  int64_t targets_column_stride = 1;

  double cap = kNoCap;
  double temperature = 1;
  // [rows], or null. Replaces `temperature`. A row whose entry is not positive and finite gives NaN.
  const float* row_temperatures = nullptr;

  float* output = nullptr;  // [rows, targets_per_row], packed
  void* scratch = nullptr;  // aligned to 8 bytes; it need not be cleared
  int64_t scratch_bytes = 0;
};

// Under 0.4% of the logits, plus 8 bytes a row. Gives -1 for a shape that token_logprobs refuses.
KVCANARY_API int64_t token_logprobs_scratch_bytes(int64_t rows, int64_t columns);

KVCANARY_API Status token_logprobs(const TokenLogprobsParams& params, const Device& device);

// What token_scores adds to token_logprobs. Tokens are ordered by their logits, and then by lower id.
struct TokenScoresParams {
  uint64_t struct_size = sizeof(TokenScoresParams);

  int64_t top_k = 0;           // 0 to columns
  float* top = nullptr;        // [rows, top_k], packed: the logprobs of the first tokens in that order
  int64_t* top_ids = nullptr;  // [rows, top_k], packed
  int64_t* ranks = nullptr;    // [rows]: how many logits are at least the first target's; 0 for no target
  float* entropy = nullptr;    // [rows], in nats

  // These truncate in this order, and each renormalises. A token that is left out has a logprob of -inf.
  int64_t keep_top_k = INT64_MAX;  // 1 or more: keeps that many tokens, and any that tie with the last
  double top_p = 1;                // (0, 1]: keeps the fewest tokens whose probability reaches it
  double min_p = 0;  // [0, 1]: keeps the tokens with at least this share of the highest probability
  // Each is [rows], or null, and replaces the number above. A row whose entry is out of range gives NaN.
  const int64_t* row_keep_top_k = nullptr;
  const float* row_top_p = nullptr;
  const float* row_min_p = nullptr;
};

// Twice what token_logprobs needs. Gives -1 for a shape that token_scores refuses.
KVCANARY_API int64_t token_scores_scratch_bytes(int64_t rows, int64_t columns);

// token_logprobs and more, for at most 2^31 - 1 columns. `logprobs.scratch` must be aligned to 16 bytes and
// hold token_scores_scratch_bytes.
KVCANARY_API Status token_scores(const TokenLogprobsParams& logprobs, const TokenScoresParams& params,
                                 const Device& device);

}  // namespace kvcanary
