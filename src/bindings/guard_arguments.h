// From Python's objects to the Guard's structs.
#pragma once

#include "kvcanary/guard.h"
#include "tensor.h"

namespace kvcanary::bindings {

// A view [num_pages, page_size, ...].
Source read_view(const Tensor& tensor);

Indices read_indices(const Tensor& tensor, std::initializer_list<int64_t> shape);

// `object` is a kvcanary.Batch.
Batch read_batch(Call& call, py::handle object, bool needs_tokens);

}  // namespace kvcanary::bindings
