#include "common/launch.cuh"
#include "compat/scatter.h"

namespace kvcanary {
namespace {

constexpr int kThreads = 256;
constexpr int kTokensPerBlock = 4 * kThreads;
constexpr int kBlocksPerMultiprocessor = 8;
// Lengths are on the device, so even a large batch keeps this many blocks for each request, in case it is
// long.
constexpr int64_t kLeastBlocksPerRequest = 4;

__global__ void __launch_bounds__(kThreads)
    scatter_kernel(const __grid_constant__ ScatterTokensParams params) {
  for (int64_t request = blockIdx.y; request < params.batch_size; request += gridDim.y)
    copy_tokens(params, request, grid_thread(), grid_threads());
}

}  // namespace

void scatter_tokens(Cuda cuda, const ScatterTokensParams& params) {
  const int64_t requests = std::clamp<int64_t>(params.batch_size, 1, kMaxGridSide);
  const int64_t longest = std::max<int64_t>(std::min(params.num_tokens, params.token_table.columns), 1);
  const int64_t affordable =
      std::max(kLeastBlocksPerRequest, cuda.multiprocessors * kBlocksPerMultiprocessor / requests);
  const int64_t blocks = std::min(ceil_div<int64_t>(longest, kTokensPerBlock), affordable);
  launch<scatter_kernel>(cuda, {dim3(unsigned(blocks), unsigned(requests)), kThreads}, params);
}

}  // namespace kvcanary
