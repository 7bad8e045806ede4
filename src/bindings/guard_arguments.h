// From Python's objects to the Guard's structs.
#pragma once

#include "kvcanary/guard.h"
#include "tensor.h"

namespace kvcanary::bindings {

// A view [num_pages, page_size, ...].
Source read_view(const Tensor& tensor);

Indices read_indices(const Tensor& tensor, std::initializer_list<int64_t> shape);

// What a call needs of the four fields that describe new tokens. All four are always enough.
enum class NewTokens { kAll, kAllOrNone, kMaybeOnlyStarts, kStartsAndIds };

// `object` is a kvcanary.Batch.
Batch read_batch(Call& call, py::handle object, NewTokens needed);

// Null for None.
const uint8_t* read_audit(Call& call, py::handle object, int64_t requests);

// Like `integer`, but a bool is a mistake.
int64_t whole_number(py::handle object, const char* name);

}  // namespace kvcanary::bindings
