// The dot-product microkernel that the GEMM and both products of attention share.
//
// Layout: a 32-bit lane holds one float or a pair of int16. Each step broadcasts one lane from each
// of M rows and multiplies it into two vectors of columns.
//
// Order of summation: a sum runs over its steps in order and involves no other row, so M does not
// change a result. This is what makes the kernels built on it batch invariant.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

// Arithmetic on lanes of one float32.
struct FloatLanes {
  using Vector = Floats;
  using Lane = float;
  static constexpr int kPerLane = 1;
  static OCTAVO_INLINE Floats spread(const void* lane) { return splat(load<float>(lane)); }
  static OCTAVO_INLINE void add(Floats (&sums)[2], Floats lane, Floats first, Floats second) {
    sums[0] = fma(lane, first, sums[0]), sums[1] = fma(lane, second, sums[1]);
  }
  static OCTAVO_INLINE Floats total(Floats sum) { return sum; }
};

// Arithmetic on lanes of two int16, summed exactly in int32. Callers scale one operand by its L2
// norm, so that by Cauchy–Schwarz no sum overflows.
struct PairLanes {
  using Vector = Ints;
  using Lane = int32_t;
  static constexpr int kPerLane = 2;
  static OCTAVO_INLINE Ints spread(const void* lane) { return load<int32_t>(lane) + Ints{}; }
  static OCTAVO_INLINE void add(Ints (&sums)[2], Ints lane, Ints first, Ints second) {
    add_pairs(sums[0], sums[1], lane, first, second);
  }
  static OCTAVO_INLINE Floats total(Ints sum) { return to_floats(sum); }
};

// The accumulators of one register block: M rows by two vectors of columns.
template <class Lanes, int M>
struct Sums {
  using Vector = typename Lanes::Vector;
  Vector sums[M][2];

  OCTAVO_INLINE Sums() {
    OCTAVO_UNROLL
    for (int m = 0; m < M; ++m) sums[m][0] = sums[m][1] = Vector{};
  }

  // `stride` is the lanes between rows.
  OCTAVO_INLINE void add(const uint32_t* rows, int stride, Vector first, Vector second) {
    OCTAVO_UNROLL
    for (int m = 0; m < M; ++m)
      Lanes::add(sums[m], Lanes::spread(rows + m * stride), first, second);
  }

  OCTAVO_INLINE Floats total(int m, int half) const { return Lanes::total(sums[m][half]); }
};

// Passes a compile-time value to a generic lambda.
template <auto Value>
struct Constant {
  static constexpr auto value = Value;
};

// Calls body(Constant<rows>()), for 1 <= rows <= kRows.
template <int M = kRows, class Body>
OCTAVO_INLINE void with_rows(int rows, Body body) {
  if constexpr (M > 1)
    if (rows < M) return with_rows<M - 1>(rows, body);
  body(Constant<M>());
}

// The size of the next of the fewest, evenly sized register blocks that cover `rows`.
OCTAVO_INLINE int next_block(int rows) {
  return rows >= 3 * kRows ? kRows : ceil_div(rows, ceil_div(rows, kRows));
}

}  // namespace
}  // namespace octavo
