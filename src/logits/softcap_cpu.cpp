#include "common/parallel.h"
#include "common/vectorised.h"
#include "logits/softcap.h"

namespace kvcanary::logits {
namespace {

constexpr int64_t kGrain = 1 << 16;

// Output elements [begin, end), counted row by row.
template <class Op>
KVC_HD void cap_range(const Op op, int64_t begin, int64_t end) {
  while (begin < end) {
    const int64_t column = begin % op.params.columns;
    const auto [input, output, length] =
        op.strip(begin / op.params.columns, column / op.params.shard_columns);
    const int64_t first = column % op.params.shard_columns;
    const int64_t stop = std::min(length, first + end - begin);
#pragma GCC ivdep  // the output is the input or apart from it
    for (int64_t i = first; i < stop; ++i) output[i] = op(input[i]);
    begin += stop - first;
  }
}

}  // namespace

void run_softcap(Cpu cpu, const SoftcapParams& params) {
  with_softcap(params, [&]<class Op>(const Op& op) {
    parallel_for(cpu, params.rows * params.columns, kGrain,
                 [&](int64_t begin, int64_t end) { vectorised<cap_range<Op>>(op, begin, end); });
  });
}

}  // namespace kvcanary::logits
