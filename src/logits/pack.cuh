// Adjacent elements that one instruction loads or stores.
#pragma once

#include <type_traits>

#include "logits/floats.h"

namespace kvcanary::logits {

template <class T, int kSize>
struct Pack {
  using Word = std::conditional_t<sizeof(T) * kSize == 16, uint4, uint2>;
  static_assert(sizeof(Word) == sizeof(T) * kSize);

  T items[kSize];

  static __device__ bool fits(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(Word) == 0;
  }

  static __device__ Pack load(const T* address, bool aligned) {
    Word word;
    if (aligned) {
      word = *reinterpret_cast<const Word*>(address);
    } else {
      Pack pack;
#pragma unroll
      for (int i = 0; i < kSize; ++i) pack.items[i] = address[i];
      word = bits_as<Word>(pack);
    }
    return bits_as<Pack>(word);
  }

  // The compiler splits a plain assignment into one store for each item.
  __device__ void store(T* address) const {
    const Word word = bits_as<Word>(*this);
    if constexpr (sizeof(Word) == 16) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
                   "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
                   : "memory");
    } else {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(address)), "r"(word.x),
                   "r"(word.y)
                   : "memory");
    }
  }
};

// One of the items in 16 bytes. By way of a Pack, the upper bf16 of a word would take two instructions.
template <class T>
__device__ __forceinline__ float widen_item(uint4 words, int item) {
  const int at = item * int(sizeof(T)) / 4;
  const uint32_t word = at == 0 ? words.x : at == 1 ? words.y : at == 2 ? words.z : words.w;
  if constexpr (std::is_same_v<T, BFloat16>) return bits_as<float>(item % 2 ? word & 0xFFFF0000 : word << 16);
  if constexpr (std::is_same_v<T, Half>) return widen(Half{uint16_t(item % 2 ? word >> 16 : word)});
  return bits_as<float>(word);
}

}  // namespace kvcanary::logits
