#include <bit>
#include <string_view>

#include "kvcanary/plan.h"
#include "tensor.h"

namespace kvcanary::bindings {
namespace {

// Where a node's chain has got to by its end.
struct ChainEnd {
  int64_t position = 0;
  const int64_t* last_slot = nullptr;
};

// A tree's nodes as runs. It reads each tensor where it lies: torch.cat takes a microsecond for each.
class TreeRuns {
 public:
  // `make_plain(index)` gives a node's slots as a plain tensor, or else how many positions it spans.
  TreeRuns(DLDevice place, py::handle make_plain) : place_(place), make_plain_(make_plain) {}

  void add(py::handle value, int64_t parent, bool hidden) {
    if (parent < -1 || parent >= int64_t(ends_.size()))
      throw py::value_error("parents: expected earlier nodes");
    const ChainEnd start = parent < 0 ? ChainEnd{} : ends_[parent];
    const auto [slots, length] = read(value);
    if (slots && !hidden) {
      runs.push_back({entries, start.position, slots, start.last_slot});
      entries += length;
    }
    ends_.push_back(length == 0 ? start
                                : ChainEnd{start.position + length, slots ? slots + length - 1 : nullptr});
  }

  std::vector<SweepRun> runs;
  int64_t entries = 0;

 private:
  using Slots = std::pair<const int64_t*, int64_t>;

  Slots read(py::handle value) {
    Slots slots;
    if (read_plain(value, slots)) return slots;
    const py::object& made = alive_.emplace_back(make_plain_(ends_.size()));
    if (read_plain(made, slots)) return slots;
    return {nullptr, integer(made, "value")};
  }

  // Plain: int64, contiguous, not empty, and on the device.
  bool read_plain(py::handle value, Slots& slots) const {
    if (!is_tensor(value)) return false;
    try {
      const Tensor tensor(py::reinterpret_borrow<py::object>(value), "value");
      if (!tensor.is(kInt64) || tensor.ndim() != 1 || tensor.size(0) == 0) return false;
      slots = {tensor.data<int64_t>(), tensor.size(0)};
      return (tensor.size(0) == 1 || tensor.stride(0) == 1) &&
             tensor.device().device_type == place_.device_type &&
             (place_.device_type == kDLCPU || tensor.device().device_id == place_.device_id);
    } catch (const py::value_error&) {
      return false;
    }
  }

  DLDevice place_;
  py::handle make_plain_;
  std::vector<ChainEnd> ends_;
  std::vector<py::object> alive_;
};

// In a large tree every tensor is a chain of cache misses, so start those of the nodes to come. torch keeps
// the address of a tensor's fields in the first word of its Python object; a prefetch of any other value is
// harmless.
void prefetch_ahead(const py::list& values, int64_t node) {
  constexpr int kDistance = 8, kLine = 64, kFieldLines = 4;
  if (node + 2 * kDistance >= PyList_GET_SIZE(values.ptr())) return;
  __builtin_prefetch(PyList_GET_ITEM(values.ptr(), node + 2 * kDistance) + 1);
  __builtin_prefetch(PyList_GET_ITEM(values.ptr(), node + 2 * kDistance));
  PyObject* const value = PyList_GET_ITEM(values.ptr(), node + kDistance);
  if (!is_tensor(value)) return;
  const uintptr_t fields = *reinterpret_cast<const uintptr_t*>(value + 1);
  for (int line = 0; line < kFieldLines; ++line)
    __builtin_prefetch(reinterpret_cast<void*>(fields + line * kLine));
}

// Returns [3, entries]: slots, positions and predecessors, on the device of `like`. `upload` puts a bytearray
// there.
py::object expand_tree(const py::list& values, py::handle parents_object, const py::bytes& hidden_object,
                       py::handle make_plain, py::handle like, py::handle upload) {
  const auto count = int64_t(values.size());
  const int64_t* parents =
      Call({kDLCPU, 0}, "nodes").tensor(parents_object, "parents").vector<int64_t>(count);
  const auto hidden = std::string_view(hidden_object);
  Call call;
  TreeRuns tree(call.tensor(like, "like").device(), make_plain);
  for (int64_t node = 0; node < count; ++node) {
    prefetch_ahead(values, node);
    tree.add(values[node], parents[node], node < int64_t(hidden.size()) && hidden[node]);
  }

  const py::object columns = like.attr(KVC_NAME("new_empty"))(py::make_tuple(3, tree.entries));
  if (tree.entries == 0) return columns;
  const py::bytearray table(reinterpret_cast<const char*>(tree.runs.data()),
                            tree.runs.size() * sizeof(SweepRun));
  int64_t* first = call.tensor(columns, "like").expect_dtype(kInt64).data<int64_t>();
  const SweepParams params = {.runs = call.tensor(upload(table), "runs").data<SweepRun>(),
                              .num_runs = int64_t(tree.runs.size()),
                              .num_entries = tree.entries,
                              .slots = first,
                              .expected_positions = first + tree.entries,
                              .previous_slots = first + 2 * tree.entries};
  call.run([&](const Device& device) { return canary_expand_runs(params, device); });
  return columns;
}

// The index of the first object that the list holds a second time, or -1. It touches none of them, where a
// Python set of their ids would take a fifth of a walk.
int64_t first_repeat(const py::list& objects) {
  const int bits = std::bit_width(objects.size()) + 1;
  std::vector<PyObject*> seen(size_t{1} << bits);
  for (size_t index = 0; index < objects.size(); ++index) {
    PyObject* const object = PyList_GET_ITEM(objects.ptr(), index);
    size_t cell = reinterpret_cast<uintptr_t>(object) * 0x9E3779B97F4A7C15 >> (64 - bits);
    for (; seen[cell]; cell = (cell + 1) & (seen.size() - 1)) {
      if (seen[cell] == object) return index;
    }
    seen[cell] = object;
  }
  return -1;
}

}  // namespace

void bind_sweep(py::module_& module) {
  module.def("canary_expand_tree", expand_tree);
  module.def("first_repeat", first_repeat);
}

}  // namespace kvcanary::bindings
