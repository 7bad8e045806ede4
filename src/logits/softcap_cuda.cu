#include "common/launch.cuh"
#include "logits/pack.cuh"
#include "logits/softcap.h"

namespace kvcanary::logits {
namespace {

constexpr int kThreads = 128;

// The wider of the two types moves 16 bytes at a time.
template <class Op>
constexpr int kPackSize = 16 / std::max(sizeof(typename Op::In), sizeof(typename Op::Out));

// 16-bit inputs need two loads in flight to reach the memory limit.
template <class Op>
constexpr int kPacks = sizeof(typename Op::In) == 2 ? 2 : 1;

template <class Op>
constexpr int kTile = kThreads * kPacks<Op> * kPackSize<Op>;

// A whole tile whose output is aligned.
template <class Op, class In, class Out>
__device__ void cap_packs(const Op& op, const In* input, Out* output) {
  constexpr int kSize = kPackSize<Op>;
  Pack<In, kSize> loaded[kPacks<Op>];
  const bool aligned = Pack<In, kSize>::fits(input);
#pragma unroll
  for (int p = 0; p < kPacks<Op>; ++p) {
    loaded[p] = Pack<In, kSize>::load(input + (p * kThreads + threadIdx.x) * kSize, aligned);
  }
#pragma unroll
  for (int p = 0; p < kPacks<Op>; ++p) {
    Pack<Out, kSize> capped;
#pragma unroll
    for (int i = 0; i < kSize; ++i) capped.items[i] = op(loaded[p].items[i]);
    capped.store(output + (p * kThreads + threadIdx.x) * kSize);
  }
}

template <class Op>
__global__ __launch_bounds__(kThreads) void softcap_kernel(const __grid_constant__ Op op, int64_t first_row,
                                                           int64_t first_shard) {
  const auto [input, output, length] = op.strip(first_row + blockIdx.y, first_shard + blockIdx.z);
  // Tiles start on the output's pack boundaries, so the first may start before the strip.
  const int lead = reinterpret_cast<uintptr_t>(output) / sizeof(*output) % kPackSize<Op>;
  const int64_t begin = int64_t{blockIdx.x} * kTile<Op> - lead;
  if (begin >= 0 && begin + kTile<Op> <= length) return cap_packs(op, input + begin, output + begin);
  const int64_t end = std::min(begin + kTile<Op>, length);
#pragma unroll 1
  for (int64_t i = std::max<int64_t>(begin, 0) + threadIdx.x; i < end; i += kThreads)
    output[i] = op(input[i]);
}

template <class Op>
void launch_softcap(Cuda cuda, const Op& op) {
  const int64_t tiles = ceil_div<int64_t>(op.params.shard_columns + kPackSize<Op> - 1, kTile<Op>);
  KVC_REQUIRE(tiles <= INT32_MAX, "columns: expected a row that fits on a GPU, got %lld elements",
              static_cast<long long>(op.params.shard_columns));
  for (int64_t shard = 0; shard < op.shards; shard += kMaxGridSide) {
    for (int64_t row = 0; row < op.params.rows; row += kMaxGridSide) {
      const dim3 blocks(tiles, std::min(op.params.rows - row, kMaxGridSide),
                        std::min(op.shards - shard, kMaxGridSide));
      launch<softcap_kernel<Op>>(cuda, {blocks, kThreads}, op, row, shard);
    }
  }
}

}  // namespace

void run_softcap(Cuda cuda, const SoftcapParams& params) {
  with_softcap(params, [&](const auto& op) { launch_softcap(cuda, op); });
}

}  // namespace kvcanary::logits
