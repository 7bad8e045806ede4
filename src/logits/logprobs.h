// What token_logprobs' back ends share. They get checked parameters with at least one result.
//
// A first pass reduces each segment of a row to a Partial, and a second merges a row's Partials. Segments and
// the order of every sum depend on the column alone, so neither the batch nor a row's address changes its
// result.
#pragma once

#include "common/backend.h"
#include "logits/cap.h"

namespace kvcanary::logits {

void run_logprobs(Cpu cpu, const TokenLogprobsParams& params);
void run_logprobs(Cuda cuda, const TokenLogprobsParams& params);

constexpr int kSegment = 1024;

struct alignas(8) Partial {
  float peak;    // the largest logit, before the cap
  float weight;  // the sum of the logits' weights, relative to the peak's
};

// 2^x for x up to about 0. NaN stays NaN.
KVC_HD float power_of_two(float x) {
#ifdef __CUDA_ARCH__
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
#else
  // The sum's low bits are the nearest integer. At -127 they make an exponent field of 0, and so a power of
  // 0.
  constexpr float kRounder = 0x1.8p23f + 127;
  x = x < -127.0f ? -127.0f : x;
  const float rounded = x + kRounder;
  const float f = x - (rounded - kRounder);
  const float fraction =
      ((((1.32647273e-3f * f + 9.67151299e-3f) * f + 5.55073358e-2f) * f + 0.240222424f) * f + 0.693147004f) *
          f +
      1;
  return fraction * bits_as<float>(bits_as<uint32_t>(rounded) << 23);
#endif
}

// A logit's unnormalised probability, relative to that of a peak.
template <class CapType>
struct Weigher {
  CapType cap;
  float origin, slope;

  KVC_HD float operator()(float logit) const {
    return power_of_two((cap.template apply<Division::kFast>(logit) - origin) * slope);
  }
};

// The rules that do not depend on how the logits are stored.
template <class CapType>
struct Softmax {
  TokenLogprobsParams params;
  int64_t segments;  // in a row
  CapType cap;

  KVC_HD int segment_length(int64_t segment) const {
    return int(std::min(params.columns - segment * kSegment, int64_t{kSegment}));
  }

  KVC_HD double temperature(int64_t row) const {
    if (!params.row_temperatures) return params.temperature;
    const float given = params.row_temperatures[row];
    return is_positive_float(given) ? given : NAN;
  }

  KVC_HD Weigher<CapType> weigher(float peak, double temperature) const {
    // A segment that is all -inf must weigh 0, and -inf minus itself is NaN.
    const float origin = cap.template apply<Division::kFast>(peak);
    return {cap, origin == -INFINITY ? 0 : origin, float(M_LOG2E) / float(temperature)};
  }

  // As the caller gave it, so perhaps not a column.
  KVC_HD int64_t target(int64_t row, int64_t index) const {
    const int64_t at = row * params.targets_row_stride + index * params.targets_column_stride;
    return params.target_bytes == 8 ? static_cast<const int64_t*>(params.targets)[at]
                                    : static_cast<const int32_t*>(params.targets)[at];
  }

  // In fp64, because a low temperature magnifies the cap's rounding, and this runs only once per result.
  KVC_HD float logprob(float logit, Partial whole, double temperature) const {
    return float((cap.apply_exactly(logit) - cap.apply_exactly(whole.peak)) / temperature -
                 logf(whole.weight));
  }
};

template <class LogitType, class CapType>
struct Logprobs : Softmax<CapType> {
  using Logit = LogitType;
  using Softmax<CapType>::params;

  KVC_HD const Logit* logits(int64_t row) const {
    return static_cast<const Logit*>(params.logits) + row * params.logits_row_stride;
  }

  KVC_HD Partial* partials(int64_t row) const {
    return static_cast<Partial*>(params.scratch) + row * this->segments;
  }

  KVC_HD float target_logit(int64_t row, int64_t index) const {
    const int64_t column = this->target(row, index);
    return in_range(column, params.columns) ? widen(logits(row)[column]) : NAN;
  }
};

template <class Body>
void with_logprobs(const TokenLogprobsParams& params, Body&& body) {
  with_float_type(params.logits_type, [&](auto logit) {
    with_cap(params.cap, [&](auto cap) {
      using Op = Logprobs<decltype(logit), decltype(cap)>;
      body(Op{{params, ceil_div<int64_t>(params.columns, kSegment), cap}});
    });
  });
}

}  // namespace kvcanary::logits
