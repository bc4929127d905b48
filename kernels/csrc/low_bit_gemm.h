// The GEMM for low-bit weights. It has the arguments and the epilogue of gemm.h.
//
// Layout: low_bit.h describes the weight. kLowBitInput first quantises the input to int8, with a
// scale for each row and block, and stores it as [block][row]. A block is 32 inputs, or 16 if the
// weight's groups are that small.
//
// Order of summation: a block's products are summed exactly, in int32, and the blocks are added
// left to right in float32. No sum is split across threads or depends on the row count, so the GEMM
// is batch invariant.
#pragma once

#include "byte_dot.h"
#include "linear.h"
#include "low_bit.h"

namespace octavo {
namespace {

constexpr int kLowBitRows = 64;  // in one task, so that their totals stay in L1
static_assert(kLowBitRows <= kMaxRows && kBlockRows <= kMaxRows);

// One block of one row of the input. dot_quads reads `correction` right after `values`.
template <int Units>
struct InputBlock {
  int8_t values[Units * kUnit];
  int32_t correction;  // takes out what the weights' kZero adds to a sum of products
  float scale, sum;    // the second is of the dequantised values, and multiplies an offset
};
static_assert(offsetof(InputBlock<1>, correction) == sizeof InputBlock<1>::values);

// Calls body(Constant<units in a block>()).
template <class Body>
OCTAVO_INLINE void with_block(const LowBit& form, Body body) {
  form.group == kUnit ? body(Constant<1>()) : body(Constant<2>());
}

template <int Units>
void quantize_input_row(const Linear& a, int row) {
  constexpr int size = Units * kUnit;
  const LowBit& form = a.weight.low_bit;
  const int pair = target_of(a, row), rows = rows_of(a);
  const int zero = !form.table && form.bits < 8 ? 1 << (form.bits - 1) : kQuadsAreSigned ? 0 : 128;
  const float* const source = row_of(a.in, pair / a.pairs_per_row);
  const int expert = a.routing.experts ? a.routing.expert_ids[pair] : 0;
  InputBlock<Units>* out = (InputBlock<Units>*)a.staged + row;
  for (int first = 0; first < a.in.stride; first += size, out += rows) {
    float gathered[size];
    const float* x = source + first;
    if (form.order) {
      const int32_t* const order = form.order + size_t(expert) * a.in.stride + first;
      for (int i = 0; i < size; ++i) gathered[i] = source[order[i]];
      x = gathered;
    }
    const float largest = max_abs(x, size), factor = largest > 1e-30f ? 127 / largest : 0;
    Floats sums = {};  // NaN if the block holds NaN or infinity
    for (int i = 0; i < size; i += kLanes) {
      const Ints rounded = round_to_ints(load(x + i) * factor);
      store_bytes(out->values + i, rounded);
      sums += fma(load(x + i), Floats{}, to_floats(rounded));
    }
    const float sum = sum_lanes(sums);
    out->correction = sum == sum ? -zero * int(sum) : 0;
    out->scale = largest * (1.f / 127) + sum * 0, out->sum = out->scale * sum;
  }
}

// Computes one tile of outputs for a range of rows. A block's weights are unpacked once, into
// registers, and every row passes over them.
template <class C, int Units, bool Offsets>
void multiply_low_bit_tile(const Linear& a, int tile, int first_row, int rows, Task& task) {
  const LowBit& form = a.weight.low_bit;
  const int blocks = a.in.stride / (Units * kUnit), per_group = form.group / (Units * kUnit);
  const size_t all_rows = rows_of(a);
  const Uints table = table_of(form);
  Floats* const totals = (Floats*)task.scratch;
  for (int i = 0; i < 2 * rows; ++i) totals[i] = Floats{};
  prefetch_outputs(a, tile, first_row, rows);
  __builtin_prefetch(scales_of(a.weight, tile));
  const uint8_t* weights = low_bit_tile(a.weight, tile);
  const InputBlock<Units>* inputs = (const InputBlock<Units>*)a.staged + first_row;
  Floats scales[2] = {}, offsets[2] = {};
  for (int block = 0, left = 0; block < blocks; ++block, --left, inputs += all_rows) {
    OCTAVO_UNROLL
    for (int at = 0; at < Units * C::kSize + kScaleBytes * (1 + Offsets); at += 64)
      __builtin_prefetch(weights + kMemoryPage + at);
    if (!left) {
      for (int half = 0; half < 2; ++half) {
        scales[half] = widen_float16(weights + half * kScaleBytes / 2);
        if (Offsets) offsets[half] = widen_float16(weights + kScaleBytes + half * kScaleBytes / 2);
      }
      weights += kScaleBytes * (1 + Offsets), left = per_group;
    }
    Uints bytes[8 * Units];
    OCTAVO_UNROLL
    for (int unit = 0; unit < Units; ++unit, weights += C::kSize)
      C::unpack(weights, table, bytes + 8 * unit);
    auto add_rows = [&](int first, auto count) __attribute__((always_inline)) {
      constexpr int M = decltype(count)::value;
      const InputBlock<Units>* const x = inputs + first;
      Ints sums[M][2];
      dot_quads<2 * C::kZero - 1, 4 * Units>(sums, x->values, sizeof *x, bytes);
      OCTAVO_UNROLL
      for (int i = 0; i < 2 * M; ++i) {
        const int row = i / 2, half = i % 2;
        Floats total = totals[2 * first + i];
        if constexpr (Offsets) total = fma(offsets[half], splat(x[row].sum), total);
        totals[2 * first + i] = fma(to_floats(sums[row][half]), scales[half] * x[row].scale, total);
      }
    };
    constexpr int together = kQuadRows<2 * C::kZero - 1, 4 * Units>;
    int row = 0;
    for (; row + together <= rows; row += together) add_rows(row, Constant<together>());
    if constexpr (together > 1)
      for (; row < rows; ++row) add_rows(row, Constant<1>());
  }
  if (task.commit()) write_tile(a, tile, first_row, rows, totals);
}

// The GEMV path, which reads several tiles at once as gemv.h's does. Its sums are those above.
template <class C, int Units, bool Offsets>
void multiply_low_bit_streams(const Linear& a, Task& task) {
  constexpr int header = kScaleBytes * (1 + Offsets), size = Units * C::kSize;
  const LowBit& form = a.weight.low_bit;
  const int blocks = a.in.stride / (Units * kUnit), per_group = form.group / (Units * kUnit);
  const Uints table = table_of(form);
  int tiles[kStreams];
  const uint8_t* weights[kStreams];
  for (int k = 0; k < kStreams; ++k) {
    tiles[k] = streamed_tile(a, task, k);
    weights[k] = low_bit_tile(a.weight, tiles[k]);
    prefetch_outputs(a, tiles[k], 0, 1);
    __builtin_prefetch(scales_of(a.weight, tiles[k]));
  }
  Floats totals[kStreams][2] = {};
  const InputBlock<Units>* x = (const InputBlock<Units>*)a.staged;
  size_t group = 0, at = 0;  // in bytes from a tile's start
  for (int block = 0, left = 0; block < blocks; ++block, --left, ++x, at += size) {
    if (!left) group = at, at += header, left = per_group;
    for (int k = 0; k < kStreams; ++k) {
      OCTAVO_UNROLL
      for (int line = 0; line < size + header; line += 64)
        __builtin_prefetch(weights[k] + at + kStreamAhead + line);
      Uints bytes[8 * Units];
      OCTAVO_UNROLL
      for (int unit = 0; unit < Units; ++unit)
        C::unpack(weights[k] + at + unit * C::kSize, table, bytes + 8 * unit);
      Ints sums[1][2];
      dot_quads<2 * C::kZero - 1, 4 * Units>(sums, x->values, 0, bytes);
      OCTAVO_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint8_t* const scales = weights[k] + group + half * kScaleBytes / 2;
        Floats total = totals[k][half];
        if constexpr (Offsets)
          total = fma(widen_float16(scales + kScaleBytes), splat(x->sum), total);
        totals[k][half] = fma(to_floats(sums[0][half]), widen_float16(scales) * x->scale, total);
      }
    }
  }
  if (!task.commit()) return;
  for (int k = 0; k < kStreams; ++k) write_tile(a, tiles[k], 0, 1, totals[k]);
}

inline int low_bit_blocks(const Linear& a) {
  return a.routing.experts ? blocks_of(a) : ceil_div(*a.in.count, kLowBitRows);
}

inline Block low_bit_block(const Linear& a, int index) {
  if (a.routing.experts) return block_of(a, index);
  const int size = ceil_div(*a.in.count, low_bit_blocks(a));
  return {0, index * size, min(size, *a.in.count - index * size)};
}

constexpr Kernel<Linear> kLowBitInput = {
    [](const Linear& a) { return ceil_div(rows_of(a), kRowsPerTask); },
    [](const Linear& a, Task& task) {
      const int end = min(rows_of(a), (task.index + 1) * kRowsPerTask);
      with_block(a.weight.low_bit, [&](auto units) {
        for (int row = task.index * kRowsPerTask; row < end; ++row)
          quantize_input_row<decltype(units)::value>(a, row);
      });
    },
};

constexpr Kernel<Linear> kLowBitGemm = {
    [](const Linear& a) {
      const int tiles = tiles_of(a.weight);
      return is_streamed(a) ? ceil_div(tiles, kStreams) : low_bit_blocks(a) * tiles;
    },
    [](const Linear& a, Task& task) {
      const int tiles = tiles_of(a.weight);
      const Block block = low_bit_block(a, task.index / tiles);
      if (block.rows <= 0) return void(task.commit());
      const int tile = block.expert * tiles + task.index % tiles;
      const LowBit& form = a.weight.low_bit;
      with_codes(form, [&](auto c) {
        with_block(form, [&](auto units) {
          constexpr int U = decltype(units)::value;
          if (is_streamed(a))
            return form.has_offsets ? multiply_low_bit_streams<decltype(c), U, true>(a, task)
                                    : multiply_low_bit_streams<decltype(c), U, false>(a, task);
          const auto multiply = form.has_offsets ? multiply_low_bit_tile<decltype(c), U, true>
                                                 : multiply_low_bit_tile<decltype(c), U, false>;
          multiply(a, tile, block.first, block.rows, task);
        });
      });
    },
    [](const Linear&) { return 2 * kMaxRows * sizeof(Floats); },
    true,
};

}  // namespace
}  // namespace octavo
