#include "kvcanary/compress.h"

#include "tensor.h"

namespace kvcanary::bindings {
namespace {

template <class Row>
Row* plan_rows(const Tensor& plan, int64_t capacity) {
  return plan.expect_dtype(kUInt8).expect_shape({capacity, sizeof(Row)}).expect_contiguous().data<Row>();
}

int32_t* optional_status(Call& call, py::handle object) {
  if (object.is_none()) return nullptr;
  const Tensor status = call.tensor(object, "status");
  if (status.expect_dtype(kInt32).numel() != 1) status.refuse("one element", "shape " + status.shape_text());
  return status.data<int32_t>();
}

py::tuple compress_plans(py::handle extend_object, py::handle seq_object, py::handle compress_object,
                         py::handle write_object, py::handle ratio, bool overlap, bool pad,
                         py::handle status_object, py::handle keep_last) {
  Call call;
  const Tensor extend_lens = call.tensor(extend_object, "extend_lens");
  const Tensor seq_lens = call.tensor(seq_object, "seq_lens");
  const Tensor compress_plan = call.tensor(compress_object, "compress_plan");
  const Tensor write_plan = call.tensor(write_object, "write_plan");

  PlanPrefillParams params;
  params.extend_lens = extend_lens.vector<const int64_t>();
  params.batch_size = extend_lens.size(0);
  params.seq_lens = seq_lens.vector<const int64_t>(params.batch_size);
  params.compress_plan = plan_rows<PlanRow>(compress_plan, kAnySize);
  params.capacity = compress_plan.size(0);
  params.write_plan = plan_rows<PlanRow>(write_plan, params.capacity);
  params.compress_ratio = integer(ratio, "compress_ratio");
  params.overlap = overlap;
  params.pad = pad;
  params.keep_last = integer(keep_last, "keep_last");
  params.status = optional_status(call, status_object);

  PlanCounts counts;
  call.run([&](const Device& device) { return plan_prefill(params, &counts, device); });
  return py::make_tuple(counts.compress_rows, counts.write_rows);
}

RingParams ring_params(Call& call, py::handle seq_object, py::handle rid, py::handle req_to_token,
                       py::handle states_object, py::handle ratio, py::handle swa_page_size,
                       py::handle ring_size, bool use_req_ring, py::handle status) {
  RingParams ring;
  const Tensor seq_lens = call.tensor(seq_object, "seq_lens");
  ring.seq_lens = seq_lens.vector<const int64_t>();
  ring.batch_size = seq_lens.size(0);
  ring.rid = call.tensor(rid, "rid").vector<const int64_t>(ring.batch_size);
  ring.req_to_token = request_table<const int32_t>(call.tensor(req_to_token, "req_to_token"));
  const Tensor full_to_state = call.tensor(states_object, "full_to_state");
  ring.full_to_state = full_to_state.vector<const int64_t>();
  ring.num_slots = full_to_state.size(0);
  ring.compress_ratio = integer(ratio, "compress_ratio");
  ring.swa_page_size = integer(swa_page_size, "swa_page_size");
  ring.ring_size = integer(ring_size, "ring_size");
  ring.use_req_ring = use_req_ring;
  ring.status = optional_status(call, status);
  return ring;
}

py::tuple ring_prefill(py::handle extend_lens, py::handle compress_object, py::handle write_plan, bool pad,
                       py::handle seq_lens, py::handle rid, py::handle req_to_token, py::handle full_to_state,
                       py::handle ratio, py::handle swa_page_size, py::handle ring_size, bool use_req_ring,
                       py::handle status) {
  Call call;
  const RingParams ring = ring_params(call, seq_lens, rid, req_to_token, full_to_state, ratio, swa_page_size,
                                      ring_size, use_req_ring, status);
  RingPrefillParams params;
  params.extend_lens = call.tensor(extend_lens, "extend_lens").vector<const int64_t>(ring.batch_size);
  const Tensor compress_plan = call.tensor(compress_object, "compress_plan");
  params.compress_plan = plan_rows<RingCompressRow>(compress_plan, kAnySize);
  params.capacity = compress_plan.size(0);
  params.write_plan = plan_rows<RingWriteRow>(call.tensor(write_plan, "write_plan"), params.capacity);
  params.pad = pad;

  PlanCounts counts;
  call.run([&](const Device& device) { return plan_ring_prefill(ring, params, &counts, device); });
  return py::make_tuple(counts.compress_rows, counts.write_rows);
}

void ring_decode(py::handle decode_plan, py::handle seq_lens, py::handle rid, py::handle req_to_token,
                 py::handle full_to_state, py::handle ratio, py::handle swa_page_size, py::handle ring_size,
                 bool use_req_ring, py::handle status) {
  Call call;
  const RingParams ring = ring_params(call, seq_lens, rid, req_to_token, full_to_state, ratio, swa_page_size,
                                      ring_size, use_req_ring, status);
  auto* const plan = plan_rows<RingDecodeRow>(call.tensor(decode_plan, "decode_plan"), ring.batch_size);
  call.run([&](const Device& device) { return plan_ring_decode(ring, plan, device); });
}

}  // namespace

void bind_compress(py::module_& module) {
  module.def("plan_prefill", compress_plans);
  module.def("plan_ring_prefill", ring_prefill);
  module.def("plan_ring_decode", ring_decode);
  module.attr("PLAN_ROW_BYTES") = sizeof(PlanRow);
  module.attr("PLAN_NEGATIVE_LENGTH") = int{kPlanNegativeLength};
  module.attr("PLAN_EXTEND_PAST_SEQ") = int{kPlanExtendPastSeq};
  module.attr("PLAN_LENGTH_PAST_32_BITS") = int{kPlanLengthPast32Bits};
  module.attr("PLAN_OVER_CAPACITY") = int{kPlanOverCapacity};
  module.attr("PLAN_BAD_INDEX") = int{kPlanBadIndex};
}

}  // namespace kvcanary::bindings
