// Arguments that several of the canary calls, or the Guard too, read from Python.
#pragma once

#include "kvcanary/canary.h"
#include "tensor.h"

namespace kvcanary::bindings {

// `plan` is a VerifyPlan.
VerifyParams read_verify_plan(Call& call, py::handle plan, bool with_tokens);

template <class Params>
void read_window_map(const Tensor& table, Params& params) {
  params.window_map = table.vector<int64_t>();
  params.window_map_size = table.size(0);
  if (table.size(0) == 0) table.refuse("at least one entry", "none");
}

}  // namespace kvcanary::bindings
