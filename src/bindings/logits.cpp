#include "kvcanary/logits.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/calls.h"
#include "tensor.h"

namespace kvcanary::bindings {
namespace {

constexpr DLDataType kFloat32{kDLFloat, 32, 1};

FloatType float_type(const Tensor& tensor) {
  if (tensor.is(kFloat32)) return FloatType::kFloat32;
  if (tensor.is({kDLFloat, 16, 1})) return FloatType::kFloat16;
  if (tensor.is({kDLBfloat, 16, 1})) return FloatType::kBFloat16;
  tensor.refuse_dtype("float32, float16 or bfloat16");
}

double real(py::handle object, const char* name) {
  const double value = PyFloat_AsDouble(object.ptr());
  if (value == -1 && PyErr_Occurred()) {
    const py::error_already_set cause;
    if (cause.matches(PyExc_OverflowError)) return HUGE_VAL;
    throw py::type_error(std::string(name) + ": expected a number, got " + Py_TYPE(object.ptr())->tp_name);
  }
  return value;
}

// Python says "no cap" with None, so there 0 is a mistake like any other.
double cap_value(py::handle cap) {
  if (cap.is_none()) return kNoCap;
  const double value = real(cap, "cap");
  if (value == kNoCap) throw py::value_error("cap: expected a number that is positive and finite, got 0");
  return value;
}

// An element that a view shows twice would be capped twice.
void expect_no_self_overlap(const Tensor& x) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (x.size(axis) > 1) axes.emplace_back(x.stride(axis), x.size(axis));
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 1;
  for (const auto& [stride, size] : axes) {
    if (stride < reach) x.refuse("a tensor that may be written in place", "a view that overlaps itself");
    reach += stride * (size - 1);
  }
}

// The trailing axes that form evenly spaced rows go in one call, and those before them are looped over.
void softcap_in_place(py::handle x_object, py::handle cap) {
  Call call;
  const Tensor x = call.tensor(x_object, "x");
  SoftcapParams params;
  params.input_type = params.output_type = float_type(x);
  params.cap = cap_value(cap);
  if (cap.is_none()) throw py::type_error("cap: expected a number, got None");
  x.expect_packed_rows().expect_writable();

  int outer_axes = std::max(x.ndim() - 1, 0);
  params.columns = x.ndim() > 0 ? x.size(outer_axes) : 1;
  params.rows = 1;
  int64_t row_stride = params.columns;
  for (; outer_axes > 0; --outer_axes) {
    const int axis = outer_axes - 1;
    if (params.rows == 1) row_stride = x.stride(axis);
    if (x.size(axis) > 1 && x.stride(axis) != params.rows * row_stride && x.numel() > 0) break;
    params.rows *= x.size(axis);
  }
  params.input_row_stride = params.output_row_stride = row_stride;
  if (outer_axes > 0) expect_no_self_overlap(x);

  const int64_t blocks = outer_axes > 0 ? x.numel() / (params.rows * params.columns) : 1;
  for (int64_t block = 0; block < blocks; ++block) {
    int64_t offset = 0, rest = block;
    for (int axis = 0; axis < outer_axes; rest /= x.size(axis++))
      offset += rest % x.size(axis) * x.stride(axis);
    params.input = params.output = x.data<char>() + offset * x.element_bytes();
    call.run([&](const Device& device) { return softcap(params, device); });
  }
}

void softcap_into(py::handle x_object, py::handle out_object, py::handle cap, py::handle scale,
                  py::handle vocab_size) {
  Call call;
  const Tensor x = call.tensor(x_object, "x");
  const Tensor out = call.tensor(out_object, "out");
  if (x.ndim() < 1 || x.ndim() > 3) {
    x.refuse("shape [vocab], [rows, vocab] or [world, rows, shard]", x.shape_text());
  }
  SoftcapParams params;
  params.input_type = float_type(x);
  params.output_type = float_type(out);
  params.cap = cap_value(cap);
  if (!scale.is_none()) params.scale = real(scale, "scale");

  params.shard_columns = x.size(x.ndim() - 1);
  const int64_t width = params.shard_columns * (x.ndim() == 3 ? x.size(0) : 1);
  params.columns = vocab_size.is_none() ? width : integer(vocab_size, "vocab_size");
  if (params.columns < 0 || params.columns > width) {
    throw py::value_error("vocab_size: expected 0 to " + std::to_string(width) + ", the width of x, got " +
                          std::to_string(params.columns));
  }
  if (x.ndim() == 1) {
    params.rows = 1;
    out.expect_shape({params.columns});
  } else {
    params.rows = x.size(x.ndim() - 2);
    out.expect_shape({params.rows, params.columns});
    params.input_row_stride = x.stride(x.ndim() - 2);
    params.output_row_stride = out.stride(0);
    if (x.ndim() == 3) params.shard_stride = x.stride(0);
  }
  params.input = x.expect_packed_rows().data();
  params.output = out.expect_packed_rows().expect_writable().data();
  call.run([&](const Device& device) { return softcap(params, device); });
}

template <class T>
T* packed(Call& call, py::handle object, const char* name, std::initializer_list<int64_t> shape) {
  const Tensor tensor = call.tensor(object, name);
  return tensor.expect_dtype(sizeof(T) == 4 ? kFloat32 : kInt64)
      .expect_shape(shape)
      .expect_contiguous()
      .data<T>();
}

// A setting that has one value for each row, or null for None.
template <class T>
const T* for_each_row(Call& call, py::handle object, const char* name, int64_t rows) {
  return object.is_none() ? nullptr : packed<T>(call, object, name, {rows});
}

TokenLogprobsParams logprobs_params(Call& call, py::handle logits_object, py::handle targets_object,
                                    py::handle out_object, py::handle scratch_object, py::handle cap,
                                    py::handle temperature, py::handle row_temperatures) {
  TokenLogprobsParams params;
  const Tensor logits = call.tensor(logits_object, "logits");
  params.logits_type = float_type(logits);
  params.logits = logits.expect_shape({kAnySize, kAnySize}).expect_packed_rows().data();
  params.rows = logits.size(0);
  params.columns = logits.size(1);
  params.logits_row_stride = logits.stride(0);

  const Tensor targets = call.tensor(targets_object, "targets");
  if (!targets.is(kInt64) && !targets.is(kInt32)) targets.refuse_dtype("int64 or int32");
  if (targets.ndim() < 1 || targets.ndim() > 2 || targets.size(0) != params.rows) {
    const std::string rows = std::to_string(params.rows);
    targets.refuse("shape [" + rows + "] or [" + rows + ", k]", targets.shape_text());
  }
  params.targets = targets.data();
  params.target_bytes = int32_t(targets.element_bytes());
  params.targets_row_stride = targets.stride(0);
  if (targets.ndim() == 2) {
    params.targets_per_row = targets.size(1);
    params.targets_column_stride = targets.stride(1);
  }

  params.cap = cap_value(cap);
  if (!temperature.is_none()) params.temperature = real(temperature, "temperature");
  params.row_temperatures = for_each_row<float>(call, row_temperatures, "temperature", params.rows);

  const Tensor out = call.tensor(out_object, "out");
  targets.ndim() == 2 ? out.expect_shape({params.rows, params.targets_per_row})
                      : out.expect_shape({params.rows});
  params.output = out.expect_dtype(kFloat32).expect_contiguous().data<float>();
  const Tensor scratch = call.tensor(scratch_object, "scratch");
  params.scratch = scratch.expect_dtype(kUInt8).expect_contiguous().data();
  params.scratch_bytes = scratch.numel();
  return params;
}

void token_logprobs_into(py::handle logits, py::handle targets, py::handle out, py::handle scratch,
                         py::handle cap, py::handle temperature, py::handle row_temperatures) {
  Call call;
  const TokenLogprobsParams params =
      logprobs_params(call, logits, targets, out, scratch, cap, temperature, row_temperatures);
  call.run([&](const Device& device) { return token_logprobs(params, device); });
}

void token_scores_into(py::handle logits, py::handle targets, py::handle out, py::handle top,
                       py::handle top_ids, py::handle ranks, py::handle entropy, py::handle scratch,
                       py::handle top_k, py::handle cap, py::handle temperature, py::handle row_temperatures,
                       py::handle keep_top_k, py::handle row_keep_top_k, py::handle top_p,
                       py::handle row_top_p, py::handle min_p, py::handle row_min_p) {
  Call call;
  const TokenLogprobsParams logprobs =
      logprobs_params(call, logits, targets, out, scratch, cap, temperature, row_temperatures);
  const int64_t rows = logprobs.rows;
  TokenScoresParams params;
  params.top_k = integer(top_k, "top_k");
  params.top = packed<float>(call, top, "top", {rows, params.top_k});
  params.top_ids = packed<int64_t>(call, top_ids, "top_ids", {rows, params.top_k});
  params.ranks = packed<int64_t>(call, ranks, "ranks", {rows});
  params.entropy = packed<float>(call, entropy, "entropy", {rows});
  if (!keep_top_k.is_none()) params.keep_top_k = integer(keep_top_k, "keep_top_k");
  if (!top_p.is_none()) params.top_p = real(top_p, "top_p");
  if (!min_p.is_none()) params.min_p = real(min_p, "min_p");
  params.row_keep_top_k = for_each_row<int64_t>(call, row_keep_top_k, "keep_top_k", rows);
  params.row_top_p = for_each_row<float>(call, row_top_p, "top_p", rows);
  params.row_min_p = for_each_row<float>(call, row_min_p, "min_p", rows);
  call.run([&](const Device& device) { return token_scores(logprobs, params, device); });
}

// Returns false for logits that the kernel cannot read as they are.
bool mark_logits(py::handle logits_object, py::handle marks_object) {
  Call call;
  const Tensor logits = call.tensor(logits_object, "logits");
  logits.expect_shape({kAnySize, kAnySize});
  if (logits.element_bytes() == 8 || (logits.stride(1) != 1 && logits.size(1) > 1)) return false;
  const engine::LogitRows rows = {logits.data(), float_type(logits), logits.size(0), logits.size(1),
                                  logits.stride(0)};
  auto* const marks = host_results<uint8_t>(marks_object, rows.rows * engine::kMarksPerRow);
  call.run([&](const Device& device) { return engine::mark_logits(rows, marks, device); });
  return true;
}

}  // namespace

void bind_logits(py::module_& module) {
  module.def("mark_logits", mark_logits);
  module.attr("MARKS_PER_ROW") = engine::kMarksPerRow;
  module.attr("MARKS") =
      py::make_tuple(+engine::kWasRead, +engine::kAboveMinusInfinity, +engine::kNanOrPlusInfinity);
  module.def("softcap_", softcap_in_place);
  module.def("softcap", softcap_into);
  module.def("token_logprobs", token_logprobs_into);
  module.def("token_logprobs_scratch_bytes", token_logprobs_scratch_bytes);
  module.def("token_scores", token_scores_into);
  module.def("token_scores_scratch_bytes", token_scores_scratch_bytes);
}

}  // namespace kvcanary::bindings
