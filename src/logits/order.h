// The order of a row's tokens as one integer each, their key: a likelier token has a higher key, and so has
// the lower id of two that tie. No two tokens share a key, so any truncation is "keep the keys from here up".
#pragma once

#include <bit>

#include "logits/floats.h"

namespace kvcanary::logits {

using Key = uint64_t;

// Both ends belong to it.
struct KeyRange {
  Key low, high;
};

// A key's high bits are its logit's level, and its low bits count columns downwards. Levels number the values
// of the logits' type from -inf, which is 0. They skip the fp32 bits that a 16-bit type lacks, which shortens
// every search. NaN has the level of -inf, and the two zeros have one level.
class Order {
 public:
  Order(FloatType type, int64_t columns)
      : column_bits(int(std::bit_width(uint64_t(columns - 1)))),
        unused_bits_(type == FloatType::kBFloat16  ? 16
                     : type == FloatType::kFloat16 ? 13
                                                   : 0),
        zero_level_(bits_as<uint32_t>(float{INFINITY}) >> unused_bits_) {}

  KVC_HD uint32_t level_of(float logit) const {
    const uint32_t magnitude = bits_as<uint32_t>(fabsf(logit)) >> unused_bits_;
    return logit != logit ? 0 : logit < 0 ? zero_level_ - magnitude : zero_level_ + magnitude;
  }

  KVC_HD float logit_at(uint32_t level) const {
    return level < zero_level_ ? -bits_as<float>((zero_level_ - level) << unused_bits_)
                               : bits_as<float>((level - zero_level_) << unused_bits_);
  }

  KVC_HD Key keys_per_level() const { return Key{1} << column_bits; }
  KVC_HD Key lowest_key(uint32_t level) const { return Key{level} << column_bits; }
  KVC_HD Key key_at(uint32_t level, int64_t column) const {
    return lowest_key(level) + (keys_per_level() - 1 - column);
  }
  KVC_HD Key key(float logit, int64_t column) const { return key_at(level_of(logit), column); }

  KVC_HD uint32_t level(Key key) const { return uint32_t(key >> column_bits); }
  KVC_HD float logit(Key key) const { return logit_at(level(key)); }
  KVC_HD int64_t column(Key key) const { return int64_t(~key & (keys_per_level() - 1)); }

  int column_bits;

 private:
  int unused_bits_;
  uint32_t zero_level_;
};

}  // namespace kvcanary::logits
