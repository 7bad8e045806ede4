// Exact division by a value that is fixed for a whole call.
#pragma once

#include <algorithm>
#include <bit>

#include "common/portable.h"

namespace kvcanary {

// A multiplication and two shifts (Granlund and Montgomery's method), for any 32-bit operands.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor = 1) : value(divisor) {
    const int bits = std::bit_width(divisor - 1);
    multiplier_ = uint32_t((((uint64_t{1} << bits) - divisor) << 32) / divisor + 1);
    first_shift_ = std::min(bits, 1);
    second_shift_ = bits - first_shift_;
  }

  KVC_HD uint32_t quotient(uint32_t n) const {
    const uint32_t high = uint32_t(uint64_t{n} * multiplier_ >> 32);
    return (high + ((n - high) >> first_shift_)) >> second_shift_;
  }
  KVC_HD uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }

  uint32_t value;

 private:
  uint32_t multiplier_, first_shift_, second_shift_;
};

}  // namespace kvcanary
