#include "digest/chain.cuh"
#include "guard/calls.h"
#include "guard/passes.cuh"
#include "guard/write_rules.h"

namespace kvcanary::guard {
namespace {

// This lane's token of the 32 from `first`.
__device__ __forceinline__ NewToken lane_token(const State& state, const Batch& batch, uint64_t call,
                                               int32_t first, int32_t end, bool all_live = false) {
  const int32_t index = first + lane_id();
  const NewToken token = new_token(state, batch, call, min(index, end - 1));
  return {(token.live || all_live) && index < end, token.token, token.position,
          index < end ? token.target : nullptr};
}

// One warp. It loads several rounds at once, so that the chain waits for memory less often.
__device__ __noinline__ uint64_t walk_chain(const State& state, const Batch& batch, uint64_t running,
                                            int64_t row, int32_t end, bool store) {
  constexpr int kRounds = 4;
  const uint64_t call = state.control->call;
  const bool all_live = chains_unstored_tokens(state, batch, row, end);
  for (int32_t first = query_of(batch, row).begin; first < end; first += kRounds * kWarp) {
    NewToken tokens[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      tokens[round] = lane_token(state, batch, call, first + round * kWarp, end, all_live);
#pragma unroll
    for (const NewToken& token : tokens)
      advance_chain(running, {token.live, token.token, token.position, store ? token.target : nullptr});
  }
  return running;
}

// One warp. After the stretch without branches, such as a prefill in the same batch, it stores 32 tokens a
// level at a time, each once its parent is there.
__device__ __noinline__ void walk_tree(const State& state, const Batch& batch, int64_t row, uint64_t root) {
  const Query query = query_of(batch, row);
  const int32_t branch = __reduce_min_sync(kAllLanes, first_branch(batch, query, lane_id(), kWarp));
  if (branch > query.begin) walk_chain(state, batch, root, row, branch, true);
  for (int32_t first = branch; first < query.end; first += kWarp) {
    __syncwarp();
    const NewToken token = lane_token(state, batch, state.control->call, first, query.end);
    const int64_t parent = token.target ? parent_of(batch, query, first + lane_id()) : -1;
    bool waiting = token.target;
    while (const unsigned waiters = __ballot_sync(kAllLanes, waiting)) {
      if (waiting && (parent < first || !(waiters >> (parent - first) & 1))) {
        store_link(token, prev_in_tree(state, batch, parent, root));
        waiting = false;
      }
      __syncwarp();
    }
  }
}

// One warp.
__device__ void record_chain(const State& state, const Batch& batch, int64_t row) {
  const Query query = query_of(batch, row);
  if (query.begin == query.end) return;
  uint64_t first = first_prev(state, batch, row, [&](uint64_t& running, int64_t other, int32_t end) {
    running = walk_chain(state, batch, running, other, end, false);
  });
  // In a ring the walk may overwrite its own seed, so every lane takes the one that lane 0 read.
  first = __shfl_sync(kAllLanes, first, 0);
  if (batch.parents.data) return walk_tree(state, batch, row, first);
  walk_chain(state, batch, first, row, query.end, true);
}

__device__ __noinline__ void check_item(const State& state, const Batch& batch, int64_t item) {
  if (item < batch.num_requests) check_query(state, batch, item);
  const int stored =
      __popc(__ballot_sync(kAllLanes, item < batch.num_tokens && check_token(state, batch, item)));
  if (lane_id() == 0 && stored) atomic_add(&state.control->counters.slots_recorded, stored);
}

// Where each kind of block ends. Both passes share one kernel, since a launch is a fifth of a step's host
// time.
struct Roles {
  unsigned stamping, chaining, checking, hashing;
};

__device__ void open_call(const State& state, const Batch& batch, const Roles& roles) {
  if (grid_thread() == roles.stamping * kHashThreads - 1) state.begin_call();  // a warp with no tokens
  if (grid_thread() < batch.num_tokens) stamp_writer(state, batch, state.control->next_call, grid_thread());
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence();
  atomic_add(&state.control->opened, 1);
}

// A GPU starts blocks in order, and the stamping ones come first and wait for nothing, so this wait ends.
__device__ __forceinline__ void wait_until_open(const State& state, unsigned stamping_blocks) {
  for (int tries = 0; tries < 1 << 25; ++tries) {
    unsigned opened;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(opened) : "l"(&state.control->opened) : "memory");
    if (opened >= stamping_blocks) return;
  }
  // Seconds have passed, so unordered calls on this Guard have upset the count: fail rather than hang.
  __trap();
}

// The last block to finish makes ready for the next call.
__device__ void close_call(const State& state, const Roles& roles) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  wait_until_open(state, roles.stamping);
  const unsigned closing_blocks = roles.hashing - roles.stamping;
  if (atomic_count_modulo(&state.control->closed, closing_blocks) != closing_blocks - 1) return;
  state.control->opened = 0;
  state.end_call();
}

// StoreDigests, started before the stamps are there: it hashes any slot in range, and asks whose it is
// afterwards.
struct StoreDigestsEarly : StoreDigests {
  unsigned stamping_blocks;

  __device__ int64_t slot(const State& state, int64_t index) const {
    const int64_t slot = slot_of_token(batch, index);
    return in_range(slot, state.num_slots) ? slot : -1;
  }

  __device__ bool flag(const State& state, int64_t slot, int source, RowDigest found) const {
    wait_until_open(state, stamping_blocks);
    return writer_of(state, state.control->call, slot) >= 0 && StoreDigests::flag(state, slot, source, found);
  }

  __device__ void finish(const State& state, int64_t index, int64_t slot, uint64_t kv,
                         uint64_t* flagged) const {
    if (StoreDigests::slot(state, index) >= 0) StoreDigests::finish(state, index, slot, kv, flagged);
  }
};

// The chains come before the hashing because they take longest.
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    record_kernel(const __grid_constant__ State state, const __grid_constant__ Batch batch, Roles roles) {
  if (blockIdx.x < roles.stamping) return open_call(state, batch, roles);
  if (blockIdx.x >= roles.checking) {
    work_on_job(state, StoreDigestsEarly{{batch}, roles.stamping}, blockIdx.x - roles.checking,
                roles.hashing - roles.checking);
    return close_call(state, roles);
  }
  if (threadIdx.x == 0) wait_until_open(state, roles.stamping);
  __syncthreads();
  if (blockIdx.x >= roles.chaining) {
    check_item(state, batch, grid_thread() - int64_t{roles.chaining} * kHashThreads);
  } else {
    const int64_t warps = (roles.chaining - roles.stamping) * kHashWarps;
    for (int64_t row = grid_thread() / kWarp - roles.stamping * kHashWarps; row < batch.num_requests;
         row += warps)
      record_chain(state, batch, row);
  }
  close_call(state, roles);
}

unsigned blocks_for(int64_t items, int per_block) { return unsigned(ceil_div<int64_t>(items, per_block)); }

}  // namespace

void record(Cuda cuda, const State& state, const Batch& batch) {
  Roles roles;
  roles.stamping = blocks_for(batch.num_tokens + kWarp, kHashThreads);
  roles.chaining = roles.stamping + capped_blocks(cuda, blocks_for(batch.num_requests, kHashWarps),
                                                  kHashBlocksPerMultiprocessor);
  roles.checking = roles.chaining + blocks_for(std::max(batch.num_requests, batch.num_tokens), kHashThreads);
  roles.hashing = roles.checking + blocks_for(batch.num_tokens, slots_per_tile(state.sources.count));
  launch<record_kernel>(cuda, {roles.hashing, kHashThreads, kHashSharedBytes}, state, batch, roles);
}

}  // namespace kvcanary::guard
