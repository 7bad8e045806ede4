// The CPU's hashing against the words of docs/records.md, on machines where the Python tests do not run.
// The argument, or else KVCANARY_EXPECTED_ISA, names the code path that must be in use.
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "check.h"

using namespace kvcanary;

namespace {

using Bytes = std::vector<uint8_t>;

uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

uint64_t digest(Bytes data) {
  data.resize((data.size() + 15) / 16 * 16);
  uint64_t folded = 0;
  for (size_t at = 0; at < data.size(); at += 8) {
    uint64_t word = 0;
    for (int byte = 0; byte < 8; ++byte) word |= uint64_t{data[at + byte]} << 8 * byte;
    folded = mix(folded ^ word);
  }
  return folded;
}

// One page of fp16 slots, each made of `runs` runs. As in a cache by heads, a run lies beside the next
// slot's.
struct Cache {
  int64_t slots, runs, run_bytes;
  Bytes memory = Bytes(slots * runs * run_bytes);

  uint8_t& at(int64_t slot, int64_t byte) {
    return memory[(byte / run_bytes * slots + slot) * run_bytes + byte % run_bytes];
  }

  Bytes row(int64_t slot) {
    Bytes bytes(runs * run_bytes);
    for (size_t byte = 0; byte < bytes.size(); ++byte) bytes[byte] = at(slot, byte);
    return bytes;
  }

  Source source() const {
    return {.data = memory.data(),
            .num_pages = 1,
            .page_size = slots,
            .page_stride = int64_t(memory.size()),
            .slot_stride = run_bytes,
            .element_bytes = 2,
            .format = FloatFormat::kF16,
            .ndim = 2,
            .shape = {runs, run_bytes / 2},
            .strides = {slots * run_bytes, 2}};
  }
};

// Recording looks for NaN and Inf as it hashes and an audit does not, so between them both loops run.
void check_hashing(Cache cache, std::mt19937& random) {
  for (size_t byte = 0; byte < cache.memory.size(); ++byte) {
    cache.memory[byte] = random() & (byte % 2 ? 0xFB : 0xFF);  // no exponent is all ones
  }
  const int64_t infinite = random() % cache.slots;
  cache.at(infinite, random() % (cache.runs * cache.run_bytes) | 1) = 0x7C;

  alignas(64) static char state[1 << 18], log[1 << 14];
  const Source source = cache.source();
  const GuardConfig config = {.sources = &source, .num_sources = 1, .log_capacity = 64};
  int64_t state_bytes, log_bytes;
  CHECK_OK(guard_sizes(config, &state_bytes, &log_bytes));
  CHECK(size_t(state_bytes) <= sizeof(state) && size_t(log_bytes) <= sizeof(log));
  Guard* guard;
  CHECK_OK(guard_create(config, state, log, {}, &guard));

  std::vector<int64_t> counting(cache.slots);
  std::iota(counting.begin(), counting.end(), 0);
  const Indices each = {counting.data()};
  const int64_t zero = 0, starts[] = {0, cache.slots};
  const Batch batch = {.num_requests = 1,
                       .num_tokens = cache.slots,
                       .table_width = 1,
                       .block_table = {&zero},
                       .prefix_lens = {&zero},
                       .query_starts = {starts},
                       .tokens = each,
                       .positions = each,
                       .slots = each};
  CHECK_OK(guard_verify(guard, batch, {}));
  CHECK_OK(guard_record(guard, batch, {}));
  Violation violation;
  CHECK_OK(guard_next_violation(guard, &violation, nullptr));
  CHECK(violation.reasons == kNonFinite && violation.slot == infinite);

  const SlotList all = {.indices = each, .count = cache.slots};
  constexpr int64_t kRowWords = kGuardRowHeadWords + 1, kKv = 3;
  std::vector<uint64_t> rows(cache.slots * kRowWords);
  CHECK_OK(guard_gather(guard, all, rows.data(), {}));
  for (int64_t slot = 0; slot < cache.slots; ++slot) {
    CHECK(rows[slot * kRowWords + kKv] == mix(digest(cache.row(slot))));
  }

  const int64_t flipped = random() % cache.slots;
  cache.at(flipped, random() % (cache.runs * cache.run_bytes)) ^= 1;
  CHECK_OK(guard_audit_slots(guard, all, false, {}));
  CHECK_OK(guard_next_violation(guard, &violation, nullptr));
  CHECK(violation.reasons == kBytes && violation.slot == flipped);
  CHECK_OK(guard_next_violation(guard, &violation, nullptr));
  CHECK(violation.reasons == 0);
  guard_destroy(guard);
}

}  // namespace

int main(int count, char** arguments) {
  const char* isa = count > 1 ? arguments[1] : std::getenv("KVCANARY_EXPECTED_ISA");
  CHECK(!isa || std::strcmp(cpu_isa(), isa) == 0);

  Bytes one_to_twenty(20);
  std::iota(one_to_twenty.begin(), one_to_twenty.end(), 1);
  CHECK(digest(one_to_twenty) == 0xa22dbb3c10ce190a);

  std::mt19937 random(0);
  for (int64_t slots = 1; slots <= 35; ++slots) {
    for (int64_t runs : {1, 3, 8}) {
      for (int64_t run_bytes : {10, 16, 64, 70, 256, 1030}) check_hashing({slots, runs, run_bytes}, random);
    }
  }
}
