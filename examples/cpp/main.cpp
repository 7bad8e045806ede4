// Guards a small cache on the CPU, then calls the planner and softcap. For CUDA, pass device pointers and a
// Device{DeviceKind::kCuda, ordinal, stream}; no CUDA header is needed.
#include <kvcanary/kvcanary.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

namespace kvc = kvcanary;

namespace {

void check(kvc::Status status) {
  if (status == kvc::Status::kOk) return;
  std::fprintf(stderr, "kvcanary: %s\n", kvc::last_error());
  std::exit(1);
}

auto aligned_block(int64_t bytes) {
  return std::unique_ptr<void, void (*)(void*)>(std::aligned_alloc(64, bytes), std::free);
}

void guard_a_cache(const kvc::Device& device) {
  constexpr int64_t kPages = 8, kPageSize = 4, kWidth = 16;
  std::vector<float> keys(kPages * kPageSize * kWidth, 0.5f);
  kvc::Source source;
  source.data = keys.data();
  source.num_pages = kPages;
  source.page_size = kPageSize;
  source.element_bytes = source.strides[0] = sizeof(float);
  source.slot_stride = kWidth * sizeof(float);
  source.page_stride = kPageSize * source.slot_stride;
  source.format = kvc::FloatFormat::kF32;
  source.ndim = 1;
  source.shape[0] = kWidth;

  kvc::GuardConfig config;
  config.sources = &source;
  config.num_sources = 1;
  int64_t state_bytes, log_bytes;
  check(kvc::guard_sizes(config, &state_bytes, &log_bytes));
  const auto state = aligned_block(state_bytes), log = aligned_block(log_bytes);
  kvc::Guard* guard;
  check(kvc::guard_create(config, state.get(), log.get(), device, &guard));

  // One request writes three tokens into page 5.
  int64_t table[] = {5}, prefix[] = {0}, starts[] = {0, 3}, tokens[] = {11, 12, 13}, positions[] = {0, 1, 2},
          slots[] = {20, 21, 22};
  kvc::Batch batch;
  batch.num_requests = batch.table_width = 1;
  batch.num_tokens = 3;
  batch.block_table.data = table;
  batch.prefix_lens.data = prefix;
  batch.query_starts.data = starts;
  batch.tokens.data = tokens;
  batch.positions.data = positions;
  batch.slots.data = slots;
  kvc::Step* step;
  check(kvc::guard_step_begin(guard, batch, nullptr, device, &step));
  check(kvc::guard_step_end(step, /*forward_ran=*/true, device));
  check(kvc::guard_step_done(step, device));
  kvc::guard_step_release(step);

  keys[21 * kWidth] = 0.25f;
  prefix[0] = 3;
  batch.num_tokens = starts[1] = 0;
  const uint8_t audit[] = {1};
  check(kvc::guard_step_begin(guard, batch, audit, device, &step));
  check(kvc::guard_step_end(step, true, device));
  kvc::Verdict verdict;
  check(kvc::guard_step_verdict(step, &verdict));
  for (int64_t i = 0; i < verdict.num_pages; ++i) std::printf("evict page %" PRId64 "\n", verdict.pages[i]);
  kvc::guard_step_release(step);
  for (kvc::Violation found; check(kvc::guard_next_violation(guard, &found, nullptr)), found.reasons;) {
    std::printf("%s differ in slot %" PRId64 ", position %" PRId64 "\n",
                found.reasons & kvc::kBytes ? "bytes" : "records", found.slot, found.position);
  }
  kvc::guard_destroy(guard);
}

void plan_a_prefill(const kvc::Device& device) {
  const int64_t lengths[] = {6, 6};
  kvc::PlanRow compress[12], write[12];
  kvc::PlanPrefillParams params;
  params.batch_size = 2;
  params.extend_lens = params.seq_lens = lengths;
  params.capacity = 12;
  params.compress_plan = compress;
  params.write_plan = write;
  params.compress_ratio = 4;
  kvc::PlanCounts counts;
  check(kvc::plan_prefill(params, &counts, device));
  std::printf("%" PRId64 " tokens complete a group\n", counts.compress_rows);
}

void cap_logits(const kvc::Device& device) {
  float logits[] = {2000, -15};
  kvc::SoftcapParams params;
  params.rows = 1;
  params.columns = 2;
  params.input = params.output = logits;
  params.cap = 30;
  check(kvc::softcap(params, device));
  std::printf("capped to %.2f and %.2f\n", logits[0], logits[1]);
}

}  // namespace

int main() {
  std::printf("kvcanary %s\n", kvc::version());
  const kvc::Device cpu;
  guard_a_cache(cpu);
  plan_a_prefill(cpu);
  cap_logits(cpu);
}
