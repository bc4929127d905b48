// The SIMD vector types that every kernel is written over, and the maths functions on them.
//
// Only this header and byte_dot.h know an instruction set (AVX-512, AVX2, NEON or portable).
// Everything has internal linkage, and the kernels use no inline function of the standard library:
// the linker could otherwise keep an AVX-512 copy of one and run it on a CPU that lacks it.
//
// Layout: a vector is kLanes lanes of 32 bits.
//
// Order of summation: sum_lanes adds the upper half of a vector to the lower half until one lane is
// left. sum_of_squares sums even and odd vectors apart, adds the two, and then calls sum_lanes.
// Both depend on kLanes, so results are bit-identical only within one instruction set.
#pragma once

#include <string.h>

#include "ops.h"

#if defined(OCTAVO_AVX512) || defined(OCTAVO_AVX2)
#include <immintrin.h>
#elif defined(OCTAVO_NEON)
#include <arm_neon.h>
#endif

#define OCTAVO_INLINE inline __attribute__((always_inline))
#define OCTAVO_UNROLL _Pragma("GCC unroll 32")

namespace octavo {
namespace {

// kRows is how many rows of two sums the registers hold beside their operands.
#if defined(OCTAVO_AVX512)
constexpr int kLanes = 16, kRows = 12;
#elif defined(OCTAVO_AVX2)
constexpr int kLanes = 8, kRows = 6;
#elif defined(OCTAVO_NEON)
constexpr int kLanes = 4, kRows = 8;
#else
constexpr int kLanes = 4, kRows = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Uints = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Ushorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.44269504f;

template <class T>
OCTAVO_INLINE T min(T a, T b) {
  return a < b ? a : b;
}
// Where either is NaN, this gives b.
template <class T>
OCTAVO_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class T = Floats>
OCTAVO_INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
OCTAVO_INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// Loads up to a vector of floats and zeros after them, and touches no memory past `count`.
OCTAVO_INLINE Floats load_up_to(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Floats part = {};
  for (int i = 0; i < count; ++i) part[i] = from[i];
  return part;
}
OCTAVO_INLINE void store_up_to(float* to, int count, Floats value) {
  if (count >= kLanes) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

OCTAVO_INLINE Floats splat(float value) { return value - Floats{}; }
OCTAVO_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
OCTAVO_INLINE Floats abs(Floats value) { return (Floats)((Ints)value & 0x7fffffff); }
OCTAVO_INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }

OCTAVO_INLINE Ints lane_index() {
  static constexpr int32_t index[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(index);
}

// On x86, gcc 12 would convert the two halves of a vector apart and then join them.
OCTAVO_INLINE Floats widen_bfloat16(const void* from) {
#if defined(OCTAVO_AVX512)
  return (Floats)((Uints)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
#elif defined(OCTAVO_AVX2)
  return (Floats)((Uints)_mm256_cvtepu16_epi32(load<__m128i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(load<Halves>(from), Uints) << 16);
#endif
}

// Each instruction set defines:
//   fma(a, b, c)             a × b + c
//   add_pairs(s, t, x, a, b) adds x.low × a.low + x.high × a.high to s, on int16 pairs; b to t.
//                            x has the same pair in every lane
//   any(mask)
//   round_to_ints(x)         to nearest
//   narrow(a, b)             a's lanes, then b's, as int16
//   widen_float16(from)
//   widen_fp8(codes, lo, hi) the int16 values of each word's low and high byte (see weights.h)
// The sums are in assembly because gcc 12 otherwise copies and spills them.
#if defined(OCTAVO_AVX512)

template <>
OCTAVO_INLINE Floats max(Floats a, Floats b) {
  return _mm512_max_ps(a, b);
}
OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
OCTAVO_INLINE void add_pairs(Ints& s, Ints& t, Ints x, Ints a, Ints b) {
  auto add = [x](Ints& sum, Ints other) __attribute__((always_inline)) {
#if defined(OCTAVO_VNNI)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(other));
#else
    Ints product;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(x), "v"(other));
#endif
  };
  add(s, a), add(t, b);
}
OCTAVO_INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
OCTAVO_INLINE Ints round_to_ints(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
OCTAVO_INLINE Shorts narrow(Ints a, Ints b) {
  return (Shorts)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                          _mm512_packs_epi32((__m512i)a, (__m512i)b));
}
OCTAVO_INLINE Floats widen_float16(const void* from) {
  return _mm512_cvtph_ps(load<__m256i>(from));
}
OCTAVO_INLINE void widen_fp8(Ushorts codes, Ints& low, Ints& high) {
  // The lookup reads five bits, so the table is repeated and no index needs masking.
  const Shorts table = {8, 9, 10, 11, 12, 13, 14, 15, -8, -9, -10, -11, -12, -13, -14, -15,
                        8, 9, 10, 11, 12, 13, 14, 15, -8, -9, -10, -11, -12, -13, -14, -15};
  auto value = [&](Ushorts mantissa, Ushorts exponent) {
    return (Ints)_mm512_sllv_epi16(_mm512_permutexvar_epi16((__m512i)mantissa, (__m512i)table),
                                   (__m512i)exponent);
  };
  low = value(codes, (codes >> 4) & 15);
  high = value(codes >> 8, codes >> 12);
}

#elif defined(OCTAVO_AVX2)

template <>
OCTAVO_INLINE Floats max(Floats a, Floats b) {
  return _mm256_max_ps(a, b);
}
OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
OCTAVO_INLINE void add_pairs(Ints& s, Ints& t, Ints x, Ints a, Ints b) {
  Ints product;
  // Unless it is volatile, Clang moves later loads above it and then has to spill them.
  asm volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
               : "+x"(s), "+x"(t), "+&x"(x), "=&x"(product)
               : "x"(a), "x"(b));
}
OCTAVO_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
OCTAVO_INLINE Ints round_to_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
OCTAVO_INLINE Shorts narrow(Ints a, Ints b) {
  return (Shorts)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xd8);
}
OCTAVO_INLINE Floats widen_float16(const void* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}
OCTAVO_INLINE void widen_fp8(Ushorts codes, Ints& low, Ints& high) {
  const __m256i table = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i powers = _mm256_shuffle_epi8(table, (__m256i)(codes & 0x0707));
  low = (Ints)_mm256_maddubs_epi16(powers, (__m256i)(codes & 0x00f8));
  high = (Ints)_mm256_maddubs_epi16(powers, (__m256i)(codes & 0xf800));
}

#elif defined(OCTAVO_NEON)

OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// The compiler unzips the pairs of a and b once for all of a block's rows.
OCTAVO_INLINE void add_pairs(Ints& s, Ints& t, Ints x, Ints a, Ints b) {
  const int16x8_t lows = vuzp1q_s16((int16x8_t)a, (int16x8_t)b);
  const int16x8_t highs = vuzp2q_s16((int16x8_t)a, (int16x8_t)b);
  const int16x8_t pair = (int16x8_t)x;
  s = vmlal_laneq_s16(vmlal_laneq_s16(s, vget_low_s16(lows), pair, 0), vget_low_s16(highs), pair,
                      1);
  t = vmlal_high_laneq_s16(vmlal_high_laneq_s16(t, lows, pair, 0), highs, pair, 1);
}
OCTAVO_INLINE bool any(Ints mask) { return vmaxvq_u32((uint32x4_t)mask); }
OCTAVO_INLINE Ints round_to_ints(Floats x) { return vcvtnq_s32_f32(x); }
OCTAVO_INLINE Shorts narrow(Ints a, Ints b) { return vqmovn_high_s32(vqmovn_s32(a), b); }
OCTAVO_INLINE Floats widen_float16(const void* from) {
  return vcvt_f32_f16(load<float16x4_t>(from));
}
OCTAVO_INLINE void widen_fp8(Ushorts codes, Ints& low, Ints& high) {
  const int8x16_t table = {8, 9, 10, 11, 12, 13, 14, 15, -8, -9, -10, -11, -12, -13, -14, -15};
  const uint8x16_t bytes = (uint8x16_t)codes;
  const int16x8_t mantissas = (int16x8_t)vqtbl1q_s8(table, bytes & 15);
  const int16x8_t exponents = (int16x8_t)(bytes >> 4);  // a shift reads its count's low byte
  low = (Ints)vshlq_s16(vshrq_n_s16(vshlq_n_s16(mantissas, 8), 8), exponents);
  high = (Ints)vshlq_s16(mantissas >> 8, exponents >> 8);
}

#else

OCTAVO_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
OCTAVO_INLINE void add_pairs(Ints& s, Ints& t, Ints x, Ints a, Ints b) {
  auto low = [](Ints pairs) { return (Ints)((Uints)pairs << 16) >> 16; };
  auto dot = [&](Ints y) { return (Uints)(low(x) * low(y)) + (Uints)((x >> 16) * (y >> 16)); };
  s = (Ints)((Uints)s + dot(a)), t = (Ints)((Uints)t + dot(b));
}
OCTAVO_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
OCTAVO_INLINE Ints round_to_ints(Floats x) {
  const Floats shift = splat(0x1.8p23f);
  return (Ints)((Uints)(x + shift) - (Uints)shift);
}
OCTAVO_INLINE Shorts narrow(Ints a, Ints b) {
  return __builtin_shufflevector((Shorts)a, (Shorts)b, 0, 2, 4, 6, 8, 10, 12, 14);
}
OCTAVO_INLINE Floats widen_float16(const void* from) {
  const Uints bits = __builtin_convertvector(load<Halves>(from), Uints);
  const Ints size = (Ints)(bits & 0x7fff);
  const Ints bias = size >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23);
  const Floats value =
      select(size < 0x400, to_floats(size) * 0x1p-24f, (Floats)((size << 13) + bias));
  return (Floats)((Uints)value | (bits & 0x8000) << 16);
}
OCTAVO_INLINE void widen_fp8(Ushorts codes, Ints& low, Ints& high) {
  auto value = [](Ushorts code) {
    const Ushorts negative = (Ushorts)((Shorts)(code << 12) >> 15);
    Ushorts size = (code & 7) | 8;
    // SSE2 has no shift by a count for each lane, so the exponent is applied bit by bit.
    OCTAVO_UNROLL
    for (int bit = 0; bit < 4; ++bit)
      size = ((Shorts)(code << (11 - bit)) < 0) ? size << (1 << bit) : size;
    return (Ints)((size ^ negative) - negative);
  };
  low = value(codes);
  high = value(codes >> 8);
}

#endif

// Stores the low byte of each lane, which must fit an int16. gcc 12 would convert int32 to bytes
// one lane at a time.
OCTAVO_INLINE void store_bytes(void* to, Ints values) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  const Bytes twice = __builtin_convertvector(narrow(values, values), Bytes);
  memcpy(to, &twice, kLanes);
}

// Loads a vector's worth of int8, as floats.
OCTAVO_INLINE Floats widen_int8(const void* from) {
#if defined(OCTAVO_AVX512)
  return to_floats((Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(OCTAVO_AVX2)
  return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return to_floats((Ints)((load<uint32_t>(from) + Uints{}) << Uints{24, 16, 8, 0}) >> 24);
#endif
}

// Replaces each byte, which is below 16, by that entry of a table that repeats every 16 bytes.
OCTAVO_INLINE Uints look_up_bytes(Uints table, Uints indexes) {
#if defined(OCTAVO_AVX512)
  return (Uints)_mm512_shuffle_epi8((__m512i)table, (__m512i)indexes);
#elif defined(OCTAVO_AVX2)
  return (Uints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indexes);
#elif defined(OCTAVO_NEON)
  return (Uints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indexes);
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  Bytes bytes = (Bytes)indexes;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = ((Bytes)table)[bytes[i]];
  return (Uints)bytes;
#endif
}

#if defined(OCTAVO_AVX2)
// For each mask of eight lanes, the indexes of those that it has, a byte each.
struct LanesOfMasks {
  uint64_t lanes[256] = {};

  constexpr LanesOfMasks() {
    for (int mask = 0; mask < 256; ++mask)
      for (int lane = 7; lane >= 0; --lane)
        if (mask >> lane & 1) lanes[mask] = lanes[mask] << 8 | lane;
  }
};
constexpr LanesOfMasks kLanesOfMasks;
#endif

// Stores the lanes that `mask` has, side by side, and returns their number. It may overwrite the
// rest of a vector after them.
OCTAVO_INLINE int compress(void* to, Ints values, Ints mask) {
#if defined(OCTAVO_AVX512)
  const __mmask16 bits = _mm512_movepi32_mask((__m512i)mask);
  store(to, _mm512_maskz_compress_epi32(bits, (__m512i)values));
  return __builtin_popcount(bits);
#elif defined(OCTAVO_AVX2)
  const int bits = _mm256_movemask_ps((__m256)mask);
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLanesOfMasks.lanes[bits]));
  store(to, _mm256_permutevar8x32_epi32((__m256i)values, lanes));
  return __builtin_popcount(bits);
#else
  int count = 0;
  if (!any(mask)) return 0;
  for (int lane = 0; lane < kLanes; count -= mask[lane++])
    store<int32_t>((int32_t*)to + count, values[lane]);
  return count;
#endif
}

// kFp8One is the int16 that widen_fp8 makes of an FP8 value of 1. stored_fp8 is the byte that it
// makes the nearest int16 of, given that int16's magnitude in 512ths.
//
// The byte is an exponent, a sign and a mantissa, for ±(8 + mantissa) << exponent. So magnitudes
// from 8 up are exact. But AVX2 cannot shift each word by its own count, and multiplies bytes
// instead. Its byte is a signed multiple of 8 plus an exponent, and magnitudes from 64 up are
// exact. Either way, smaller ones are off by at most 4.
#if defined(OCTAVO_AVX2)
constexpr int kFp8One = 32;
constexpr uint8_t stored_fp8(bool negative, int64_t size) {
  constexpr int eight = 8 * 512;
  const int64_t eights = (size + eight / 2 - 1 + size / eight % 2) / eight;  // ties go to even
  const int exponent = 60 - __builtin_clzll(eights | 8);
  return (negative ? -8 : 8) * (eights >> exponent) + exponent;
}
#else
constexpr int kFp8One = 64;
constexpr uint8_t stored_fp8(bool negative, int64_t size) {
  if (size <= 4 * 512) return 0xf0;  // shifts every bit out
  const int64_t whole = size < 8 * 512 ? 8 : size / 512;
  const int exponent = 60 - __builtin_clzll(whole);
  return exponent << 4 | negative << 3 | (whole >> exponent) % 8;
}
#endif
constexpr uint8_t kStoredZero = stored_fp8(false, 0);

// Reduces the lanes as a tree: the upper half onto the lower, until one is left.
template <class Fold>
OCTAVO_INLINE float fold_lanes(Floats x, Fold fold) {
#if defined(OCTAVO_AVX512)
  x = fold(x, (Floats)_mm512_shuffle_f32x4(x, x, 0x4e));
  x = fold(x, (Floats)_mm512_shuffle_f32x4(x, x, 0xb1));
  x = fold(x, (Floats)_mm512_permute_ps(x, 0x4e));
  return fold(x, (Floats)_mm512_permute_ps(x, 0xb1))[0];
#elif defined(OCTAVO_AVX2)
  x = fold(x, (Floats)_mm256_permute2f128_ps(x, x, 1));
  x = fold(x, (Floats)_mm256_permute_ps(x, 0x4e));
  return fold(x, (Floats)_mm256_permute_ps(x, 0xb1))[0];
#else
  x = fold(x, __builtin_shufflevector(x, x, 2, 3, 0, 1));
  return fold(x, __builtin_shufflevector(x, x, 1, 0, 3, 2))[0];
#endif
}
OCTAVO_INLINE float sum_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return a + b; });
}
OCTAVO_INLINE float max_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) { return max(a, b); });
}

// Swaps each even lane with the one after it.
OCTAVO_INLINE Floats swap_pairs(Floats x) {
#if defined(OCTAVO_AVX512)
  return _mm512_permute_ps(x, 0xb1);
#elif defined(OCTAVO_AVX2)
  return _mm256_permute_ps(x, 0xb1);
#else
  return __builtin_shufflevector(x, x, 1, 0, 3, 2);
#endif
}

// Takes the lanes in fours, and sums the first two of each four apart from the last two. Each lane
// gets the sum that it is a part of.
OCTAVO_INLINE Floats sum_alternate_pairs(Floats x) {
#if defined(OCTAVO_AVX512)
  x += _mm512_shuffle_f32x4(x, x, 0x4e);
  x += _mm512_shuffle_f32x4(x, x, 0xb1);
#elif defined(OCTAVO_AVX2)
  x += _mm256_permute2f128_ps(x, x, 1);
#endif
  return x + swap_pairs(x);
}

// 2^x for x < 128, within 2e-7. Exactly 1 at 0, exactly 0 at -infinity, and NaN at NaN.
OCTAVO_INLINE Floats exp2(Floats x) {
  auto near_zero = [](Floats part) {
    Floats power = fma(splat(0.00132186725f), part, splat(0.00967169794f));
    power = fma(power, part, splat(0.0555089295f));
    power = fma(power, part, splat(0.24022238f));
    power = fma(power, part, splat(0.693146856f));
    return fma(power, part, splat(1));
  };
#if defined(OCTAVO_AVX512)
  const Floats part = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_scalef_ps(near_zero(part), x - part);
#else
  x = max(splat(-127), x);
  const Floats shift = splat(0x1.8p23f), whole = x + shift;
  return (Floats)((Uints)near_zero(x - (whole - shift)) + ((Uints)whole << 23));
#endif
}

// factor × sigmoid(x). SiLU is times_sigmoid(x, x).
OCTAVO_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  return factor / (1 + exp2(min(x * -kLog2e, splat(126))));
}

// activation(x) × values. GELU is its tanh approximation, which is x × sigmoid of a cubic.
OCTAVO_INLINE Floats apply_gate(Gate gate, Floats x, Floats values) {
  switch (gate) {
    case Gate::silu:
      return times_sigmoid(x, x) * values;
    case Gate::gelu:
      return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f))) * values;
    case Gate::clamped_silu:  // the limit comes first, so that NaN stays NaN
      x = min(splat(7), x);
      return times_sigmoid(x, x * 1.702f) * (max(splat(-7), min(splat(7), values)) + 1);
    case Gate::sigmoid:
      return times_sigmoid(values, x);
    case Gate::relu:
      return max(Floats{}, x) * values;
    default:
      return x * values;
  }
}

// cap × tanh(x / cap), and exactly 0 at 0.
OCTAVO_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats power = exp2(min(splat(100), x * (2 * kLog2e / cap)));
  return (power - 1) / (power + 1) * cap;
}

// As sum_of_squares, for any number of floats with no padding after them.
OCTAVO_INLINE float sum_of_squares_unpadded(const float* x, int count) {
  Floats total = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats part = load_up_to(x + i, count - i);
    total = fma(part, part, total);
  }
  return sum_lanes(total);
}

// This function and the next two take `count` floats, a multiple of two vectors.
OCTAVO_INLINE float sum_of_squares(const float* x, int count) {
  Floats even = {}, odd = {};
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = fma(load(x + i), load(x + i), even);
    odd = fma(load(x + i + kLanes), load(x + i + kLanes), odd);
  }
  return sum_lanes(even + odd);
}

OCTAVO_INLINE float max_abs(const float* x, int count) {
  Floats largest = {};
  for (int i = 0; i < count; i += kLanes) largest = max(largest, abs(load(x + i)));
  return max_lanes(largest);
}

// Quantises x to int16, scaled so that `size` becomes `limit`. Returns the scale that undoes this.
OCTAVO_INLINE float to_int16(void* out, const float* x, int count, float size, float limit) {
  const float factor = size > 1e-30f ? limit / size : 0;
  for (int i = 0; i < count; i += 2 * kLanes)
    store((int16_t*)out + i, narrow(round_to_ints(load(x + i) * factor),
                                    round_to_ints(load(x + i + kLanes) * factor)));
  return size * (1 / limit);
}

OCTAVO_INLINE float* row_of(const Rows& rows, int row) {
  return rows.data + size_t(row) * rows.stride;
}

}  // namespace
}  // namespace octavo
