// The three storage formats, and their conversions to and from fp32 (to nearest, ties to even).
//
// The host versions have no branches, so that loops over them vectorise.
#pragma once

#include <cmath>

#include "common/error.h"
#include "common/portable.h"
#include "kvcanary/logits.h"

namespace kvcanary::logits {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class To, class From>
KVC_HD To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

KVC_HD float widen(float value) { return value; }
KVC_HD float widen(BFloat16 value) { return bits_as<float>(uint32_t{value.bits} << 16); }

KVC_HD float widen(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const int32_t magnitude = value.bits & 0x7FFF;
  const int32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7C00 ? 255 - 31 : 127 - 15) << 23);
  const int32_t wide = magnitude < 0x400 ? bits_as<int32_t>(float(magnitude) * 0x1p-24f) : rebiased;
  return bits_as<float>(wide | (uint32_t{value.bits} & 0x8000) << 16);
#endif
}

template <class T>
KVC_HD T narrow(float value);

template <>
KVC_HD float narrow(float value) {
  return value;
}

template <>
KVC_HD BFloat16 narrow(float value) {
#ifdef __CUDA_ARCH__
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bits_as<uint32_t>(value);
  return {uint16_t(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
KVC_HD Half narrow(float value) {
#ifdef __CUDA_ARCH__
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const uint32_t bits = bits_as<uint32_t>(value);
  const int32_t magnitude = bits & 0x7FFFFFFF;
  const int32_t normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is fp16's smallest step, so this sum does the rounding.
  const int32_t subnormal = bits_as<int32_t>(fabsf(value) + 0.5f) - bits_as<int32_t>(0.5f);
  const int32_t rounded = fabsf(value) < 0x1p-14f ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return {uint16_t(value != value ? 0x7FFF : rounded | (bits >> 16 & 0x8000))};
#endif
}

// Calls `body(T{})` with the storage type that `type` names.
template <class Body>
void with_float_type(FloatType type, Body&& body) {
  if (type == FloatType::kFloat32) return body(float{});
  if (type == FloatType::kFloat16) return body(Half{});
  body(BFloat16{});
}

inline int64_t element_bytes(FloatType type, const char* name) {
  KVC_REQUIRE(in_range(int(type), 3), "%s: expected a FloatType, got %d", name, int(type));
  return type == FloatType::kFloat32 ? 4 : 2;
}

}  // namespace kvcanary::logits
