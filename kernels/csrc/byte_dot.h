// The dot-product microkernel of the low-bit GEMM, on 8-bit operands. It has a path for each kind
// of instruction: VNNI, Arm's sdot, x86's vpmaddubsw, and pairs of int16 where there is none of
// those.
//
// Layout: a 32-bit lane holds four bytes, a "quad". Each step broadcasts one quad from each of M
// rows and multiplies it into two vectors of columns.
//
// Order of summation: every sum is an exact integer, so neither M nor the path changes a result.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

// Whether `dot_quads` can sum in int16. On x86 without VNNI, that halves its instructions.
#if (defined(OCTAVO_AVX512) || defined(OCTAVO_AVX2)) && !defined(OCTAVO_VNNI)
#define OCTAVO_SHORT_SUMS
constexpr bool kHasShortSums = true;
#else
constexpr bool kHasShortSums = false;
#endif

// How many rows `dot_quads` should be given at once. VNNI and sdot need several to hide their
// latency, and x86 to share the loads of weights that do not fit its registers.
template <bool Short>
#if defined(OCTAVO_VNNI) || defined(OCTAVO_DOTPROD) || defined(OCTAVO_AVX2)
constexpr int kQuadRows = 4;
#else
constexpr int kQuadRows = Short ? 4 : 1;
#endif

// Whether `dot_quads` takes 128 off weights whose `Max` is 255, unless `Short`. Arm's sdot
// multiplies only signed bytes, and AVX2 would saturate on such large unsigned ones.
#if defined(OCTAVO_DOTPROD) || defined(OCTAVO_AVX2)
constexpr bool kQuadsAreSigned = true;
#else
constexpr bool kQuadsAreSigned = false;
#endif

// Dot products of bytes, for M rows of x that are `stride` bytes apart. A row is `Steps` quads of
// four signed bytes, and then the int32 that its sums start from. Each step multiplies a quad by
// the four unsigned bytes in each lane of w[2 × step + half], and adds the products to that row's
// sums[half]. No unsigned byte is above `Max`, and no signed one is -128.
//
// With `Short`, a lane has two int16 sums until the end: one of the first two bytes of each quad,
// and one of the last two. They start from the two halves of that int32, and may wrap around on the
// way. The caller must see to it that they end within int16, and that each pair of products fits
// it.
template <int Max, int Steps, bool Short, int M>
OCTAVO_INLINE void dot_quads(Ints (&sums)[M][2], const int8_t* x, int stride, const Uints* w) {
  auto quad = [=](int step, int row) {
    return load<int32_t>(x + row * stride + 4 * step) + Ints{};
  };
#if defined(OCTAVO_SHORT_SUMS)
  const Ints ones = 0x10001 + Ints{};
  if constexpr (Short) {
    OCTAVO_UNROLL
    for (int step = 0; step < Steps; ++step) {
      const Uints first = w[2 * step], second = w[2 * step + 1];
      OCTAVO_UNROLL
      for (int row = 0; row < M; ++row) {
        Ints s, t, bytes = quad(step, row), product;
        if (step == 0) {
          asm volatile(
              "vpmaddubsw %2, %3, %0; vpmaddubsw %2, %4, %1; vpaddw %5, %0, %0; vpaddw %5, %1, %1"
              : "=&v"(s), "=&v"(t)
              : "v"(bytes), "v"(first), "v"(second), "v"(quad(Steps, row)));
        } else {
          s = sums[row][0], t = sums[row][1];
          asm volatile(
              "vpmaddubsw %2, %4, %3; vpmaddubsw %2, %5, %2; vpaddw %3, %0, %0; vpaddw %2, %1, %1"
              : "+v"(s), "+v"(t), "+&v"(bytes), "=&v"(product)
              : "v"(first), "v"(second));
        }
        sums[row][0] = s, sums[row][1] = t;
      }
    }
    OCTAVO_UNROLL
    for (int i = 0; i < 2 * M; ++i) {
      Ints pairs = sums[i / 2][i % 2];
      asm volatile("vpmaddwd %1, %0, %0" : "+v"(pairs) : "v"(ones));
      sums[i / 2][i % 2] = pairs;
    }
    return;
  }
#endif
  OCTAVO_UNROLL
  for (int row = 0; row < M; ++row) sums[row][0] = sums[row][1] = quad(Steps, row);
#if defined(OCTAVO_VNNI)
  OCTAVO_UNROLL
  for (int step = 0; step < Steps; ++step) {
    OCTAVO_UNROLL
    for (int row = 0; row < M; ++row) {
      Ints s = sums[row][0], t = sums[row][1];
      asm volatile("vpdpbusd %2, %3, %0; vpdpbusd %2, %4, %1"
                   : "+&v"(s), "+&v"(t)
                   : "v"(quad(step, row)), "v"(w[2 * step]), "v"(w[2 * step + 1]));
      sums[row][0] = s, sums[row][1] = t;
    }
  }
#elif defined(OCTAVO_DOTPROD)
  // One load brings four steps' quads, and each sdot picks its own by lane.
  static_assert(Steps % 4 == 0);
  OCTAVO_UNROLL
  for (int step = 0; step < Steps; step += 4) {
    OCTAVO_UNROLL
    for (int i = 0; i < 2 * M; ++i) {
      auto weights = [&](int lane) {
        return (int8x16_t)(w[2 * (step + lane) + i % 2] ^ (Max > 127 ? 0x80808080 : 0));
      };
      const int8x16_t quads = vld1q_s8(x + i / 2 * stride + 4 * step);
      Ints& sum = sums[i / 2][i % 2];
      sum = vdotq_laneq_s32(sum, weights(0), quads, 0);
      sum = vdotq_laneq_s32(sum, weights(1), quads, 1);
      sum = vdotq_laneq_s32(sum, weights(2), quads, 2);
      sum = vdotq_laneq_s32(sum, weights(3), quads, 3);
    }
  }
#elif defined(OCTAVO_AVX2)
  // The weight's sign moves to x, and its magnitude is the unsigned operand.
  OCTAVO_UNROLL
  for (int i = 0; i < 2 * Steps; ++i) {
    const __m256i weight = (__m256i)(w[i] ^ 0x80808080), magnitude = _mm256_abs_epi8(weight);
    OCTAVO_UNROLL
    for (int row = 0; row < M; ++row) {
      Ints sum = sums[row][i % 2], bytes = quad(i / 2, row);
      asm volatile(
          "vpsignb %2, %1, %1; vpmaddubsw %1, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
          : "+x"(sum), "+&x"(bytes)
          : "x"(weight), "x"(magnitude), "x"(ones));
      sums[row][i % 2] = sum;
    }
  }
#else
  OCTAVO_UNROLL
  for (int i = 0; i < M * Steps; ++i) {
    const int step = i / M, row = i % M;
    Ints &s = sums[row][0], &t = sums[row][1];
    const Ushorts both = (Ushorts)quad(step, row), a = (Ushorts)w[2 * step],
                  b = (Ushorts)w[2 * step + 1];
    add_pairs(s, t, (Ints)((Shorts)(both << 8) >> 8), (Ints)(a & 255), (Ints)(b & 255));
    add_pairs(s, t, (Ints)((Shorts)both >> 8), (Ints)(a >> 8), (Ints)(b >> 8));
  }
#endif
}

}  // namespace
}  // namespace octavo
