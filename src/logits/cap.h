// cap * tanh(x / cap), for both back ends and both operations.
#pragma once

#include <cfloat>

#include "logits/floats.h"

namespace kvcanary::logits {

// kRounded gives the CPU's bits on CUDA too. kFast may differ by two units in the last place.
enum class Division { kRounded, kFast };

// For operands near 1, which need none of the range checks that CUDA's own division makes.
template <Division kDivision>
KVC_HD float quotient(float top, float bottom) {
#ifdef __CUDA_ARCH__
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(bottom));
  if constexpr (kDivision == Division::kFast) {
    return top * inverse;
  } else {
    inverse = fmaf(inverse, fmaf(-bottom, inverse, 1.0f), inverse);
    const float estimate = top * inverse;
    return fmaf(fmaf(-bottom, estimate, top), inverse, estimate);
  }
#else
  return top / bottom;
#endif
}

struct Cap {
  double exact;
  float limit, inverse;

  explicit Cap(double cap) : exact(cap), limit(float(cap)), inverse(float(1 / cap)) {}

  // x * (tanh(u) / u) with u = x / cap, so tiny values keep every bit. The factor is a minimax fit in u * u
  // on |u| <= 9, within 2.2e-8. Past 9, where tanh rounds to 1, it stays put and the product is clamped.
  template <Division kDivision>
  KVC_HD float apply(float x) const {
    const float u = x * inverse;
    const float z = u * u < 81.0f ? u * u : 81.0f;
    const float top =
        (((1.34198279e-8f * z + 2.06612676e-5f) * z + 3.49899638e-3f) * z + 0.133839801f) * z + 1;
    const float bottom =
        (((7.80473215e-7f * z + 3.29103874e-4f) * z + 2.58902069e-2f) * z + 0.46717301f) * z + 1;
    const float product = x * quotient<kDivision>(top, bottom);
    return fabsf(product) > limit ? copysignf(limit, product) : product;
  }

  KVC_HD double apply_exactly(double x) const { return exact * tanh(x / exact); }
};

// slope * cap * tanh(x / cap) is x * factor(x) for |x| <= cap. With the cap and the slope folded into the
// coefficients, that takes a third of Cap's instructions. The fit is within 5.6e-8.
class CapPolynomial {
 public:
  KVC_HD CapPolynomial(const Cap& cap, float slope) {
    constexpr float kFit[kTerms] = {1,          -0.33333018f, 0.13326834f, -0.05351813f,
                                    0.0203986f, -0.00629463f, 0.0010702f};
    for (int i = 0; i < kTerms; ++i, slope *= cap.inverse * cap.inverse) terms_[i] = kFit[i] * slope;
  }

  // Whether the coefficients fit in fp32, and the products are too small for their rounding to count.
  KVC_HD static bool suits(const Cap& cap, float slope) {
    return cap.limit >= 1 && cap.limit <= 128 && cap.limit * slope <= 128;
  }

  KVC_HD float factor(float x) const {
    float sum = terms_[kTerms - 1];
    for (int i = kTerms - 2; i >= 0; --i) sum = fmaf(sum, x * x, terms_[i]);
    return sum;
  }

 private:
  static constexpr int kTerms = 7;
  float terms_[kTerms];
};

struct NoCap {
  template <Division>
  KVC_HD float apply(float x) const {
    return x;
  }

  KVC_HD double apply_exactly(double x) const { return x; }
};

// Whether fp32 holds `value` as a positive, finite number at full precision.
KVC_HD bool is_positive_float(double value) { return value >= FLT_MIN && value <= FLT_MAX; }

inline void expect_positive_float(double value, const char* name) {
  KVC_REQUIRE(is_positive_float(value), "%s: expected a number that is positive and finite in fp32, got %g",
              name, value);
}

template <class Body>
void with_cap(double cap, Body&& body) {
  cap == kNoCap ? body(NoCap{}) : body(Cap(cap));
}

}  // namespace kvcanary::logits
