#include "guard_arguments.h"

namespace kvcanary::bindings {
namespace {

constexpr int64_t kMostTokens = (1 << 23) - 1;

FloatFormat format_of(DLDataType dtype) {
  if (dtype.lanes != 1) return FloatFormat::kNone;
  switch (dtype.code) {
    case kDLFloat:
      return dtype.bits == 64 ? FloatFormat::kF64 : dtype.bits == 32 ? FloatFormat::kF32 : FloatFormat::kF16;
    case kDLBfloat:
      return FloatFormat::kBF16;
    case kDLFloat8_e4m3fn:
      return FloatFormat::kF8E4M3;
    case kDLFloat8_e5m2:
      return FloatFormat::kF8E5M2;
    case kDLFloat8_e4m3fnuz:
    case kDLFloat8_e5m2fnuz:
      return FloatFormat::kF8Fnuz;
    case kDLFloat8_e8m0fnu:
      return FloatFormat::kF8E8M0;
    default:
      return FloatFormat::kNone;
  }
}

}  // namespace

Source read_view(const Tensor& tensor) {
  if (tensor.ndim() < 2 || tensor.ndim() > 2 + kMaxSlotDims || tensor.numel() == 0) {
    tensor.refuse("a non-empty view [num_pages, page_size, ...] of at most " +
                      std::to_string(2 + kMaxSlotDims) + " axes",
                  "shape " + tensor.shape_text());
  }
  const int64_t bytes = tensor.element_bytes();
  Source source = {.data = tensor.data(),
                   .num_pages = tensor.size(0),
                   .page_size = tensor.size(1),
                   .page_stride = tensor.stride(0) * bytes,
                   .slot_stride = tensor.stride(1) * bytes,
                   .element_bytes = bytes,
                   .format = format_of(tensor.dtype()),
                   .ndim = tensor.ndim() - 2};
  for (int dim = 0; dim < source.ndim; ++dim) {
    source.shape[dim] = tensor.size(dim + 2);
    source.strides[dim] = tensor.stride(dim + 2) * bytes;
  }
  return source;
}

Indices read_indices(const Tensor& tensor, std::initializer_list<int64_t> shape) {
  if (!tensor.is(kInt32) && !tensor.is(kInt64)) tensor.refuse_dtype("int32 or int64");
  tensor.expect_shape(shape);
  if (tensor.numel() == 0) return {};
  if (tensor.device().device_type == kDLCPU) tensor.expect_memory();  // too slow for a GPU's step
  return {tensor.data(), tensor.element_bytes(), tensor.stride(tensor.ndim() - 1),
          tensor.ndim() == 2 ? tensor.stride(0) : 0};
}

Batch read_batch(Call& call, py::handle object, NewTokens needed) {
  Batch batch;
  const Tensor table = KVC_FIELD(call, object, "block_table");
  batch.block_table = read_indices(table, {kAnySize, kAnySize});
  const int64_t rows = batch.num_rows = table.size(0);
  batch.table_width = table.size(1);

  // Returns the length of the last axis, or -1 for None.
  const auto optional = [&](py::handle key, const char* name, Indices& target,
                            std::initializer_list<int64_t> shape) -> int64_t {
    py::object value = attribute(object, key);
    if (value.is_none()) return -1;
    const Tensor tensor = call.tensor(std::move(value), name);
    target = read_indices(tensor, shape);
    return tensor.size(tensor.ndim() - 1);
  };
#define KVC_OPTIONAL(field, ...) optional(KVC_NAME(#field), #field, batch.field, {__VA_ARGS__})
  // A batch may be any object with a Batch's fields, and `rows` is one that it may lack.
  const int64_t listed = py::hasattr(object, KVC_NAME("rows")) ? KVC_OPTIONAL(rows, kAnySize) : -1;
  const int64_t requests = batch.num_requests = listed >= 0 ? listed : rows;
  batch.prefix_lens = read_indices(KVC_FIELD(call, object, "prefix_lens"), {requests});

  const int64_t tokens = KVC_OPTIONAL(tokens, kAnySize);
  const bool has_starts = KVC_OPTIONAL(query_starts, requests + 1) >= 0;
  const int given = has_starts + (tokens >= 0) + (KVC_OPTIONAL(positions, tokens) >= 0) +
                    (KVC_OPTIONAL(slots, tokens) >= 0);
  batch.num_tokens = std::max<int64_t>(tokens, 0);
  if (needed == NewTokens::kStartsAndIds) {
    if (!has_starts || tokens < 0) throw py::value_error("query_starts and tokens: expected both, got None");
  } else if (given != 4 && needed == NewTokens::kMaybeOnlyStarts) {
    batch.tokens = batch.positions = batch.slots = {};
    batch.num_tokens = has_starts ? kMostTokens : 0;
  } else if (given != 4 && (given != 0 || needed == NewTokens::kAll)) {
    throw py::value_error(std::string("query_starts, tokens, positions and slots: expected all four") +
                          (needed == NewTokens::kAll ? "" : " or none") + ", got " + std::to_string(given));
  }
  KVC_OPTIONAL(request_ids, requests);
  KVC_OPTIONAL(identities, rows);
  KVC_OPTIONAL(ring_starts, requests);
  KVC_OPTIONAL(parents, given == 4 || needed != NewTokens::kMaybeOnlyStarts ? batch.num_tokens : kAnySize);
  batch.history_width = std::max<int64_t>(KVC_OPTIONAL(history, rows, kAnySize), 0);
  const int64_t map_size = KVC_OPTIONAL(window_map, kAnySize);
  if (map_size == 0) throw py::value_error("window_map: expected at least one entry, got none");
  batch.window_map_size = std::max<int64_t>(map_size, 0);
#undef KVC_OPTIONAL
  return batch;
}

const uint8_t* read_audit(Call& call, py::handle object, int64_t requests) {
  if (object.is_none()) return nullptr;
  const Tensor audit = call.tensor(object, "audit");
  if (!audit.is({kDLBool, 8, 1})) audit.refuse_dtype("bool");
  return audit.expect_shape({requests}).expect_contiguous().data<uint8_t>();
}

int64_t whole_number(py::handle object, const char* name) {
  if (PyBool_Check(object.ptr())) throw py::type_error(std::string(name) + ": expected an integer, got bool");
  return integer(object, name);
}

}  // namespace kvcanary::bindings
