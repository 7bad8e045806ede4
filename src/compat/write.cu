#include "compat/ring.cuh"
#include "compat/write.h"
#include "digest/chain.cuh"
#include "digest/hash.cuh"

namespace kvcanary {
namespace {

// Advances the chain, and stores each lane's token, position and prev in its `record`, if not null; with
// `clear_kv` a zero kv too. A record goes out in one instruction, a word from each of the first lanes, so two
// writers never tear it, and a warp's later write wins.
__device__ __forceinline__ uint64_t store_chain(uint64_t& running, const ChainToken& mine, Record* record,
                                                bool clear_kv) {
  const int lane = lane_id();
  const bool stores = lane < (clear_kv ? 4 : 3);
  // Masks and a predicate by hand: a branch would stop the compiler from hiding the store among the
  // multiplies.
  const auto only = [&](int which) { return uint64_t(int64_t{(lane ^ which) - 1} >> 63); };
  return advance_chain(running, mine, [&](int source, int64_t token, int64_t position, uint64_t prev) {
    const uintptr_t target = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(record), source);
    const uint64_t word = (token & only(0)) | (position & only(1)) | (prev & only(2));
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b64 [%0], %1; }" ::"l"(target + 8 * lane),
        "l"(word), "r"(int(stores && target))
        : "memory");
  });
}

// One warp.
__device__ void write_chain(const Context& context, const WriteParams& plan, int64_t request) {
  RequestWalk walk = start_request(context, plan, request);
  if (lane_id() == 0) context.report(walk.problem);
  __syncwarp();
  const auto read = [&](int64_t first) {
    return first + lane_id() < walk.end ? read_token(plan, first + lane_id()) : TokenInput{};
  };
  int64_t written = 0;
  TokenInput next = read(walk.begin);
  for (int64_t first = walk.begin; first < walk.end; first += kWarp) {
    const TokenInput in = next;
    next = read(first + kWarp);
    const bool live = in.slot >= 0, stored = in_range(in.slot, context.num_slots);
    // No hashing block writes the kv of a slot that a source lacks.
    if (stored && in.slot >= context.hashable_slots) context.record(in.slot)->kv = 0;
    const uint64_t prev = store_chain(walk.running, {live, in.token, in.position},
                                      stored ? context.record(in.slot) : nullptr, context.num_sources == 0);
    written += __popc(__ballot_sync(kAllLanes, stored));

    ViolationRow succession = {};
    if (const unsigned lives = __ballot_sync(kAllLanes, live); walk.assert_positions && lives) {
      const unsigned before = lives & ((1u << lane_id()) - 1);
      const int64_t neighbour = __shfl_sync(kAllLanes, in.position, 31 - __clz(before | 1));
      if (live) succession = check_succession(in, prev, before ? neighbour : walk.last_position);
      walk.last_position = __shfl_sync(kAllLanes, in.position, 31 - __clz(lives));
    }
    report_in_lane_order(context, live ? check_input(context, in, prev) : ViolationRow{}, succession);
  }
  if (lane_id() == 0 && written) atomic_add(context.slot_run_counter, written);
}

// One block.
__device__ void write_digests(const Context& context, const WriteParams& plan, int64_t requests,
                              int64_t tile) {
  const int size = slots_per_tile(context.num_sources);
  const int64_t token = tile * size + threadIdx.x;
  int64_t slot = threadIdx.x < size && token < plan.num_tokens ? slot_to_write(plan, token) : -1;
  bool valid = true;
  for (int64_t request = threadIdx.x; request < requests; request += kHashThreads)
    valid &= valid_range(plan, request);
  const bool all_valid = __syncthreads_and(valid);
  if (!in_range(slot, context.hashable_slots) || !in_a_request(plan, requests, all_valid, token)) slot = -1;
  const uint64_t kv = hash_tile(context.sources(), slot);
  if (slot >= 0) context.record(slot)->kv = kv;
}

// The first blocks walk the chains, which take longest; each of the rest hashes a tile of tokens.
__global__ void __launch_bounds__(kHashThreads, kHashBlocksPerMultiprocessor)
    write_kernel(const __grid_constant__ Context context, const __grid_constant__ WriteParams plan,
                 unsigned chain_blocks) {
  if (threadIdx.x * 8 <= plan.request_capacity) prefetch(plan.offsets + threadIdx.x * 8);
  const int64_t requests = requests_to_write(plan);
  if (blockIdx.x >= chain_blocks) return write_digests(context, plan, requests, blockIdx.x - chain_blocks);
  if (grid_thread() == 0) begin_write(context, plan);
  for (int64_t request = grid_thread() / kWarp; request < requests; request += chain_blocks * kHashWarps) {
    write_chain(context, plan, request);
  }
}

}  // namespace

void write(Cuda cuda, const Context& context, const WriteParams& plan) {
  const unsigned chain_blocks =
      capped_blocks(cuda, ceil_div<int64_t>(plan.request_capacity, kHashWarps), kHashBlocksPerMultiprocessor);
  const int64_t tiles =
      context.num_sources ? ceil_div<int64_t>(plan.num_tokens, slots_per_tile(context.num_sources)) : 0;
  launch<write_kernel>(cuda, {chain_blocks + unsigned(tiles), kHashThreads, kHashSharedBytes}, context, plan,
                       chain_blocks);
}

}  // namespace kvcanary
