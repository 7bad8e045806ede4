#include "tensor.h"

namespace kvcanary::bindings {
namespace {

// References that last as long as the process.
struct Torch {
  PyTypeObject* tensor_type;
  const DLPackExchangeAPI* exchange;
  py::handle is_neg, is_conj, get_num_threads;
};

Torch load_torch() {
  const py::module_ module = py::module_::import("torch");
  py::object type = module.attr("Tensor");
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    throw py::import_error("kvcanary needs torch 2.10 or later, found " +
                           std::string(py::str(module.attr("__version__"))));
  }
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header) throw py::import_error("this torch has no DLPack 1.x exchange API, which kvcanary needs");
  const auto keep = [](py::object object) { return object.release(); };
  return {reinterpret_cast<PyTypeObject*>(keep(type).ptr()), reinterpret_cast<DLPackExchangeAPI*>(header),
          keep(type.attr("is_neg")), keep(type.attr("is_conj")), keep(module.attr("get_num_threads"))};
}

Torch torch;

bool holds(py::handle predicate, py::handle tensor) {
  const auto result = py::reinterpret_steal<py::object>(PyObject_CallOneArg(predicate.ptr(), tensor.ptr()));
  if (!result) throw py::error_already_set();
  return result.ptr() == Py_True;
}

std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

std::string list_text(const int64_t* values, size_t count, bool wildcards = false) {
  std::string text;
  for (size_t i = 0; i < count; ++i) {
    text += (i ? ", " : "") + (wildcards && values[i] == kAnySize ? "any" : std::to_string(values[i]));
  }
  return "[" + text + "]";
}

std::string device_text(DLDevice device) {
  return device.device_type == kDLCPU ? "cpu" : "cuda:" + std::to_string(device.device_id);
}

}  // namespace

void connect_to_torch() { torch = load_torch(); }

bool is_tensor(py::handle object) { return PyObject_TypeCheck(object.ptr(), torch.tensor_type); }

const void* address_of(py::handle tensor) {
  DLTensor view;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) == 0)
    return static_cast<char*>(view.data) + view.byte_offset;
  PyErr_Clear();
  return nullptr;
}

Tensor::Tensor(py::object object, const char* name) : object_(std::move(object)), name_(name) {
  if (!is_tensor(object_)) {
    throw py::type_error(std::string(name) + ": expected a torch.Tensor, got " + type_name(object_));
  }
  if (torch.exchange->dltensor_from_py_object_no_sync(object_.ptr(), &view_) != 0) {
    const py::error_already_set cause;
    const std::string why = py::str(cause.value());
    refuse("a dense CPU or CUDA tensor",
           "one on " + describe("device") + " (" + why.substr(0, why.find('\n')) + ")");
  }
  if (view_.device.device_type == kDLCUDAHost) view_.device = {kDLCPU, 0};
  if (view_.device.device_type != kDLCPU && view_.device.device_type != kDLCUDA) {
    refuse("a CPU or CUDA tensor", "one on " + describe("device"));
  }
  // A slice of a tensor with no memory has its offset for an address.
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;
  if (Py_TYPE(object_.ptr()) != torch.tensor_type || reinterpret_cast<uintptr_t>(data()) < kLargestOffset)
    expect_memory();
  if (holds(torch.is_neg, object_)) refuse("real values", "a lazily negated view; call resolve_neg()");
  if (view_.dtype.code == kDLComplex && holds(torch.is_conj, object_)) {
    refuse("real values", "a lazily conjugated view; call resolve_conj()");
  }
}

const Tensor& Tensor::expect_memory() const {
  if (numel() == 0) return *this;
  int64_t last = 0;
  for (int axis = 0; axis < ndim(); ++axis) last += (size(axis) - 1) * stride(axis);
  // Through the base class, past whatever a subclass makes of these calls.
  const py::handle base(reinterpret_cast<PyObject*>(torch.tensor_type));
  const int64_t offset = base.attr("storage_offset")(object_).cast<int64_t>() * element_bytes();
  if (reinterpret_cast<uintptr_t>(data()) <= uintptr_t(offset))
    refuse("a tensor with memory", "a " + type_name(object_) + " without any");
  const int64_t needed = offset + (last + 1) * element_bytes();
  const auto held = base.attr("untyped_storage")(object_).attr("nbytes")().cast<int64_t>();
  if (held < needed)
    refuse("a storage of " + std::to_string(needed) + " bytes", "one of " + std::to_string(held) + " bytes");
  return *this;
}

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int axis = 0; axis < ndim(); ++axis) count *= size(axis);
  return count;
}

bool Tensor::is(DLDataType other) const {
  return dtype().code == other.code && dtype().bits == other.bits && dtype().lanes == other.lanes;
}

const Tensor& Tensor::expect_dtype(DLDataType expected) const {
  if (!is(expected)) {
    const char* family = expected.code == kDLInt      ? "int"
                         : expected.code == kDLUInt   ? "uint"
                         : expected.code == kDLBfloat ? "bfloat"
                                                      : "float";
    refuse_dtype(family + std::to_string(expected.bits));
  }
  return *this;
}

const Tensor& Tensor::expect_shape(std::initializer_list<int64_t> shape) const {
  const auto fits = [](int64_t wanted, int64_t got) { return wanted == kAnySize || wanted == got; };
  if (!std::equal(shape.begin(), shape.end(), view_.shape, view_.shape + ndim(), fits)) {
    refuse("shape " + list_text(shape.begin(), shape.size(), true), shape_text());
  }
  return *this;
}

const Tensor& Tensor::expect_packed_rows() const {
  if (ndim() > 0 && numel() > 0 && size(ndim() - 1) > 1 && stride(ndim() - 1) != 1) {
    refuse("stride 1 on the last axis", "strides " + list_text(view_.strides, ndim()));
  }
  return *this;
}

const Tensor& Tensor::expect_contiguous() const {
  int64_t packed = 1;
  for (int axis = ndim() - 1; axis >= 0; packed *= size(axis--)) {
    if (size(axis) > 1 && stride(axis) != packed && numel() > 0) {
      refuse("a contiguous tensor", "strides " + list_text(view_.strides, ndim()));
    }
  }
  return *this;
}

const Tensor& Tensor::expect_writable() const {
  const bool can_have_grad = dtype().code != kDLInt && dtype().code != kDLUInt;
  if (can_have_grad && py::getattr(object_, KVC_NAME("requires_grad")).ptr() == Py_True) {
    refuse("a tensor that may be written in place", "one that requires grad");
  }
  for (int axis = 0; axis < ndim(); ++axis) {
    if (size(axis) > 1 && stride(axis) == 0 && numel() > 0) {
      refuse("a tensor that may be written in place", "a broadcast view");
    }
  }
  return *this;
}

void Tensor::refuse_dtype(const std::string& expected) const {
  throw py::type_error(std::string(name_) + ": expected dtype " + expected + ", got " + describe("dtype"));
}

void Tensor::refuse(const std::string& expected, const std::string& got) const {
  throw py::value_error(std::string(name_) + ": expected " + expected + ", got " + got);
}

std::string Tensor::describe(const char* attribute) const { return py::str(object_.attr(attribute)); }

std::string Tensor::shape_text() const { return list_text(view_.shape, ndim()); }

void Held::expect_in_place(const char* advice) const {
  if (address_of(tensor) == address) return;
  throw std::runtime_error(std::string(name) +
                           ": its memory has moved, as resize_() and share_memory_() move it. " + advice);
}

Tensor Call::tensor(py::object object, const char* name) {
  if (alive_.empty()) alive_.reserve(32);
  Tensor tensor(object, name);
  alive_.push_back({std::move(object), tensor.data(), name});
  const DLDevice place = tensor.device();
  if (!first_name_) {
    first_name_ = name;
    place_ = place;
  } else if (place.device_type != place_.device_type ||
             (place.device_type == kDLCUDA && place.device_id != place_.device_id)) {
    tensor.refuse("device " + device_text(place_) + ", like " + first_name_, device_text(place));
  }
  return tensor;
}

const Device& Call::device() const {
  if (device_) return *device_;
  Device device;
  if (place_.device_type == kDLCPU) {
    device.threads = torch.get_num_threads().cast<int>();
    return device_.emplace(device);
  }
  device.kind = DeviceKind::kCuda;
  device.ordinal = place_.device_id;
  if (torch.exchange->current_work_stream(kDLCUDA, place_.device_id, &device.stream) != 0) {
    throw py::error_already_set();
  }
  return device_.emplace(device);
}

py::object attribute(py::handle owner, py::handle name) {
  if (PyObject* value = PyObject_GetAttr(owner.ptr(), name.ptr()))
    return py::reinterpret_steal<py::object>(value);
  if (!PyErr_ExceptionMatches(PyExc_AttributeError)) throw py::error_already_set();
  PyErr_Clear();
  throw py::type_error(std::string(py::str(name)) + ": expected an argument with this attribute, got a " +
                       type_name(owner));
}

int64_t integer(py::handle object, const char* name) {
  if (!PyIndex_Check(object.ptr())) {
    throw py::type_error(std::string(name) + ": expected an integer, got " + type_name(object));
  }
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (overflow) {
    throw py::value_error(std::string(name) + ": expected a 64-bit integer, got " +
                          std::string(py::str(object)));
  }
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

void check(Status status) {
  if (status == Status::kInvalidArgument) throw py::value_error(last_error());
  if (status != Status::kOk) throw std::runtime_error(last_error());
}

}  // namespace kvcanary::bindings
