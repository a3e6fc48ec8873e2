// Unaligned vector loads and stores, which widen and round the 16-bit types on the way.
#pragma once

#include "common/views.h"
#include "cpu/support/simd.h"

TORCHCSR_TARGET_BEGIN

template <class V>
using HalfBitsLike = Vec<uint16_t, kLanesOf<V>>;
template <class V>
using FloatBitsLike = Vec<uint32_t, kLanesOf<V>>;

// Loads a 16-bit number into the low half of each 32-bit lane.
template <class V>
TORCHCSR_INLINE FloatBitsLike<V> load_zero_extended(const void* from) {
  using Bits = FloatBitsLike<V>;
#ifdef TORCHCSR_FEATURES
  // Without these intrinsics, GCC would convert each half of the vector by itself.
  if constexpr (kLanesOf<V> == 4) return Bits(_mm_cvtepu16_epi32(_mm_loadu_si64(from)));
  if constexpr (kLanesOf<V> == 8) return Bits(_mm256_cvtepu16_epi32(load_bits<__m128i>(from)));
#if TORCHCSR_VECTOR_BYTES == 64
  if constexpr (kLanesOf<V> == 16) return Bits(_mm512_cvtepu16_epi32(load_bits<__m256i>(from)));
#endif
#endif
  return convert<Bits>(load_bits<HalfBitsLike<V>>(from));
}

template <class V, class T>
TORCHCSR_INLINE V load(const T* from) {
  static_assert(std::is_same_v<Element<V>, T>, "a load converts only the 16-bit types");
  return load_bits<V>(from);
}

template <class V, class T>
TORCHCSR_INLINE void store(T* to, V v) {
  static_assert(std::is_same_v<Element<V>, T>, "a store converts only the 16-bit types");
  store_bits(to, v);
}

template <class V>
TORCHCSR_INLINE V load(const BFloat16* from) {
#ifdef TORCHCSR_FEATURES
  if constexpr (kLanesOf<V> == 8) {  // The load itself broadcasts, so one shuffle does the rest.
    constexpr Vec<uint32_t, 8> kBytes{0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                      0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    const __m256i twice = _mm256_broadcastsi128_si256(load_bits<__m128i>(from));
    return reinterpret<V>(_mm256_shuffle_epi8(twice, __m256i(kBytes)));
  }
#endif
  return reinterpret<V>(load_zero_extended<V>(from) << 16);
}

// Bits whose high half is the nearest bfloat16.
template <class V>
TORCHCSR_INLINE FloatBitsLike<V> round_high_half(V v) {
  using Bits = FloatBitsLike<V>;
  const Bits bits = reinterpret<Bits>(v);
  return v == v ? bits + 0x7fffu + ((bits >> 16) & 1) : splat<Bits>(0x7fc00000);
}

template <class V>
TORCHCSR_INLINE void store(BFloat16* to, V v) {
  const FloatBitsLike<V> rounded = round_high_half(v);
#ifdef TORCHCSR_FEATURES
  if constexpr (kLanesOf<V> == 8) {
    const __m256i high_halves = _mm256_set1_epi64x(0x0f0e0b0a07060302);
    const __m256i packed = _mm256_shuffle_epi8(__m256i(rounded), high_halves);
    return store_bits(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0b1000)));
  }
#endif
  store_bits(to, convert<HalfBitsLike<V>>(rounded >> 16));
}

// Without F16C, the load and store of float16 follow widen and narrow in common/scalar.h, with
// selects in place of branches.
template <class V>
TORCHCSR_INLINE V load(const Float16* from) {
#ifdef TORCHCSR_FEATURES
  if constexpr (kLanesOf<V> < 8) {
    __m128i bits{};
    std::memcpy(&bits, from, sizeof(HalfBitsLike<V>));
    const __m128 wide = _mm_cvtph_ps(bits);
    return load_bits<V>(&wide);
  }
  if constexpr (kLanesOf<V> == 8) return _mm256_cvtph_ps(load_bits<__m128i>(from));
#if TORCHCSR_VECTOR_BYTES == 64
  if constexpr (kLanesOf<V> == 16) return _mm512_cvtph_ps(load_bits<__m256i>(from));
#endif
#else
  using Ints = IntegersLike<V>;
  const FloatBitsLike<V> bits = load_zero_extended<V>(from);
  const Ints magnitude = reinterpret<Ints>(bits & 0x7fffu);
  const Ints rebias = magnitude < 0x7c00 ? splat<Ints>(127 - 15) : splat<Ints>(255 - 31);
  const V value = magnitude < 0x0400 ? convert<V>(magnitude) * 0x1p-24f
                                     : reinterpret<V>((magnitude << 13) + (rebias << 23));
  return reinterpret<V>(reinterpret<FloatBitsLike<V>>(value) | (bits & 0x8000u) << 16);
#endif
}

template <class V>
TORCHCSR_INLINE void store(Float16* to, V v) {
#ifdef TORCHCSR_FEATURES
  constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT;
  if constexpr (kLanesOf<V> < 8) {
    __m128 wide{};
    store_bits(&wide, v);
    const __m128i bits = _mm_cvtps_ph(wide, kToNearest);
    std::memcpy(to, &bits, sizeof(HalfBitsLike<V>));
  }
  if constexpr (kLanesOf<V> == 8) store_bits(to, _mm256_cvtps_ph(v, kToNearest));
#if TORCHCSR_VECTOR_BYTES == 64
  if constexpr (kLanesOf<V> == 16) store_bits(to, _mm512_cvtps_ph(v, kToNearest));
#endif
#else
  using Bits = FloatBitsLike<V>;
  const Bits bits = reinterpret<Bits>(v) & 0x7fffffffu;
  const V magnitude = reinterpret<V>(bits);
  const Bits subnormal = reinterpret<Bits>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  const Bits normal = (bits - ((127u - 15u) << 23) + 0xfffu + ((bits >> 13) & 1)) >> 13;
  const Bits special = v == v ? splat<Bits>(0x7c00) : splat<Bits>(0x7e00);
  const Bits half = magnitude < 0x1p16f ? (magnitude < 0x1p-14f ? subnormal : normal) : special;
  store_bits(to, convert<HalfBitsLike<V>>(half | ((reinterpret<Bits>(v) >> 16) & 0x8000u)));
#endif
}

// Copies `count` elements, where one of From and To is the other's accumulator.
template <class From, class To>
TORCHCSR_INLINE void convert_n(const From* from, int64_t count, To* to) {
  using Scalar = Accumulator<From>;
  const int64_t whole = count - count % kLanes<From>;
  for (int64_t i = 0; i < whole; i += kLanes<From>) store(to + i, load<Vec<Scalar>>(from + i));
  for (int64_t i = whole; i < count; ++i) store(to + i, load<Scalar>(from + i));
}

// Copies `count` elements of a strided vector to contiguous accumulators.
template <class T>
TORCHCSR_INLINE void widen_n(const T* from, int64_t stride, int64_t count, Accumulator<T>* to) {
  if (stride == 1) return convert_n(from, count, to);
  for (int64_t i = 0; i < count; ++i) to[i] = load<Accumulator<T>>(from + i * stride);
}

// Copies the values of `count` entries, from `first` on, to contiguous accumulators. It goes
// through the pattern's permutation if there is one.
template <class T>
TORCHCSR_INLINE void widen_values(const Csr& csr, const T* values, int64_t stride, EntryIndex first,
                                  EntryCount count, Accumulator<T>* to) {
  if (!csr.permutation) return widen_n(values + first * stride, stride, count, to);
  const EntryIndex* positions = csr.permutation + first;
  for (int32_t e = 0; e < count; ++e) to[e] = load<Accumulator<T>>(values + positions[e] * stride);
}

TORCHCSR_TARGET_END
