#include "kvcanary/compress.h"

#include "tensor.h"

namespace kvcanary::bindings {
namespace {

void* plan_rows(const Tensor& plan, int64_t capacity) {
  return plan.expect_dtype(kUInt8).expect_shape({capacity, sizeof(PlanRow)}).expect_contiguous().data();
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
  params.compress_plan = plan_rows(compress_plan, kAnySize);
  params.capacity = compress_plan.size(0);
  params.write_plan = plan_rows(write_plan, params.capacity);
  params.compress_ratio = integer(ratio, "compress_ratio");
  params.overlap = overlap;
  params.pad = pad;
  params.keep_last = integer(keep_last, "keep_last");
  if (!status_object.is_none()) {
    const Tensor status = call.tensor(status_object, "status");
    if (status.expect_dtype(kInt32).numel() != 1)
      status.refuse("one element", "shape " + status.shape_text());
    params.status = status.data<int32_t>();
  }

  PlanCounts counts;
  call.run([&](const Device& device) { return plan_prefill(params, &counts, device); });
  return py::make_tuple(counts.compress_rows, counts.write_rows);
}

}  // namespace

void bind_compress(py::module_& module) {
  module.def("plan_prefill", compress_plans);
  module.attr("PLAN_ROW_BYTES") = sizeof(PlanRow);
  module.attr("PLAN_NEGATIVE_LENGTH") = int{kPlanNegativeLength};
  module.attr("PLAN_EXTEND_PAST_SEQ") = int{kPlanExtendPastSeq};
  module.attr("PLAN_LENGTH_PAST_32_BITS") = int{kPlanLengthPast32Bits};
  module.attr("PLAN_OVER_CAPACITY") = int{kPlanOverCapacity};
}

}  // namespace kvcanary::bindings
