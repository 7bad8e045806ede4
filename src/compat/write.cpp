#include "compat/write.h"

#include <cinttypes>

#include "common/parallel.h"
#include "digest/hash_cpu.h"

namespace kvcanary {
namespace {

void write_chain(const Context& context, const WriteParams& plan, int64_t request) {
  RequestWalk walk = start_request(context, plan, request);
  context.report(walk.problem);
  int64_t written = 0;
  for (int64_t index = walk.begin; index < walk.end; ++index) {
    const TokenInput in = read_token(plan, index);
    if (in.slot < 0) continue;
    context.report(check_input(context, in, walk.running));
    if (walk.assert_positions) context.report(check_succession(in, walk.running, walk.last_position));
    if (in.slot < context.num_slots) {
      *context.record(in.slot) = {in.token, in.position, walk.running, 0};
      ++written;
    }
    walk.running = link(walk.running, in.token, in.position);
    walk.last_position = in.position;
  }
  atomic_add(context.slot_run_counter, written);
}

void write(Cpu cpu, const Context& context, const WriteParams& plan) {
  begin_write(context, plan);
  const int64_t requests = requests_to_write(plan);
  bool all_valid = true;
  for (int64_t request = 0; request < requests; ++request) {
    write_chain(context, plan, request);
    all_valid = all_valid && valid_range(plan, request);
  }
  if (context.num_sources == 0) return;

  const auto slot_of = [&](int64_t token) {
    const int64_t slot = slot_to_write(plan, token);
    return slot < context.hashable_slots && in_a_request(plan, requests, all_valid, token) ? slot : -1;
  };
  parallel_for(cpu, plan.num_tokens, hash_grain(context.sources()), [&](int64_t begin, int64_t end) {
    for_each_tile(begin, end, slot_of, [&](CpuTile& tile) {
      tile.hash(context.sources());
      for (int i = 0; i < tile.count; ++i) atomic_store(&context.record(tile.slot[i])->kv, tile.kv[i]);
    });
  });
}

void validate(const WriteParams& plan) {
  KVC_REQUIRE(plan.request_capacity >= 0 && plan.window_map_size >= 0,
              "request_capacity and window_map_size: expected counts");
  KVC_REQUIRE(in_range(plan.num_tokens, 1 << 30), "num_tokens: expected under 2^30, got %" PRId64,
              plan.num_tokens);
  KVC_REQUIRE(plan.num_requests && plan.offsets && (plan.seed_slots || plan.request_capacity == 0),
              "num_requests, offsets and seed_slots: expected memory, got null");
  KVC_REQUIRE(plan.num_tokens == 0 || (plan.tokens && plan.positions && plan.slots),
              "tokens, positions and slots: expected memory, got null");
  KVC_REQUIRE(!plan.expected_tokens == !plan.expected_positions,
              "expected_tokens and expected_positions: expected both or neither");
}

}  // namespace

Status canary_write(const CanaryContext& context, const WriteParams& params, const Device& device) {
  return at_boundary([&] {
    const WriteParams plan = upgraded(params);
    validate(plan);
    dispatch(device, [&](auto backend) { write(backend, make_context(backend, context), plan); });
  });
}

}  // namespace kvcanary
