// Quantises the input of a low-bit GEMM to int8, with a scale for each row and block.
//
// Layout: [block][row] of InputBlock. A block is 32 or 16 inputs, by the weight's Kind.
//
// A block's largest magnitude becomes 127, unless that could overflow byte_dot.h's int16 sums. Each
// of those covers a "half block": inputs 0, 1, 4, 5 and so on, or the others. The largest then
// becomes a smaller integer, which the norms of the half blocks prove safe for every output.
//
// Order of summation: the only sums are over one block, lane by lane and then across the lanes.
#pragma once

#include "gemm.h"
#include "low_bit.h"

namespace octavo {
namespace {

// One block of one row of the input. dot_quads reads `correction` right after `values`.
template <int Units>
struct InputBlock {
  int8_t values[Units * kUnit];
  uint32_t correction;  // takes out what the weights' kZero adds to a sum of products
  float scale, sum;     // the second is of the dequantised values, and multiplies an offset
};
static_assert(offsetof(InputBlock<1>, correction) == sizeof InputBlock<1>::values);

// Each pass runs over this many blocks before the next pass begins, so that their latencies
// overlap.
constexpr int kBlocksPerPass = 24;
constexpr float kMinLargest = 1e-15f;  // its square is still a normal float

// The L2 norm that half a block of inputs may be scaled to. By Cauchy–Schwarz, its product with any
// half block of the matrix then fits int16. Rounding 16 inputs adds at most 2 to their norm.
inline float input_norm(const LowBit& form) {
  return (INT16_MAX - 1) / __builtin_sqrtf(max(*form.max_squares, 1)) - 2;
}

// The square of the smallest value that may be scaled to 127, for a block's sums to fit int16.
template <class K>
OCTAVO_INLINE float squared_limit(const float* x, float norm) {
  Floats squares = {}, pairs = {};
  for (int i = 0; i < K::kBlock; i += kLanes) {
    const Floats part = load(x + i);
    squares = fma(part, part, squares);
    // vpmaddubsw saturates. With weights up to 255, a rounded pair may add up to 128 at most.
    if constexpr (K::kZero == 128) pairs = max(pairs, abs(part + swap_pairs(part)));
  }
  return max_lanes(max(sum_alternate_pairs(squares) * (127 * 127 / (norm * norm)), pairs * pairs));
}

// Rounds one block, times `factor`. `scale` undoes that factor.
template <class K>
OCTAVO_INLINE void write_block(InputBlock<K::kUnits>& out, const float* x, float factor,
                               float scale) {
  constexpr int zero = K::kZero == 128 && kQuadsAreSigned && !K::kShortSums ? 0 : K::kZero;
  int32_t rounded[K::kBlock];
  Floats sums = {};  // NaN if the block holds NaN or infinity
  for (int i = 0; i < K::kBlock; i += kLanes) {
    const Ints part = round_to_ints(load(x + i) * factor);
    store(rounded + i, part);
    sums += fma(load(x + i), Floats{}, to_floats(part));
  }
  for (int i = 0; i < K::kBlock; ++i) out.values[i] = rounded[i];
  sums = sum_alternate_pairs(sums);
  const float sum = sums[0] + sums[2];
  const Uints parts = (Uints)round_to_ints(sums) * -zero;
  out.correction = K::kShortSums ? (parts[0] & 0xffff) | parts[2] << 16 : parts[0] + parts[2];
  out.scale = scale + sum * 0, out.sum = scale * sum;
}

// Quantises `count` consecutive blocks of one row, into places that are `stride` apart.
template <class K>
void quantize_blocks(InputBlock<K::kUnits>* out, size_t stride, const float* x, int count,
                     float norm) {
  float largest[kBlocksPerPass], limits[kBlocksPerPass];
  for (int i = 0; i < count; ++i) {
    largest[i] = max(kMinLargest, max_abs(x + i * K::kBlock, K::kBlock));
    if constexpr (K::kLimitsInputs) limits[i] = squared_limit<K>(x + i * K::kBlock, norm);
  }
  float factors[kBlocksPerPass], scales[kBlocksPerPass];
  for (int i = 0; i < count; ++i) {
    float level = 127;
    if constexpr (K::kLimitsInputs)
      level = __builtin_floorf(level * min(1.f, largest[i] / __builtin_sqrtf(limits[i])));
    factors[i] = level / largest[i], scales[i] = largest[i] / level;
  }
  for (int i = 0; i < count; ++i)
    write_block<K>(out[i * stride], x + i * K::kBlock, factors[i], scales[i]);
}

template <class K>
void quantize_input_row(const Linear& a, int row) {
  constexpr int each = kBlocksPerPass * K::kBlock;
  const LowBit& form = a.weight.low_bit;
  const int pair = target_of(a, row), expert = a.routing.experts ? a.routing.expert_ids[pair] : 0;
  const size_t rows = rows_of(a);
  const float norm = K::kLimitsInputs ? input_norm(form) : 0;
  const float* const source = row_of(a.in, pair / a.pairs_per_row);
  InputBlock<K::kUnits>* out = (InputBlock<K::kUnits>*)a.staged + row;
  for (int first = 0; first < a.in.stride; first += each, out += kBlocksPerPass * rows) {
    const int count = min(each, a.in.stride - first);
    float gathered[each];
    if (form.order) {
      const int32_t* const order = form.order + size_t(expert) * a.in.stride + first;
      for (int i = 0; i < count; ++i) gathered[i] = source[order[i]];
    }
    quantize_blocks<K>(out, rows, form.order ? gathered : source + first, count / K::kBlock, norm);
  }
}

constexpr Kernel<Linear> kLowBitInput = {
    [](const Linear& a) { return ceil_div(rows_of(a), kRowsPerTask); },
    [](const Linear& a, Task& task) {
      const int end = min(rows_of(a), (task.index + 1) * kRowsPerTask);
      with_kind(a.weight.low_bit, [&](auto kind) {
        for (int row = task.index * kRowsPerTask; row < end; ++row)
          quantize_input_row<decltype(kind)>(a, row);
      });
    },
};

}  // namespace
}  // namespace octavo
