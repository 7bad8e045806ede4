#include "kvcanary/plan.h"

#include "canary.h"

namespace kvcanary::bindings {
namespace {

void read_outputs(Call& call, py::handle verify_plan, py::handle write_plan, PlanParams& params) {
  // The same tensors that verify will read.
  const VerifyParams verify = read_verify_plan(call, verify_plan, true);
  params.verify_capacity = verify.capacity;
  params.slots = const_cast<int64_t*>(verify.slots);
  params.expected_tokens = const_cast<int64_t*>(verify.expected_tokens);
  params.expected_positions = const_cast<int64_t*>(verify.expected_positions);
  params.previous_slots = const_cast<int64_t*>(verify.previous_slots);
  params.num_valid = const_cast<int32_t*>(verify.num_valid);
  params.enable = const_cast<int32_t*>(verify.enable);

  const Tensor seeds = KVC_FIELD(call, write_plan, "write_seed_slot_indices");
  params.seed_slots = seeds.vector<int64_t>();
  params.request_capacity = seeds.size(0);
  params.offsets = KVC_FIELD(call, write_plan, "write_offsets").vector<int64_t>(seeds.size(0) + 1);
  params.num_requests = KVC_FIELD(call, write_plan, "write_num_valid_reqs").vector<int32_t>(1);
}

void plan(py::handle verify_plan, py::handle write_plan, py::handle req_pool_indices, py::handle prefix_lens,
          py::handle extend_seq_lens, py::handle req_to_token, py::handle window, py::handle window_map,
          py::handle verify_capacity, py::handle token_table, py::handle token_table_lens,
          py::handle token_offset) {
  Call call;
  PlanParams params;
  read_outputs(call, verify_plan, write_plan, params);
  if (const int64_t stated = integer(verify_capacity, "verify_capacity"); stated != params.verify_capacity) {
    throw py::value_error("verify_capacity: expected " + std::to_string(params.verify_capacity) +
                          ", that of verify_plan_out, got " + std::to_string(stated));
  }

  const Tensor rows = call.tensor(req_pool_indices, "req_pool_indices");
  params.request_rows = rows.vector<int64_t>();
  params.batch_size = rows.size(0);
  if (params.batch_size > params.request_capacity) {
    rows.refuse(
        "at most " + std::to_string(params.request_capacity) + " requests, the capacity of write_plan_out",
        std::to_string(params.batch_size));
  }
  params.prefix_lens = call.tensor(prefix_lens, "prefix_lens").vector<int64_t>(params.batch_size);
  params.extend_lens = call.tensor(extend_seq_lens, "extend_seq_lens").vector<int64_t>(params.batch_size);
  params.slot_table = request_table<const int32_t>(call.tensor(req_to_token, "req_to_token"));

  params.window = integer(window, "swa_window_size");
  if (params.window < 0)
    throw py::value_error("swa_window_size: expected 0 or more, got " + std::to_string(params.window));
  if (!window_map.is_none()) {
    read_window_map(call.tensor(window_map, "full_to_swa_index_mapping"), params);
  } else if (params.window > 0) {
    throw py::value_error(
        "full_to_swa_index_mapping: expected a tensor, as swa_window_size is set, got None");
  }

  params.token_offset = integer(token_offset, "kv_token_id_vs_position_offset");
  // SGLang passes the lengths even without a table.
  if (!token_table.is_none()) {
    constexpr const char* kLens = "req_to_verify_expected_tokens_valid_lens";
    if (token_table_lens.is_none()) {
      throw py::value_error(std::string(kLens) +
                            ": expected a tensor, as req_to_verify_expected_tokens is given, got None");
    }
    params.token_table =
        request_table<const int32_t>(call.tensor(token_table, "req_to_verify_expected_tokens"));
    params.token_table_lens = call.tensor(token_table_lens, kLens).vector<int64_t>(params.batch_size);
  }
  call.run([&](const Device& device) { return canary_plan(params, device); });
}

void scatter_tokens(py::handle flat_in, py::handle offsets, py::handle req_pool_indices,
                    py::handle pool_out) {
  Call call;
  ScatterTokensParams params;
  const Tensor tokens = call.tensor(flat_in, "flat_in");
  params.tokens = tokens.vector<int64_t>();
  params.num_tokens = tokens.size(0);
  const Tensor rows = call.tensor(req_pool_indices, "req_pool_indices");
  params.request_rows = rows.vector<int64_t>();
  params.batch_size = rows.size(0);
  params.offsets = call.tensor(offsets, "offsets").vector<int64_t>(params.batch_size + 1);
  params.token_table = request_table<int32_t>(call.tensor(pool_out, "pool_out").expect_writable());
  call.run([&](const Device& device) { return canary_scatter_tokens(params, device); });
}

void map_slots(py::handle slots_object, py::handle window_map) {
  Call call;
  MapSlotsParams params;
  const Tensor slots = call.tensor(slots_object, "slots");
  params.slots = slots.vector<int64_t>();
  params.count = slots.size(0);
  read_window_map(call.tensor(window_map, "full_to_swa_index_mapping"), params);
  call.run([&](const Device& device) { return canary_map_slots(params, device); });
}

}  // namespace

void bind_plan(py::module_& module) {
  module.def("canary_plan", plan);
  module.def("canary_scatter_tokens", scatter_tokens);
  module.def("canary_map_slots", map_slots);
}

}  // namespace kvcanary::bindings
