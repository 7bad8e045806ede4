// Reads the StateAccess tuples of engine/_states.py.
#pragma once

#include "engine/calls.h"
#include "regions.h"

namespace kvcanary::bindings {

inline std::vector<engine::StateAccess> read_state_accesses(Call& call, const py::tuple& guards,
                                                            const py::tuple& accesses, int64_t requests,
                                                            int64_t tokens) {
  if (guards.size() != accesses.size()) throw py::value_error("accesses: expected one for each StateGuard");
  std::vector<engine::StateAccess> result(guards.size());
  for (size_t nth = 0; nth < guards.size(); ++nth) {
    const py::object given = accesses[nth];
    engine::StateAccess& access = result[nth];
    // Returns the length.
    const auto read = [&](py::handle key, const char* name, Indices& target, int64_t length, bool needed) {
      py::object value = attribute(given, key);
      if (value.is_none() && !needed) return int64_t{0};
      const Tensor tensor = call.tensor(std::move(value), name);
      target = read_indices(tensor, {length});
      return tensor.size(0);
    };
#define KVC_READ(field, length, needed) read(KVC_NAME(#field), #field, access.field, length, needed)
    access.guard = state_guard_of(guards[nth]);
    KVC_READ(reads, requests, true);
    KVC_READ(copied_from, requests, false);
    KVC_READ(writes, tokens, false);
    KVC_READ(also_writes, tokens, false);
    access.num_checkpoints = KVC_READ(checkpoints, kAnySize, false);
    KVC_READ(copied_to, access.num_checkpoints, false);
    access.table_size = KVC_READ(table, kAnySize, false);
#undef KVC_READ
  }
  return result;
}

}  // namespace kvcanary::bindings
