// Run-time choice of the CPU's vector instructions.
#pragma once

#if defined(__x86_64__)
#define KVC_TARGET_AVX2 __attribute__((target("avx2,fma,f16c,bmi2")))
#define KVC_TARGET_AVX512 __attribute__((target("avx2,fma,f16c,bmi2,avx512f,avx512dq,avx512vl,avx512bw")))
#else
#define KVC_TARGET_AVX2
#define KVC_TARGET_AVX512
#endif

namespace kvcanary {

// In order of width. A CPU has either kNeon or the two after it.
enum class Isa { kBaseline, kNeon, kAvx2, kAvx512 };

// The best that this CPU has and KVCANARY_CPU_ISA allows.
Isa best_isa();

}  // namespace kvcanary
