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
#include "gemv.h"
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

// Prefetches as many bytes as a section's `index`-th block has. The first also has the header.
template <class K>
OCTAVO_INLINE void prefetch_block(const uint8_t* from, int index) {
  constexpr int size = K::kBlockSize + (K::kSuperBlocks ? 0 : K::kHeader);
  if (K::kSuperBlocks && index == 0)
    for (int line = -K::kHeader; line < 0; line += 64) __builtin_prefetch(from + line);
  OCTAVO_UNROLL
  for (int line = 0; line < size; line += 64) __builtin_prefetch(from + line);
}

// Computes one tile of outputs for a range of rows. A block's weights are unpacked once, into
// registers, and every row passes over them.
template <class K>
void multiply_low_bit_tile(const Linear& a, int tile, int first_row, int rows, Task& task) {
  const LowBit& form = a.weight.low_bit;
  const int blocks = a.in.stride / K::kBlock, per_section = K::blocks_per_section(form);
  const size_t all_rows = rows_of(a);
  const Uints table = table_of(form);
  Floats* const totals = (Floats*)task.scratch;
  for (int i = 0; i < 2 * rows; ++i) totals[i] = Floats{};
  prefetch_outputs(a, tile, first_row, rows);
  __builtin_prefetch(scales_of(a.weight, tile));
  const uint8_t *weights = K::tile_of(a.weight, tile), *header = weights;
  const InputBlock<K::kUnits>* inputs = (const InputBlock<K::kUnits>*)a.staged + first_row;
  for (int block = 0, index = 0; block < blocks; ++block, ++index, inputs += all_rows) {
    if (index == per_section) index = 0;
    if (index == 0) header = weights, weights += K::kHeader;
    prefetch_block<K>(weights + kMemoryPage, index);
    const Floats scales[] = {K::scales(header, index, 0), K::scales(header, index, 1)};
    const Floats offsets[] = {K::offsets(header, index, 0), K::offsets(header, index, 1)};
    Uints bytes[8 * K::kUnits];
    OCTAVO_UNROLL
    for (int unit = 0; unit < K::kUnits; ++unit, weights += K::kSize)
      K::unpack(weights, table, bytes + 8 * unit);
    auto add_rows = [&](int first, auto count) __attribute__((always_inline)) {
      constexpr int M = decltype(count)::value;
      const InputBlock<K::kUnits>* const x = inputs + first;
      Ints sums[M][2];
      dot_quads<2 * K::kZero - 1, 4 * K::kUnits>(sums, x->values, sizeof *x, bytes);
      OCTAVO_UNROLL
      for (int i = 0; i < 2 * M; ++i) {
        const int row = i / 2, half = i % 2;
        Floats total = totals[2 * first + i];
        if constexpr (K::kOffsets) total = fma(offsets[half], splat(x[row].sum), total);
        totals[2 * first + i] = fma(to_floats(sums[row][half]), scales[half] * x[row].scale, total);
      }
    };
    constexpr int together = kQuadRows<2 * K::kZero - 1, 4 * K::kUnits>;
    int row = 0;
    for (; row + together <= rows; row += together) add_rows(row, Constant<together>());
    if constexpr (together > 1)
      for (; row < rows; ++row) add_rows(row, Constant<1>());
  }
  if (task.commit()) write_tile(a, tile, first_row, rows, totals);
}

// The GEMV path, which reads several tiles at once as gemv.h's does. Its sums are those above.
template <class K>
void multiply_low_bit_streams(const Linear& a, Task& task) {
  const LowBit& form = a.weight.low_bit;
  const int blocks = a.in.stride / K::kBlock, per_section = K::blocks_per_section(form);
  const Uints table = table_of(form);
  int tiles[kStreams];
  const uint8_t* weights[kStreams];
  for (int k = 0; k < kStreams; ++k) {
    tiles[k] = streamed_tile(a, task, k);
    weights[k] = K::tile_of(a.weight, tiles[k]);
    prefetch_outputs(a, tiles[k], 0, 1);
    __builtin_prefetch(scales_of(a.weight, tiles[k]));
  }
  Floats totals[kStreams][2] = {};
  const InputBlock<K::kUnits>* x = (const InputBlock<K::kUnits>*)a.staged;
  size_t header = 0, at = 0;  // in bytes from a tile's start
  for (int block = 0, index = 0; block < blocks; ++block, ++index, ++x, at += K::kBlockSize) {
    if (index == per_section) index = 0;
    if (index == 0) header = at, at += K::kHeader;
    for (int k = 0; k < kStreams; ++k) {
      prefetch_block<K>(weights[k] + at + kStreamAhead, index);
      Uints bytes[8 * K::kUnits];
      OCTAVO_UNROLL
      for (int unit = 0; unit < K::kUnits; ++unit)
        K::unpack(weights[k] + at + unit * K::kSize, table, bytes + 8 * unit);
      Ints sums[1][2];
      dot_quads<2 * K::kZero - 1, 4 * K::kUnits>(sums, x->values, 0, bytes);
      OCTAVO_UNROLL
      for (int half = 0; half < 2; ++half) {
        Floats& total = totals[k][half];
        if constexpr (K::kOffsets)
          total = fma(K::offsets(weights[k] + header, index, half), splat(x->sum), total);
        const Floats scales = K::scales(weights[k] + header, index, half) * x->scale;
        total = fma(to_floats(sums[0][half]), scales, total);
      }
    }
  }
  if (!task.commit()) return;
  for (int k = 0; k < kStreams; ++k) write_tile(a, tiles[k], 0, 1, totals[k]);
}

inline int low_bit_blocks(const Linear& a) {
  if (a.routing.experts) return max_blocks(a.routing, rows_of(a));
  return ceil_div(*a.in.count, kLowBitRows);
}

inline Block low_bit_block(const Linear& a, int index) {
  if (a.routing.experts) return find_block(a.routing, rows_of(a), index);
  const int size = ceil_div(*a.in.count, low_bit_blocks(a));
  return {0, index * size, min(size, *a.in.count - index * size)};
}

constexpr Kernel<Linear> kLowBitInput = {
    [](const Linear& a) { return ceil_div(rows_of(a), kRowsPerTask); },
    [](const Linear& a, Task& task) {
      const int end = min(rows_of(a), (task.index + 1) * kRowsPerTask);
      for (int row = task.index * kRowsPerTask; row < end; ++row)
        a.weight.low_bit.group == kUnit ? quantize_input_row<1>(a, row)
                                        : quantize_input_row<2>(a, row);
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
      with_kind(a.weight.low_bit, [&](auto kind) {
        if (is_streamed(a)) return multiply_low_bit_streams<decltype(kind)>(a, task);
        multiply_low_bit_tile<decltype(kind)>(a, tile, block.first, block.rows, task);
      });
    },
    [](const Linear&) { return 2 * kMaxRows * sizeof(Floats); },
    true,
};

}  // namespace
}  // namespace octavo
