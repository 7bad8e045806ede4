#include <random>

#include "hostile.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr void (*kTargets[])(Hostile&) = {queries,    write_and_verify, plan_and_scatter,
                                            sweep_plan, guard_session,    compress_plan,
                                            ring_plans, cap_logits,       score_logits};
  Hostile input(data, size);
  kTargets[input.below(std::size(kTargets))](input);
  return 0;
}

#ifndef KVC_LIBFUZZER
int main() {
  std::mt19937 random(0);
  std::vector<uint8_t> bytes(2048);
  for (int round = 0; round < 9000; ++round) {
    for (uint8_t& byte : bytes) byte = uint8_t(random());
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
  }
}
#endif
