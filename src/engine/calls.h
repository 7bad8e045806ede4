// What the Python package's engine layer does at every step, in as few launches as can be: on a small model
// the host's time is what counts. The library exports these for the binding alone. They are no API.
#pragma once

#include <span>

#include "kvcanary/logits.h"
#include "kvcanary/state_guard.h"

namespace kvcanary::engine {

// After guard_step_verdict of a step that only audits: the requests that read changed bytes, each with the
// last_good_step of those alone, and no position. A wrong record that is found again has lost its date.
KVCANARY_API std::span<const DamagedRequest> byte_dates(const Step* step);

constexpr int kMarksPerRow = 8;
enum Mark : uint8_t { kWasRead = 1, kAboveMinusInfinity = 2, kNanOrPlusInfinity = 4 };

struct LogitRows {
  const void* data;
  FloatType type;
  int64_t rows, columns, row_stride;
};

// Gives each of a row's kMarksPerRow parts a byte of Marks, in host memory (for CUDA, pinned and mapped).
KVCANARY_API Status mark_logits(const LogitRows& logits, uint8_t* marks, const Device& device);

// Adds to each of `digests` that of a slot's heads, which are the source's first axis. `number` is the
// source's among its group's, and `first_head` counts in the whole model. docs/records.md has the sum, under
// "A manifest".
KVCANARY_API Status add_head_digests(const Source& source, int64_t number, int64_t first_head,
                                     const int64_t* slots, int64_t count, uint64_t* digests,
                                     const Device& device);

// What one forward does with one StateGuard's slots. StateAccess in engine/_states.py has the fields.
struct StateAccess {
  StateGuard* guard;
  Indices reads, copied_from, writes, also_writes, checkpoints, copied_to, table;
  int64_t num_checkpoints, table_size;
};

// Both take a step's batch. `damaged_lengths` is host memory as above, [accesses, R], and gets a
// request's prefix length if its state is bad, and else -1.
KVCANARY_API Status verify_states(Step* step, std::span<const StateAccess> accesses, int64_t* damaged_lengths,
                                  const Device& device);
// Just before guard_step_end it runs on the step's own stream, so that its verdict and its `done` wait for
// this too. After that it runs on the caller's.
KVCANARY_API Status record_states(Step* step, std::span<const StateAccess> accesses, const Device& device);

}  // namespace kvcanary::engine
