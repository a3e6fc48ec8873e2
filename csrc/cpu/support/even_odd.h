// A whole register of bfloat16, widened to two of float: its even elements and its odd ones. Each
// takes one instruction to widen, where elements that stay in order take two, and rounding them
// back needs no shuffle. It stands in for a vector wherever lanes do not meet.
#pragma once

#include "cpu/support/load_store.h"

TORCHCSR_TARGET_BEGIN

struct EvenOdd {
  using Half = Vec<float>;
  using Bits = FloatBitsLike<Half>;
  static constexpr uint32_t kHighHalf = 0xffff0000;

  Half even, odd;
};

TORCHCSR_INLINE float lane(EvenOdd v, int index) { return (index % 2 ? v.odd : v.even)[index / 2]; }

TORCHCSR_INLINE void operator+=(EvenOdd& a, EvenOdd b) { a = {a.even + b.even, a.odd + b.odd}; }
TORCHCSR_INLINE EvenOdd operator*(float a, EvenOdd b) { return {a * b.even, a * b.odd}; }
TORCHCSR_INLINE EvenOdd operator/(EvenOdd a, float b) { return {a.even / b, a.odd / b}; }
TORCHCSR_INLINE EvenOdd operator-(EvenOdd a) { return {-a.even, -a.odd}; }

template <>
TORCHCSR_INLINE EvenOdd load<EvenOdd>(const BFloat16* from) {
  const auto bits = load_bits<EvenOdd::Bits>(from);
  return {reinterpret<EvenOdd::Half>(bits << 16),
          reinterpret<EvenOdd::Half>(bits & EvenOdd::kHighHalf)};
}

TORCHCSR_INLINE void store(BFloat16* to, EvenOdd v) {
  store_bits(to, round_high_half(v.even) >> 16 | (round_high_half(v.odd) & EvenOdd::kHighHalf));
}

// A Pick that gives a0 b0 a1 b1 and so on, through the first half of each vector or the second.
template <bool IsSecond>
struct Zip {
  static constexpr int from(int i, int lanes) { return (IsSecond * lanes + i) / 2 + i % 2 * lanes; }
};

TORCHCSR_INLINE void store(float* to, EvenOdd v) {
  store(to, shuffle<Zip<false>>(v.even, v.odd));
  store(to + kLanes<float>, shuffle<Zip<true>>(v.even, v.odd));
}

TORCHCSR_TARGET_END
