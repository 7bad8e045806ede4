// The kernel that takes a step's new tokens.
#include "guard/gpu.cuh"
#include "guard/passes.cuh"
#include "guard/write.cuh"

namespace kvcanary::guard {
namespace {

__global__ void __launch_bounds__(kWriteThreads) write_kernel(const __grid_constant__ State given) {
  const auto& [state, call] = block_context(given.control);
  for (uint32_t tile = blockIdx.x; tile < count_write_tiles(call.batch); tile += gridDim.x)
    write_tile(state, call, tile);
  Progress& progress = state.control->progress;
  if (finishes_last(&progress.chain_blocks_done, 1, gridDim.x) && atomic_load(&progress.has_followers))
    link_followers(state, call);
}

}  // namespace

Kernel write_kernel_for(Cuda cuda, const Batch& batch) {
  return {reinterpret_cast<void*>(write_kernel), rounded_blocks(cuda, count_write_tiles(batch), 4),
          kWriteThreads};
}

}  // namespace kvcanary::guard
