// Stores that go past the caches. A plain store first reads its line from memory, and then keeps it
// in place of a row that is still to be gathered.
#pragma once

#include <cstdint>

#include "cpu/support/cache_size.h"
#include "cpu/support/load_store.h"
#include "cpu/support/memory.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

TORCHCSR_TARGET_BEGIN

#ifdef __SSE2__
inline constexpr bool kHasStreamingStores = true;
#else
inline constexpr bool kHasStreamingStores = false;
#endif

// Whether to stream an output of contiguous rows, in a kernel that reads and writes `total_bytes`.
// Each row must be whole cache lines: a line that is streamed in part costs more than a plain one.
inline bool should_stream(const void* out, int64_t row_bytes, double total_bytes) {
  return kHasStreamingStores && (reinterpret_cast<uintptr_t>(out) | row_bytes) % kCacheLine == 0 &&
         outgrows_cache(total_bytes, kStreamedCacheShare);
}

// Streams Bytes bytes, in the widest stores that there are.
template <int Bytes>
TORCHCSR_INLINE void stream_bytes(char* to, const char* from) {
#ifdef __SSE2__
  if constexpr (Bytes == 8) {
    _mm_stream_si64(reinterpret_cast<long long*>(to), load_bits<long long>(from));
  } else if constexpr (Bytes == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), load_bits<__m128i>(from));
#ifdef TORCHCSR_FEATURES
  } else if constexpr (Bytes == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), load_bits<__m256i>(from));
#if TORCHCSR_VECTOR_BYTES == 64
  } else if constexpr (Bytes == 64) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), load_bits<__m512i>(from));
#endif
#endif
  } else if constexpr (Bytes > 16) {
    stream_bytes<Bytes / 2>(to, from);
    stream_bytes<Bytes / 2>(to + Bytes / 2, from + Bytes / 2);
  } else {
    std::memcpy(to, from, Bytes);
  }
#else
  std::memcpy(to, from, Bytes);
#endif
}

// Like `store`, to an address that is aligned to the bytes which it writes.
template <class V, class T>
TORCHCSR_INLINE void stream(T* to, V v) {
  T rounded[kLanesOf<V>];
  store(rounded, v);
  stream_bytes<sizeof rounded>(reinterpret_cast<char*>(to), reinterpret_cast<char*>(rounded));
}

// Streamed stores are not ordered with others. A thread calls this before it reports its work done.
TORCHCSR_INLINE void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

TORCHCSR_TARGET_END
