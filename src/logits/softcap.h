// What softcap's back ends share. They get checked, non-empty parameters with 0 < shard_columns <= columns.
#pragma once

#include "common/backend.h"
#include "logits/cap.h"

namespace kvcanary::logits {

void run_softcap(Cpu cpu, const SoftcapParams& params);
void run_softcap(Cuda cuda, const SoftcapParams& params);

// One row of one shard.
template <class In, class Out>
struct Strip {
  const In* input;
  Out* output;
  int64_t length;
};

template <class InputType, class OutputType, class CapType>
struct Softcap {
  using In = InputType;
  using Out = OutputType;

  SoftcapParams params;
  int64_t shards;
  float scale;
  CapType cap;

  KVC_HD Strip<In, Out> strip(int64_t row, int64_t shard) const {
    const int64_t column = shard * params.shard_columns;
    return {
        static_cast<const In*>(params.input) + shard * params.shard_stride + row * params.input_row_stride,
        static_cast<Out*>(params.output) + row * params.output_row_stride + column,
        std::min(params.columns - column, params.shard_columns)};
  }

  KVC_HD Out operator()(In value) const {
    return narrow<Out>(cap.template apply<Division::kRounded>(widen(value) * scale));
  }
};

template <class Body>
void with_softcap(const SoftcapParams& params, Body&& body) {
  with_float_type(params.input_type, [&](auto in) {
    with_float_type(params.output_type, [&](auto out) {
      with_cap(params.cap, [&](auto cap) {
        body(Softcap<decltype(in), decltype(out), decltype(cap)>{
            params, ceil_div(params.columns, params.shard_columns), float(params.scale), cap});
      });
    });
  });
}

}  // namespace kvcanary::logits
