#include "canary.h"

#include <vector>

namespace kvcanary::bindings {
namespace {

#define KVC_INTEGER(owner, field) integer(attribute(owner, KVC_NAME(field)), field)

template <class T>
T* counter(const Tensor& tensor) {
  return tensor.vector<T>(1);
}

Source read_source(Call& call, py::handle object) {
  const Tensor tensor = call.tensor(attribute(object, KVC_NAME("tensor")), "real_kv_sources: tensor");
  tensor.expect_shape({kAnySize, kAnySize}).expect_packed_rows();
  const int64_t page_size = KVC_INTEGER(object, "page_size");
  const int64_t slot_bytes = KVC_INTEGER(object, "num_bytes_per_token");
  const int64_t read_bytes = KVC_INTEGER(object, "read_bytes");
  const int64_t row_bytes = tensor.size(1) * tensor.element_bytes();
  if (page_size <= 0)
    throw py::value_error("page_size: expected a positive count, got " + std::to_string(page_size));
  if (slot_bytes <= 0 || slot_bytes > row_bytes / page_size) {
    throw py::value_error("num_bytes_per_token: expected 1 to " + std::to_string(row_bytes / page_size) +
                          ", so that page_size " + std::to_string(page_size) + " fits a row of " +
                          std::to_string(row_bytes) + " bytes, got " + std::to_string(slot_bytes));
  }
  if (read_bytes <= 0 || read_bytes > slot_bytes) {
    throw py::value_error("read_bytes: expected 1 to num_bytes_per_token (" + std::to_string(slot_bytes) +
                          "), got " + std::to_string(read_bytes));
  }
  return {.data = tensor.data(),
          .num_pages = tensor.size(0),
          .page_size = page_size,
          .page_stride = tensor.stride(0) * tensor.element_bytes(),
          .slot_stride = slot_bytes,
          .ndim = 1,
          .shape = {read_bytes},
          .strides = {1}};
}

// A VerifyOrWriteContext, with the memory that its struct points to.
class ContextArgument {
 public:
  ContextArgument(Call& call, py::handle context) {
    const py::object buffer = attribute(context, KVC_NAME("canary_buf"));
    read_records(call.tensor(buffer, "canary_buf"));
    const Tensor ring = KVC_FIELD(call, context, "violation_ring");
    ring.expect_dtype(kInt64).expect_shape({kAnySize, kViolationFields}).expect_contiguous();
    value.violation_ring = ring.data<int64_t>();
    value.ring_capacity = ring.size(0);
    value.tag = KVC_INTEGER(context, "kernel_kind");
    value.violation_write_index = counter<int32_t>(KVC_FIELD(call, context, "violation_write_index"));
    value.slot_run_counter = counter<int64_t>(KVC_FIELD(call, context, "slot_run_counter"));
    value.kernel_run_counter = counter<int64_t>(KVC_FIELD(call, context, "kernel_run_counter"));
    value.enable_chain_position_assert =
        counter<int32_t>(KVC_FIELD(call, context, "enable_chain_position_assert"));
    const int64_t mode = KVC_INTEGER(context, "real_kv_hash_mode");
    if (mode < 0 || mode > int64_t(HashMode::kAll)) {
      throw py::value_error("real_kv_hash_mode: expected NONE (0), PARTIAL (1) or ALL (2), got " +
                            std::to_string(mode));
    }
    value.hash_mode = HashMode(mode);

    const py::object sources = attribute(context, KVC_NAME("real_kv_sources"));
    sources_.reserve(py::len_hint(sources));
    for (py::handle source : sources) sources_.push_back(read_source(call, source));
    value.sources = sources_.data();
    value.num_sources = int32_t(sources_.size());
    // torch's allocator is stream-ordered and knows about capture, so this may be dropped after the launch.
    if (const int64_t bytes = canary_scratch_bytes(value.num_sources);
        bytes && value.hash_mode != HashMode::kNone) {
      value.scratch = call.tensor(buffer.attr(KVC_NAME("new_empty"))(bytes), "scratch").data();
    }
  }

  CanaryContext value;

 private:
  void read_records(const Tensor& buffer) {
    buffer.expect_dtype(kUInt8).expect_shape({kAnySize, kAnySize}).expect_packed_rows();
    if (buffer.size(1) < kRecordBytes)
      buffer.refuse("rows of 32 bytes or more", "shape " + buffer.shape_text());
    value.records = buffer.data();
    value.num_slots = buffer.size(0);
    value.record_stride = buffer.size(0) > 1 ? buffer.stride(0) : kRecordBytes;
    if (value.record_stride < kRecordBytes ||
        (value.record_stride | reinterpret_cast<intptr_t>(value.records)) % 8) {
      buffer.refuse("separate rows that start on multiples of 8 bytes",
                    "row stride " + std::to_string(value.record_stride) + " from address % 8 = " +
                        std::to_string(reinterpret_cast<uintptr_t>(value.records) % 8));
    }
  }

  std::vector<Source> sources_;
};

void verify(py::handle context_object, py::handle plan, bool check_tokens, py::handle scrub_visits,
            py::handle scrub_period) {
  Call call;
  const ContextArgument context(call, context_object);
  VerifyParams params = read_verify_plan(call, plan, check_tokens);
  if (!scrub_visits.is_none()) {
    params.scrub_visits = call.tensor(scrub_visits, "scrub_visits").vector<int32_t>(context.value.num_slots);
    params.scrub_period = integer(scrub_period, "scrub_period");
  }
  call.run([&](const Device& device) { return canary_verify(context.value, params, device); });
}

void write(py::handle context_object, py::handle plan, py::handle input_ids, py::handle positions,
           py::handle out_cache_loc, bool assert_inputs, py::handle expected_tokens,
           py::handle expected_positions, py::handle window_map) {
  Call call;
  const ContextArgument context(call, context_object);
  WriteParams params;
  const Tensor seeds = KVC_FIELD(call, plan, "write_seed_slot_indices");
  params.seed_slots = seeds.vector<int64_t>();
  params.request_capacity = seeds.size(0);
  params.offsets = KVC_FIELD(call, plan, "write_offsets").vector<int64_t>(params.request_capacity + 1);
  params.num_requests = counter<int32_t>(KVC_FIELD(call, plan, "write_num_valid_reqs"));
  const Tensor tokens = call.tensor(input_ids, "input_ids");
  params.tokens = tokens.vector<int64_t>();
  params.num_tokens = tokens.size(0);
  params.positions = call.tensor(positions, "positions").vector<int64_t>(params.num_tokens);
  params.slots = call.tensor(out_cache_loc, "out_cache_loc").vector<int64_t>(params.num_tokens);

  const auto expected = [&](py::handle object, const char* name) -> const int64_t* {
    if (object.is_none() == assert_inputs) {
      throw py::value_error(std::string(name) +
                            (assert_inputs
                                 ? ": expected a tensor, as enable_write_input_assert is on, got None"
                                 : ": expected None, as enable_write_input_assert is off"));
    }
    return assert_inputs ? call.tensor(object, name).vector<int64_t>(params.num_tokens) : nullptr;
  };
  params.expected_tokens = expected(expected_tokens, "expected_input_tokens");
  params.expected_positions = expected(expected_positions, "expected_input_positions");
  if (!window_map.is_none()) read_window_map(call.tensor(window_map, "swa_index_lut"), params);
  call.run([&](const Device& device) { return canary_write(context.value, params, device); });
}

}  // namespace

VerifyParams read_verify_plan(Call& call, py::handle plan, bool with_tokens) {
  VerifyParams params;
  const Tensor slots = KVC_FIELD(call, plan, "verify_slot_indices");
  params.slots = slots.vector<int64_t>();
  params.capacity = slots.size(0);
  const int64_t* tokens = KVC_FIELD(call, plan, "verify_expected_tokens").vector<int64_t>(params.capacity);
  params.expected_tokens = with_tokens ? tokens : nullptr;
  params.expected_positions =
      KVC_FIELD(call, plan, "verify_expected_positions").vector<int64_t>(params.capacity);
  params.previous_slots = KVC_FIELD(call, plan, "verify_prev_slot_indices").vector<int64_t>(params.capacity);
  params.num_valid = counter<int32_t>(KVC_FIELD(call, plan, "verify_num_valid"));
  params.enable = counter<int32_t>(KVC_FIELD(call, plan, "enable"));
  return params;
}

void bind_canary(py::module_& module) {
  module.def("canary_verify", verify);
  module.def("canary_write", write);
  module.attr("RECORD_BYTES") = kRecordBytes;
  module.attr("VIOLATION_FIELDS") = kViolationFields;
  module.attr("HASH_NONE") = int(HashMode::kNone);
  module.attr("HASH_PARTIAL") = int(HashMode::kPartial);
  module.attr("HASH_ALL") = int(HashMode::kAll);
  module.attr("FAIL_REASONS") = py::dict(py::arg("VERIFY_CHAIN_HASH_MISMATCH") = +kVerifyChainHashMismatch,
                                         py::arg("VERIFY_POSITION_MISMATCH") = +kVerifyPositionMismatch,
                                         py::arg("VERIFY_REAL_KV_HASH_MISMATCH") = +kVerifyRealKvHashMismatch,
                                         py::arg("WRITE_TOKEN_MISMATCH") = +kWriteTokenMismatch,
                                         py::arg("WRITE_POSITION_MISMATCH") = +kWritePositionMismatch,
                                         py::arg("VERIFY_TOKEN_MISMATCH") = +kVerifyTokenMismatch,
                                         py::arg("INDEX_OUT_OF_RANGE") = +kIndexOutOfRange);
}

}  // namespace kvcanary::bindings
