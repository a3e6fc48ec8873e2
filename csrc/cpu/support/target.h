// The instruction set that this translation unit is compiled for. The build defines
// TORCHCSR_TARGET_AVX2, _AVX512 or _AVX512BF16, or none for the baseline (SSE2 or NEON).
// TORCHCSR_TARGET_WIDE has AVX-512's vectors and the baseline's instructions, so that any machine
// can test that width.
//
// Only code between TORCHCSR_TARGET_BEGIN and TORCHCSR_TARGET_END may use those instructions, and
// that code is in a namespace of its own. A -m flag would also reach the standard library's inline
// functions, and the linker could then hand their AVX copies to baseline code.
#pragma once

#if defined(TORCHCSR_TARGET_AVX512BF16)
#define TORCHCSR_TARGET avx512bf16
#define TORCHCSR_FEATURES \
  "avx2,fma,f16c,bmi,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi2,avx512bf16"
#define TORCHCSR_VECTOR_BYTES 64
#elif defined(TORCHCSR_TARGET_AVX512)
#define TORCHCSR_TARGET avx512
#define TORCHCSR_FEATURES "avx2,fma,f16c,bmi,bmi2,avx512f,avx512bw,avx512dq,avx512vl"
#define TORCHCSR_VECTOR_BYTES 64
#elif defined(TORCHCSR_TARGET_AVX2)
#define TORCHCSR_TARGET avx2
#define TORCHCSR_FEATURES "avx2,fma,f16c,bmi,bmi2"
#define TORCHCSR_VECTOR_BYTES 32
#elif defined(TORCHCSR_TARGET_WIDE)
#define TORCHCSR_TARGET wide
#define TORCHCSR_VECTOR_BYTES 64
#else
#define TORCHCSR_TARGET baseline
#define TORCHCSR_VECTOR_BYTES 16
#endif

#define TORCHCSR_PRAGMA(words) _Pragma(#words)

#if !defined(TORCHCSR_FEATURES)
#define TORCHCSR_PUSH_FEATURES(features)
#define TORCHCSR_POP_FEATURES
#elif defined(__clang__)
#define TORCHCSR_PUSH_FEATURES(features) \
  TORCHCSR_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TORCHCSR_POP_FEATURES TORCHCSR_PRAGMA(clang attribute pop)
#else
#define TORCHCSR_PUSH_FEATURES(features) \
  TORCHCSR_PRAGMA(GCC push_options) TORCHCSR_PRAGMA(GCC target(features))
#define TORCHCSR_POP_FEATURES TORCHCSR_PRAGMA(GCC pop_options)
#endif

#ifdef TORCHCSR_FEATURES
// GCC 12 warns about the deliberately undefined vectors in its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define TORCHCSR_TARGET_BEGIN \
  TORCHCSR_PUSH_FEATURES(TORCHCSR_FEATURES) namespace torchcsr::cpu::TORCHCSR_TARGET {
#define TORCHCSR_TARGET_END \
  }                         \
  TORCHCSR_POP_FEATURES

#define TORCHCSR_INLINE inline __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define TORCHCSR_UNROLL TORCHCSR_PRAGMA(GCC unroll 32)
