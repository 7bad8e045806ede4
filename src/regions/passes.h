// The two kinds of launch that every call here is made of. regions/passes.cu has them for a GPU.
#pragma once

#include "common/atomics.h"
#include "common/parallel.h"
#include "common/team.h"

namespace kvcanary::regions {

// One team calls `pass()`.
template <class Pass>
void run_team(Cpu, const Pass& pass) {
  pass();
}

template <class Pass>
void run_team(Cuda cuda, const Pass& pass);

// A squad calls `pass(item)` for each of `pass.count()` items, which are about `expected`. What those calls
// return, the bytes that they compared, is added to `*compared` unless that is null.
template <class Pass>
void run_items(Cpu cpu, const Pass& pass, int64_t /*expected*/, int64_t* compared) {
  parallel_for(cpu, pass.count(), 32, [&](int64_t begin, int64_t end) {
    int64_t bytes = 0;
    for (int64_t item = begin; item < end; ++item) bytes += pass(item);
    if (compared) atomic_add(compared, bytes);
  });
}

template <class Pass>
void run_items(Cuda cuda, const Pass& pass, int64_t expected, int64_t* compared);

// Passes that share no memory, and so can be one launch. A kernel's arguments have room for these few.
template <class Pass>
struct Several {
  static constexpr int kMost = 4;
  Pass passes[kMost];
  int count = 0;
};

// As run_team, and as run_items for a Pass that has `expected()` and `compared()`.
template <class Pass>
void run_teams(Cpu cpu, const Several<Pass>& several) {
  for (int nth = 0; nth < several.count; ++nth) run_team(cpu, several.passes[nth]);
}

template <class Pass>
void run_all_items(Cpu cpu, const Several<Pass>& several) {
  for (int nth = 0; nth < several.count; ++nth)
    run_items(cpu, several.passes[nth], 0, several.passes[nth].compared());
}

template <class Pass>
void run_teams(Cuda cuda, const Several<Pass>& several);
template <class Pass>
void run_all_items(Cuda cuda, const Several<Pass>& several);

}  // namespace kvcanary::regions
