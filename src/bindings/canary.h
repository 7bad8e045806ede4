// What the canary calls and the Guard both read from Python.
#pragma once

#include "kvcanary/canary.h"
#include "tensor.h"

namespace kvcanary::bindings {

// `plan` is a VerifyPlan.
VerifyParams read_verify_plan(Call& call, py::handle plan, bool with_tokens);

}  // namespace kvcanary::bindings
