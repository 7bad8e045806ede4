#include "canary/chain.cuh"
#include "guard/calls.h"
#include "guard/passes.cuh"
#include "guard/write_rules.h"

namespace kvcanary::guard {
namespace {

struct StampWriter {
  Batch batch;
  __device__ void operator()(const State& state, int64_t token) const {
    stamp_writer(state, batch, state.control->next_call, token);
  }
};

// This lane's token of the 32 from `first`.
__device__ __forceinline__ NewToken lane_token(const State& state, const Batch& batch, uint64_t call,
                                               int32_t first, int32_t end) {
  const int32_t index = first + lane_id();
  const NewToken token = new_token(state, batch, call, min(index, end - 1));
  return {token.live && index < end, token.token, token.position, index < end ? token.target : nullptr};
}

// One warp. It loads several rounds at once, so that the chain waits for memory less often.
__device__ __noinline__ uint64_t walk_chain(const State& state, const Batch& batch, uint64_t running,
                                            int32_t begin, int32_t end, bool store) {
  constexpr int kRounds = 4;
  const uint64_t call = state.control->call;
  for (int32_t first = begin; first < end; first += kRounds * kWarp) {
    NewToken tokens[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      tokens[round] = lane_token(state, batch, call, first + round * kWarp, end);
#pragma unroll
    for (const NewToken& token : tokens)
      advance_chain(running, {token.live, token.token, token.position, store ? token.target : nullptr});
  }
  return running;
}

// One warp stores 32 tokens a level at a time, each once its parent is there. A stretch without branches,
// such as a prefill in the same batch, takes the plain walk.
__device__ __noinline__ void walk_tree(const State& state, const Batch& batch, const Query& query,
                                       uint64_t root) {
  for (int32_t first = query.begin; first < query.end; first += kWarp) {
    const int32_t index = first + lane_id();
    const NewToken token = lane_token(state, batch, state.control->call, first, query.end);
    const int64_t parent = token.target ? parent_of(batch, query, index) : -1;
    if (__all_sync(kAllLanes, token.target && (lane_id() == 0 || parent == index - 1))) {
      uint64_t running = prev_in_tree(state, batch, __shfl_sync(kAllLanes, parent, 0), root);
      advance_chain(running, {true, token.token, token.position, token.target});
    } else {
      bool waiting = token.target;
      while (const unsigned waiters = __ballot_sync(kAllLanes, waiting)) {
        if (waiting && (parent < first || !(waiters >> (parent - first) & 1))) {
          store_link(token, prev_in_tree(state, batch, parent, root));
          waiting = false;
        }
        __syncwarp();
      }
    }
    __syncwarp();
  }
}

// One warp.
__device__ void record_chain(const State& state, const Batch& batch, int64_t row) {
  const Query query = query_of(batch, row);
  if (query.begin == query.end) return;
  uint64_t first = first_prev(state, batch, row, [&](uint64_t& running, int32_t begin, int32_t end) {
    running = walk_chain(state, batch, running, begin, end, false);
  });
  // In a ring the walk may overwrite its own seed, so every lane takes the one that lane 0 read.
  first = __shfl_sync(kAllLanes, first, 0);
  if (batch.parents.data) return walk_tree(state, batch, query, first);
  walk_chain(state, batch, first, query.begin, query.end, true);
}

__device__ __noinline__ void check_item(const State& state, const Batch& batch, int64_t item) {
  if (item < batch.num_requests) check_query(state, batch, item);
  const int stored =
      __popc(__ballot_sync(kAllLanes, item < batch.num_tokens && check_token(state, batch, item)));
  if (lane_id() == 0 && stored) atomic_add(&state.control->counters.slots_recorded, stored);
}

// The first blocks walk the chains, which take longest; the next check; each of the rest hashes a tile.
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    record_kernel(const __grid_constant__ State state, const __grid_constant__ Batch batch,
                  unsigned chain_blocks, unsigned check_blocks) {
  if (blockIdx.x >= chain_blocks + check_blocks) {
    const unsigned others = chain_blocks + check_blocks;
    work_on_job(state, StoreDigests{batch}, blockIdx.x - others, gridDim.x - others);
  } else if (blockIdx.x >= chain_blocks) {
    const int64_t item = grid_thread() - int64_t{chain_blocks} * kHashThreads;
    if (item == 0) state.end_call();
    check_item(state, batch, item);
  } else {
    for (int64_t row = grid_thread() / kWarp; row < batch.num_requests; row += chain_blocks * kHashWarps)
      record_chain(state, batch, row);
  }
}

}  // namespace

void record(Cuda cuda, const State& state, const Batch& batch) {
  run_pass<Role::kOpen>(cuda, state, batch.num_tokens, StampWriter{batch});
  const unsigned chain_blocks =
      capped_blocks(cuda, ceil_div<int64_t>(batch.num_requests, kHashWarps), kHashBlocksPerMultiprocessor);
  const auto check_blocks =
      unsigned(ceil_div<int64_t>(std::max({batch.num_requests, batch.num_tokens, int64_t{1}}), kHashThreads));
  const auto tiles = unsigned(ceil_div<int64_t>(batch.num_tokens, slots_per_tile(state.sources.count)));
  launch<record_kernel>(cuda, {chain_blocks + check_blocks + tiles, kHashThreads, kHashSharedBytes}, state,
                        batch, chain_blocks, check_blocks);
}

}  // namespace kvcanary::guard
