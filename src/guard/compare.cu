#include "digest/hash.cuh"
#include "guard/compare.h"

namespace kvcanary::guard {
namespace {

__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    compare_kernel(const __grid_constant__ State state, const __grid_constant__ Comparison comparison,
                   int tile) {
  const int64_t count = comparison.list.count;
  for (int64_t first = int64_t{blockIdx.x} * tile; first < count; first += int64_t{gridDim.x} * tile) {
    const int64_t item = first + threadIdx.x;
    const int64_t own = threadIdx.x < tile && item < count ? comparison.slot_of(state, item) : -1;
    const auto visit = [&](int thread, int64_t slot, int source, RowDigest found) {
      comparison.visit(state, first + thread, slot, source, found);
      return false;
    };
    hash_tile(comparison.layouts(state), own, visit, {.folds = false, .interleaved = state.interleaved});
  }
}

}  // namespace

void compare(Cuda cuda, const State& state, const Comparison& comparison) {
  const int tile = slots_per_tile(comparison.num_sources);
  const unsigned blocks =
      capped_blocks(cuda, ceil_div<int64_t>(comparison.list.count, tile), kHashBlocksPerMultiprocessor);
  launch<compare_kernel>(cuda, {blocks, kHashThreads, kHashSharedBytes}, state, comparison, tile);
}

}  // namespace kvcanary::guard
