#include "common/isa.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "kvcanary/core.h"

namespace kvcanary {
namespace {

constexpr const char* kNames[] = {"baseline", "neon", "avx2", "avx512"};

Isa supported_isa() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw")) {
    return Isa::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#elif defined(__aarch64__)
  return Isa::kNeon;
#endif
  return Isa::kBaseline;
}

Isa allowed_isa() {
  const char* cap = std::getenv("KVCANARY_CPU_ISA");
  for (Isa isa : {Isa::kBaseline, Isa::kAvx2}) {
    if (cap && std::strcmp(cap, kNames[int(isa)]) == 0) return isa;
  }
  return Isa::kAvx512;
}

}  // namespace

Isa best_isa() {
  static const Isa isa = std::min(supported_isa(), allowed_isa());
  return isa;
}

const char* cpu_isa() { return kNames[int(best_isa())]; }

}  // namespace kvcanary
