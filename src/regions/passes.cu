#include "common/launch.cuh"
#include "regions/heads.h"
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

// A call is a chain of short kernels, so each is set up while the one before it runs.
__device__ __forceinline__ void take_turn() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

Grid chained(dim3 blocks, unsigned threads) {
  return {.blocks = blocks, .threads = threads, .starts_early = true};
}

template <class Pass>
__global__ void __launch_bounds__(kTeamThreads, 1) team_kernel(const __grid_constant__ Pass pass) {
  take_turn();
  pass();
}

template <class Pass>
__global__ void __launch_bounds__(kTeamThreads, 1)
    teams_kernel(const __grid_constant__ Several<Pass> several) {
  take_turn();
  several.passes[blockIdx.x]();
}

template <class Pass>
__device__ __forceinline__ void share_items(const Pass& pass, int64_t* compared) {
  take_turn();
  const int64_t count = pass.count();
  int64_t bytes = 0;
  for (int64_t item = grid_thread() / kWarp; item < count; item += grid_threads() / kWarp)
    bytes += pass(item);
  if (compared && bytes && lane_id() == 0) atomic_add(compared, bytes);
}

template <class Pass>
__global__ void __launch_bounds__(kItemThreads, kItemBlocksPerMultiprocessor)
    items_kernel(const __grid_constant__ Pass pass, int64_t* compared) {
  share_items(pass, compared);
}

template <class Pass>
__global__ void __launch_bounds__(kItemThreads, kItemBlocksPerMultiprocessor)
    all_items_kernel(const __grid_constant__ Several<Pass> several) {
  share_items(several.passes[blockIdx.y], several.passes[blockIdx.y].compared());
}

unsigned item_blocks(Cuda cuda, int64_t expected) {
  return capped_blocks(cuda, ceil_div<int64_t>(expected, kItemWarps), kItemBlocksPerMultiprocessor);
}

}  // namespace

template <class Pass>
void run_team(Cuda cuda, const Pass& pass) {
  launch<team_kernel<Pass>>(cuda, chained(1, kTeamThreads), pass);
}

template <class Pass>
void run_items(Cuda cuda, const Pass& pass, int64_t expected, int64_t* compared) {
  launch<items_kernel<Pass>>(cuda, chained(item_blocks(cuda, expected), kItemThreads), pass, compared);
}

// One pass alone has a quarter of the arguments to send, at addresses that the compiler knows.
template <class Pass>
void run_teams(Cuda cuda, const Several<Pass>& several) {
  static_assert(sizeof(several) <= 4096);
  if (several.count == 1) return run_team(cuda, several.passes[0]);
  launch<teams_kernel<Pass>>(cuda, chained(several.count, kTeamThreads), several);
}

template <class Pass>
void run_all_items(Cuda cuda, const Several<Pass>& several) {
  const Pass& first = several.passes[0];
  if (several.count == 1) return run_items(cuda, first, first.expected(), first.compared());
  int64_t expected = 0;
  for (int nth = 0; nth < several.count; ++nth) expected += several.passes[nth].expected();
  const dim3 blocks(ceil_div<unsigned>(item_blocks(cuda, expected), several.count), several.count);
  launch<all_items_kernel<Pass>>(cuda, chained(blocks, kItemThreads), several);
}

template void run_items(Cuda, const HashSealed&, int64_t, int64_t*);
template void run_team(Cuda, const CloseSeal&);
template void run_items(Cuda, const DigestTensor&, int64_t, int64_t*);
template void run_items(Cuda, const DigestHeads&, int64_t, int64_t*);
template void run_teams(Cuda, const Several<OpenStates>&);
template void run_all_items(Cuda, const Several<HashStates>&);
template void run_teams(Cuda, const Several<CloseStates>&);

}  // namespace kvcanary::regions
