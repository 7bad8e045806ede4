// Reads torch tensors through DLPack's C exchange API, with the checks that libtorch would make.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "kvcanary/core.h"
#include "kvcanary/plan.h"

namespace kvcanary::bindings {

namespace py = pybind11;

constexpr DLDataType kUInt8{kDLUInt, 8, 1};
constexpr DLDataType kInt32{kDLInt, 32, 1};
constexpr DLDataType kInt64{kDLInt, 64, 1};

constexpr int64_t kAnySize = -1;

// An interned Python string, made once: `object.attr(KVC_NAME("field"))` then hashes nothing.
#define KVC_NAME(text)                                                \
  ([] {                                                               \
    static PyObject* const name = ::PyUnicode_InternFromString(text); \
    return ::pybind11::handle(name);                                  \
  }())

// Runs once, when the module is imported.
void connect_to_torch();

bool is_tensor(py::handle object);

// Where a tensor's first element is now, or null. It checks nothing else, and so costs a few nanoseconds.
const void* address_of(py::handle tensor);

// A tensor argument. It keeps its object alive. A failed expectation raises TypeError for the dtype and
// ValueError for the rest.
class Tensor {
 public:
  Tensor(py::object object, const char* name);

  int ndim() const { return view_.ndim; }
  int64_t size(int axis) const { return view_.shape[axis]; }
  int64_t stride(int axis) const { return view_.strides[axis]; }  // in elements
  int64_t numel() const;
  int64_t element_bytes() const { return (view_.dtype.bits * view_.dtype.lanes + 7) / 8; }
  DLDataType dtype() const { return view_.dtype; }
  DLDevice device() const { return view_.device; }
  bool is(DLDataType dtype) const;

  template <class T = void>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<char*>(view_.data) + view_.byte_offset);
  }

  const Tensor& expect_dtype(DLDataType dtype) const;
  const Tensor& expect_shape(std::initializer_list<int64_t> shape) const;
  const Tensor& expect_packed_rows() const;  // the last axis has stride 1
  const Tensor& expect_contiguous() const;
  const Tensor& expect_memory() const;    // its storage holds all its elements
  const Tensor& expect_writable() const;  // does not require grad, and no axis is broadcast

  // The elements of a contiguous 1-D int32 or int64 tensor. A const T only reads.
  template <class T>
  T* vector(int64_t length = kAnySize) const {
    expect_dtype(sizeof(T) == 4 ? kInt32 : kInt64).expect_shape({length}).expect_contiguous();
    return data<T>();
  }

  [[noreturn]] void refuse_dtype(const std::string& expected) const;
  [[noreturn]] void refuse(const std::string& expected, const std::string& got) const;
  std::string describe(const char* attribute) const;  // str(getattr(tensor, attribute))
  std::string shape_text() const;

 private:
  py::object object_;
  const char* name_;
  DLTensor view_;
};

template <class Element>
RequestTable<Element> request_table(const Tensor& tensor) {
  tensor.expect_dtype(kInt32).expect_shape({kAnySize, kAnySize}).expect_packed_rows();
  return {tensor.data<Element>(), tensor.size(0), tensor.size(1), tensor.stride(0)};
}

// Room for `count` results in a CPU tensor. The caller has pinned it if a GPU is to write them.
template <class T>
T* host_results(py::handle object, int64_t count) {
  const Tensor tensor(py::reinterpret_borrow<py::object>(object), "results");
  tensor.expect_dtype(sizeof(T) == 1 ? kUInt8 : kInt64).expect_contiguous();
  if (tensor.device().device_type != kDLCPU || tensor.numel() < count)
    tensor.refuse(std::to_string(count) + " elements on the host", "shape " + tensor.shape_text());
  return tensor.data<T>();
}

struct Held {
  py::object tensor;
  const void* address;  // as it was read
  const char* name;

  // Raises if resize_() or share_memory_() has moved its memory since.
  void expect_in_place(const char* advice) const;
};

// One call into the library: all its tensors share a device, and it runs on torch's current stream there.
class Call {
 public:
  Call() = default;
  // On a device that `owner` has already settled.
  Call(DLDevice place, const char* owner) : first_name_(owner), place_(place) {}
  DLDevice place() const { return place_; }

  Tensor tensor(py::object object, const char* name);
  Tensor tensor(py::handle object, const char* name) {
    return tensor(py::reinterpret_borrow<py::object>(object), name);
  }

  const Device& device() const;  // once the call has a tensor, or a place
  // For work that outlasts the call.
  std::vector<Held> take_tensors() { return std::move(alive_); }

  // Calls `function(device)` and raises its status. CPU work runs without the GIL.
  template <class Function>
  void run(Function&& function) const;

 private:
  const char* first_name_ = nullptr;
  DLDevice place_{kDLCPU, 0};
  mutable std::optional<Device> device_;
  std::vector<Held> alive_;  // a property may hand out a tensor that nothing else holds
};

// Raises TypeError for an owner that lacks it.
py::object attribute(py::handle owner, py::handle name);

// The tensor in attribute `field` of `owner`.
#define KVC_FIELD(call, owner, field) (call).tensor(attribute(owner, KVC_NAME(field)), field)

// A Python integer (or anything with __index__) that fits in 64 bits.
int64_t integer(py::handle object, const char* name);

// Raises ValueError for kInvalidArgument and RuntimeError for the other failures.
void check(Status status);

template <class Function>
void Call::run(Function&& function) const {
  const Device where = device();
  if (where.kind == DeviceKind::kCuda) return check(function(where));
  check([&] {
    const py::gil_scoped_release release;
    return function(where);
  }());
}

}  // namespace kvcanary::bindings
