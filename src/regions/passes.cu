#include "common/launch.cuh"
#include "regions/passes.h"
#include "regions/seal.h"
#include "regions/states_close.h"
#include "regions/states_hash.h"
#include "regions/states_open.h"

namespace kvcanary::regions {
namespace {

constexpr int kTeamThreads = 512;
constexpr int kItemThreads = 256, kItemWarps = kItemThreads / kWarp;
// A thread has up to 128 bytes in flight, so a multiprocessor has up to 96 KiB, which hides a miss.
constexpr int kItemBlocksPerMultiprocessor = 3;

template <class Pass>
__global__ void __launch_bounds__(kTeamThreads, 1) team_kernel(const __grid_constant__ Pass pass) {
  pass();
}

template <class Pass>
__global__ void __launch_bounds__(kItemThreads, kItemBlocksPerMultiprocessor)
    items_kernel(const __grid_constant__ Pass pass, int64_t* compared) {
  const int64_t count = pass.count();
  int64_t bytes = 0;
  for (int64_t item = grid_thread() / kWarp; item < count; item += grid_threads() / kWarp)
    bytes += pass(item);
  if (compared && bytes && lane_id() == 0) atomic_add(compared, bytes);
}

}  // namespace

template <class Pass>
void run_team(Cuda cuda, const Pass& pass) {
  launch<team_kernel<Pass>>(cuda, {1, kTeamThreads}, pass);
}

template <class Pass>
void run_items(Cuda cuda, const Pass& pass, int64_t expected, int64_t* compared) {
  const unsigned blocks =
      capped_blocks(cuda, ceil_div<int64_t>(expected, kItemWarps), kItemBlocksPerMultiprocessor);
  launch<items_kernel<Pass>>(cuda, {blocks, kItemThreads}, pass, compared);
}

template void run_items(Cuda, const HashSealed&, int64_t, int64_t*);
template void run_team(Cuda, const CloseSeal&);
template void run_items(Cuda, const DigestTensor&, int64_t, int64_t*);
template void run_team(Cuda, const OpenStates&);
template void run_items(Cuda, const HashStates&, int64_t, int64_t*);
template void run_team(Cuda, const CloseStates&);

}  // namespace kvcanary::regions
