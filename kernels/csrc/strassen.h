// The GEMM for many rows of FP8 or int8 weights, by one level of Strassen's algorithm: seven
// products of half-sized matrices take the place of eight.
//
// A task takes two tiles. For one group of inputs, it cuts the matrices in four:
//
//   [ c11 c12 ]   [ a11 a12 ]   [ b11 b12 ]    a: even rows above odd ones, by halves of the group
//   [ c21 c22 ] = [ a21 a22 ] × [ b21 b22 ]    b: halves of the group, by tiles
//
//   m1 = (a11 + a22)(b11 + b22)    m5 = (a11 + a12) b22           c11 = m1 + m4 - m5 + m7
//   m2 = (a21 + a22) b11           m6 = (a21 - a11)(b11 + b12)    c12 = m3 + m5
//   m3 = a11 (b12 - b22)           m7 = (a12 - a22)(b21 + b22)    c21 = m2 + m4
//   m4 = a22 (b21 - b11)                                          c22 = m1 - m2 + m3 + m6
//
// Layout: the input is staged as [group][pair of rows][product][lane], with the left factor of each
// product, and then the scales as [group][row]. A task puts the right factors in its scratch.
//
// Order of summation: the factors fit int16, and int32 sums are exact even if they wrap around on
// the way. So a group's sums are those of gemm.h, bit for bit, and are then added as it adds them.
#pragma once

#include "gemm.h"

namespace octavo {
namespace {

// The sum of two widened FP8 weights fits an int16 only with AVX2's kFp8One.
constexpr bool kHasStrassen = 2 * 448 * kFp8One <= INT16_MAX;
constexpr int kMinStrassenRows = 36;    // fewer do not repay the sums of the weights
constexpr int kHalfSteps = kGroup / 4;  // in half of a whole group

enum Product { m1, m2, m3, m4, m5, m6, m7, kProducts };

// Of one pair of rows and one group.
struct LeftFactors {
  uint32_t lanes[kProducts][kHalfSteps];
};

struct StrassenScratch {
  Shorts right_factors[kProducts][kHalfSteps][2];
  Uints products[kProducts][kRows][2];  // of one block of pairs of rows
  // [tile][row][2]. The padding avoids 4K aliasing between the two tiles.
  Floats totals[2][2 * kMaxRows + 32];
};

inline bool uses_strassen(const Linear& a) {
  return kHasStrassen && a.weight.scales && !a.routing.experts && *a.in.count >= kMinStrassenRows;
}

inline int row_pairs(const Linear& a) { return ceil_div(*a.in.count, 2); }

inline LeftFactors* left_factors(const Linear& a, int group) {
  return (LeftFactors*)a.staged + size_t(group) * row_pairs(a);
}
inline float* pair_scales(const Linear& a, int group) {
  return (float*)left_factors(a, groups_of(a)) + size_t(group) * 2 * row_pairs(a);
}

// Stages an even row and the row after it. A last row with no partner is paired with itself.
inline void stage_row_pair(const Linear& a, int row) {
  for (int group = 0; group < groups_of(a); ++group) {
    const int count = min(kGroup, a.in.stride - group * kGroup), half = count / 2;
    int16_t values[2][kGroup];
    for (int odd = 0; odd < 2; ++odd) {
      const float* const x = row_of(a.in, min(row + odd, *a.in.count - 1)) + group * kGroup;
      const float scale = pair_scales(a, group)[row + odd] = stage_group(values[odd], x, count);
      // A row with NaN or infinity gives NaN by its scale alone. Its values could overflow a
      // factor, and so spoil its partner's result.
      if (!__builtin_isfinite(scale)) memset(values[odd], 0, sizeof values[odd]);
    }
    LeftFactors& out = left_factors(a, group)[row / 2];
    for (int i = 0; i < half; i += 2 * kLanes) {
      const Shorts a11 = load<Shorts>(values[0] + i), a12 = load<Shorts>(values[0] + half + i);
      const Shorts a21 = load<Shorts>(values[1] + i), a22 = load<Shorts>(values[1] + half + i);
      auto put = [&](Product product, Shorts factor) { store(out.lanes[product] + i / 2, factor); };
      put(m1, a11 + a22), put(m2, a21 + a22), put(m3, a11), put(m4, a22);
      put(m5, a11 + a12), put(m6, a21 - a11), put(m7, a12 - a22);
    }
  }
}

// Widens one group of two tiles' weights, and makes the right factors of them.
template <Format F>
__attribute__((noinline)) void make_right_factors(StrassenScratch& out,
                                                  const uint8_t* const tiles[2], int half_steps) {
  for (int step = 0; step < half_steps; ++step) {
    Ints b[2][2][2];  // [half of the group][tile][vector]
    OCTAVO_UNROLL
    for (int i = 0; i < 4; ++i)
      Step<F>::widen(tiles[i % 2] + (i / 2 * half_steps + step) * Step<F>::kSize,
                     b[i / 2][i % 2][0], b[i / 2][i % 2][1]);
    OCTAVO_UNROLL
    for (int v = 0; v < 2; ++v) {
      const Shorts b11 = (Shorts)b[0][0][v], b12 = (Shorts)b[0][1][v];
      const Shorts b21 = (Shorts)b[1][0][v], b22 = (Shorts)b[1][1][v];
      auto put = [&](Product product, Shorts factor) {
        out.right_factors[product][step][v] = factor;
      };
      put(m1, b11 + b22), put(m2, b11), put(m3, b12 - b22), put(m4, b21 - b11);
      put(m5, b22), put(m6, b11 + b12), put(m7, b21 + b22);
    }
  }
}

// One block of pairs of rows, and one group of inputs.
struct PairWork {
  StrassenScratch& scratch;
  int half_steps, row;  // the second counts from the task's first row
  const LeftFactors* left;
  const float *row_scales, *weight_scales[2];  // the second only of a grouped weight
};

// Computes the seven products for M pairs of rows, and prefetches the pairs after them.
template <int M>
__attribute__((noinline)) void multiply_factors(StrassenScratch& scratch, const LeftFactors* left,
                                                int half_steps) {
  constexpr int stride = sizeof(LeftFactors) / 4, burst = 8;
  const uint32_t* next_rows = (const uint32_t*)(left + M);
  // With a copy of the loop for each product, gcc 12 spills the sums.
  _Pragma("GCC unroll 1") for (int product = 0; product < kProducts; ++product) {
    Sums<PairLanes, M> sums;
    const uint32_t *lanes = left->lanes[product], *const end = lanes + half_steps;
    const Ints* right = (const Ints*)scratch.right_factors[product];
    do {
      OCTAVO_UNROLL
      for (int lane = 0; lane < M * burst; lane += 16) __builtin_prefetch(next_rows + lane);
      next_rows += M * burst;
      OCTAVO_UNROLL
      for (int step = 0; step < burst; ++step, right += 2)
        sums.add(lanes++, stride, right[0], right[1]);
    } while (lanes < end);
    OCTAVO_UNROLL
    for (int i = 0; i < 2 * M; ++i)
      scratch.products[product][i / 2][i % 2] = (Uints)sums.sums[i / 2][i % 2];
  }
}

// Turns a block's products into its sums for the group, and adds those to its totals.
template <bool Grouped>
__attribute__((noinline)) void add_products(const PairWork& work, int pairs) {
  // Copied out, or they would be read again after each store.
  StrassenScratch& scratch = work.scratch;
  const float* const row_scales = work.row_scales;
  for (int pair = 0, row = work.row; pair < pairs; ++pair, row += 2) {
    const Floats scales[2] = {splat(row_scales[row]), splat(row_scales[row + 1])};
    OCTAVO_UNROLL
    for (int v = 0; v < 2; ++v) {
      Uints m[kProducts];
      OCTAVO_UNROLL
      for (int i = 0; i < kProducts; ++i) m[i] = scratch.products[i][pair][v];
      auto add = [&](int odd, int tile, Uints sum) __attribute__((always_inline)) {
        Floats value = to_floats((Ints)sum), &total = scratch.totals[tile][2 * (row + odd) + v];
        if constexpr (Grouped) value *= load(work.weight_scales[tile] + v * kLanes);
        total = fma(value, scales[odd], total);
      };
      add(0, 0, m[m1] + m[m4] - m[m5] + m[m7]);
      add(0, 1, m[m3] + m[m5]);
      add(1, 0, m[m2] + m[m4]);
      add(1, 1, m[m1] - m[m2] + m[m3] + m[m6]);
    }
  }
}

// Computes two tiles of outputs for a range of rows that starts at an even one. A last tile with no
// partner is paired with itself.
template <Format F>
void multiply_tile_pair(const Linear& a, int first_tile, int first_row, int rows, Task& task) {
  constexpr int full = 2 * kHalfSteps, group_bytes = full * Step<F>::kSize;
  const Weight& weight = a.weight;
  const int tiles[2] = {first_tile, min(first_tile + 1, tiles_of(weight) - 1)};
  const int pairs = ceil_div(rows, 2), steps = steps_of<F>(weight), groups = groups_of(a);
  const int fetch_bytes = ceil_div(group_bytes, ceil_div(pairs, kRows));  // beside each block
  StrassenScratch& scratch = *(StrassenScratch*)task.scratch;
  for (Floats* totals : scratch.totals) memset(totals, 0, 4 * pairs * sizeof(Floats));
  for (int group = 0; group < groups; ++group) {
    PairWork work = {scratch, min(full, steps - group * full) / 2, 0,
                     left_factors(a, group) + first_row / 2, pair_scales(a, group) + first_row};
    const uint8_t *weights[2], *next_weights[2];
    for (int k = 0; k < 2; ++k) {
      weights[k] = tile_of<F>(weight, tiles[k]) + group * group_bytes;
      next_weights[k] =
          group + 1 < groups ? weights[k] + group_bytes : tile_of<F>(weight, tiles[k] + 2);
      if (weight.grouped) work.weight_scales[k] = scales_of(weight, tiles[k], group);
    }
    make_right_factors<F>(scratch, weights, work.half_steps);
    for (int pair = 0, block, fetched = 0; pair < pairs; pair += block) {
      block = next_block(pairs - pair);
      for (const int end = min(group_bytes, fetched + fetch_bytes); fetched < end; fetched += 64)
        for (const uint8_t* next : next_weights) __builtin_prefetch(next + fetched, 0, 2);
      if (group + 1 == groups)
        for (int tile : tiles)
          prefetch_outputs(a, tile, first_row + work.row, min(2 * block, rows - work.row));
      with_rows(block, [&](auto m) {
        multiply_factors<decltype(m)::value>(scratch, work.left, work.half_steps);
      });
      weight.grouped ? add_products<true>(work, block) : add_products<false>(work, block);
      work.left += block, work.row += 2 * block;
    }
  }
  if (!task.commit()) return;
  for (int k = 0; k < 2; ++k) write_tile(a, tiles[k], first_row, rows, scratch.totals[k]);
}

}  // namespace
}  // namespace octavo
