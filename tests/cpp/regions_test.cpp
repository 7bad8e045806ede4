// The Seal and the StateGuard from C++, on tables of exactly the sizes that they ask for.
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "check.h"

using namespace kvcanary;

namespace {

using Memory = std::unique_ptr<void, decltype(&std::free)>;

Memory block(int64_t bytes) { return {std::aligned_alloc(64, bytes), std::free}; }

Source rows_of(const std::vector<char>& memory, int64_t rows) {
  const auto bytes = int64_t(memory.size()) / rows;
  return {.data = memory.data(),
          .num_pages = rows,
          .page_stride = bytes,
          .ndim = 1,
          .shape = {bytes},
          .strides = {1}};
}

void a_seal_names_the_tensor_that_changed() {
  std::vector<char> scale(4, 1), weight(40001, 2);
  const Source tensors[] = {rows_of(scale, 1), {}, rows_of(weight, 1)};
  const SealConfig config = {.tensors = tensors, .num_tensors = 3, .scrub_period = 2};
  int64_t state_bytes, log_bytes;
  CHECK_OK(seal_sizes(config, &state_bytes, &log_bytes));
  const Memory state = block(state_bytes), log = block(log_bytes);
  Seal* seal;
  CHECK_OK(seal_create(config, state.get(), log.get(), {}, &seal));
  weight.back() ^= 1;
  for (int step = 0; step < 2; ++step) CHECK_OK(seal_check(seal, {}));
  Violation violation;
  CHECK_OK(seal_next_violation(seal, &violation));
  CHECK(violation.reasons == kBytes && violation.slot == 2 && violation.count == 1);
  CHECK_OK(seal_update(seal, 1, 2, {}));
  CHECK_OK(seal_audit(seal, {}));
  CHECK_OK(seal_next_violation(seal, &violation));
  CHECK(violation.reasons == 0);
  CHECK(seal_update(seal, 2, 2, {}) == Status::kInvalidArgument);
  CHECK(seal_check(nullptr, {}) == Status::kInvalidArgument);
  seal_destroy(seal);
}

struct States {
  static constexpr int64_t kSlots = 4;
  std::vector<char> pool = std::vector<char>(kSlots * 1500);
  Memory state{nullptr, std::free}, log{nullptr, std::free};
  StateGuard* guard = nullptr;

  States() {
    const Source source = rows_of(pool, kSlots);
    const int64_t reserved = 0;
    const StateGuardConfig config = {
        .sources = &source, .num_sources = 1, .reserved_slots = &reserved, .num_reserved_slots = 1};
    int64_t state_bytes, log_bytes;
    CHECK_OK(state_guard_sizes(config, &state_bytes, &log_bytes));
    state = block(state_bytes), log = block(log_bytes);
    CHECK_OK(state_guard_create(config, state.get(), log.get(), {}, &guard));
  }
  ~States() { state_guard_destroy(guard); }
};

void a_copied_checkpoint_is_compared_whole() {
  States states;
  int64_t prefix = 0, starts[] = {0, 2}, tokens[] = {7, 8}, writes[] = {-1, 1}, read = 1, target = 2;
  const Batch batch = {.num_requests = 1,
                       .num_tokens = 2,
                       .history_width = 2,
                       .prefix_lens = {&prefix},
                       .query_starts = {starts},
                       .tokens = {tokens},
                       .history = {tokens}};
  uint8_t damaged = 9;
  CHECK_OK(state_guard_verify(states.guard, batch, {&read}, &damaged, {}));
  CHECK(damaged == 0);
  std::memset(&states.pool[1500], 5, 1500);
  CHECK_OK(state_guard_record(states.guard, batch, {writes}, {}));
  CHECK_OK(state_guard_checkpoint(states.guard, {&read}, 1, {}));
  std::memset(&states.pool[3000], 5, 1499);
  CHECK_OK(state_guard_copy_slots(states.guard, {&read}, {&target}, 1, {}));
  prefix = 2;
  CHECK_OK(state_guard_verify(states.guard, batch, {&read}, &damaged, {}));
  CHECK(damaged == 0);
  CHECK_OK(state_guard_verify(states.guard, batch, {&target}, &damaged, {}));
  Violation violation;
  uint64_t sources = 0;
  CHECK_OK(state_guard_next_violation(states.guard, &violation, &sources));
  CHECK(damaged == 1 && violation.reasons == kBytes && violation.slot == 2 && sources == 1);
  CHECK(state_guard_verify(states.guard, batch, {&read}, nullptr, {}) == Status::kInvalidArgument);
}

// Under the sanitizers, following any of these indices would be an error.
void wild_indices_are_not_followed() {
  States states;
  std::mt19937_64 random(0);
  const auto draw = [&](size_t count) {
    const int64_t values[] = {0, 0, 1, 1, 2, 2, 3, 4, 5, -1, -1, -2, 1 << 30, INT64_MAX, INT64_MIN};
    std::vector<int64_t> drawn(count);
    for (int64_t& value : drawn) value = values[random() % std::size(values)];
    return drawn;
  };
  for (int round = 0; round < 5000; ++round) {
    const auto prefixes = draw(2), starts = draw(3), rows = draw(2), history = draw(6), reads = draw(2);
    const auto tokens = draw(4), writes = draw(4), parents = draw(4);
    const Batch batch = {.num_requests = 2,
                         .num_tokens = 4,
                         .history_width = 3,
                         .prefix_lens = {prefixes.data()},
                         .query_starts = {starts.data()},
                         .tokens = {tokens.data()},
                         .history = {history.data(), 8, 1, 3},
                         .identities = {round % 5 ? nullptr : reads.data()},
                         .parents = {round % 2 ? nullptr : parents.data()},
                         .rows = {round % 3 ? nullptr : rows.data()},
                         .num_rows = 2};
    std::vector<uint8_t> damaged(2);
    CHECK_OK(state_guard_verify(states.guard, batch, {reads.data()}, damaged.data(), {}));
    for (int request = 0; request < 2; ++request)
      CHECK(damaged[request] || (reads[request] >= -1 && reads[request] < States::kSlots));
    CHECK_OK(state_guard_record(states.guard, batch, {writes.data()}, {}));
    CHECK_OK(state_guard_copy_slots(states.guard, {tokens.data()}, {parents.data()}, 4, {}));
    const auto on_list =
        round % 4 ? round % 2 ? state_guard_checkpoint : state_guard_audit_slots : state_guard_free_slots;
    CHECK_OK(on_list(states.guard, {rows.data()}, 2, {}));
  }
  RegionStats stats;
  CHECK_OK(state_guard_stats(states.guard, &stats));
  CHECK(stats.steps == 5000 && stats.slots_recorded > 100 && stats.bytes_checked > 0);
}

}  // namespace

int main() {
  a_seal_names_the_tensor_that_changed();
  a_copied_checkpoint_is_compared_whole();
  wild_indices_are_not_followed();
}
