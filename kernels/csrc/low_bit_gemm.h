// The GEMM for low-bit weights. It has the arguments and the epilogue of gemm.h.
//
// Layout: low_bit.h describes the weight, and low_bit_input.h the input, which is int8.
//
// Order of summation: a block's products are summed exactly, as integers, and the blocks are added
// left to right in float32. No sum is split across threads or depends on the row count, so the GEMM
// is batch invariant.
#pragma once

#include "gemv.h"
#include "low_bit_input.h"

namespace octavo {
namespace {

constexpr int kLowBitRows = 128;  // in one task, so that their totals stay in L1
static_assert(kLowBitRows <= kMaxRows && kBlockRows <= kMaxRows);

constexpr int kLowBitAhead = kLanes < 16 ? 768 : kStreamAhead;  // the GEMV's prefetch distance

// Prefetches the k-th share of a block of each of the tiles, `at` bytes into them. The tiles' lines
// take turns, which on Zen 3 is up to a tenth faster than a burst from one tile after another. A
// section's first block also has the header.
template <class K, int Tiles>
OCTAVO_INLINE void prefetch_blocks(const uint8_t* const* tiles, int k, size_t at, int index) {
  constexpr int lines = ceil_div(K::kBlockSize + (K::kSuperBlocks ? 0 : K::kHeader), 64);
  if (K::kSuperBlocks && index == 0)
    for (int line = -K::kHeader; line < 0; line += 64) __builtin_prefetch(tiles[k] + at + line);
  OCTAVO_UNROLL
  for (int i = k * lines; i < (k + 1) * lines; ++i)
    __builtin_prefetch(tiles[i % Tiles] + at + i / Tiles * 64);
}

// Returns a block's codes as bytes: where they are if they have 8 bits, and else in `unpacked`.
template <class K>
OCTAVO_INLINE const Uints* unpack_block(const uint8_t* block, Uints table, Uints* unpacked) {
  if constexpr (K::kBits == 8) return (const Uints*)block;
  OCTAVO_UNROLL
  for (int unit = 0; unit < K::kUnits; ++unit)
    K::unpack(block + unit * K::kSize, table, unpacked + 8 * unit);
  return unpacked;
}

// Computes one tile of outputs for a range of rows. A block's weights are unpacked once, and
// every row passes over them.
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
    prefetch_blocks<K, 1>(&weights, 0, kMemoryPage, index);
    const Floats scales[] = {K::scales(header, index, 0), K::scales(header, index, 1)};
    const Floats offsets[] = {K::offsets(header, index, 0), K::offsets(header, index, 1)};
    Uints unpacked[8 * K::kUnits];
    const Uints* const bytes = unpack_block<K>(weights, table, unpacked);
    weights += K::kBlockSize;
    auto add_rows = [&](int first, auto count) __attribute__((always_inline)) {
      constexpr int M = decltype(count)::value;
      const InputBlock<K::kUnits>* const x = inputs + first;
      Ints sums[M][2];
      dot_quads<2 * K::kZero - 1, 4 * K::kUnits, K::kShortSums>(sums, x->values, sizeof *x, bytes);
      OCTAVO_UNROLL
      for (int row = 0; row < M; ++row) {
        const Floats scale = splat(x[row].scale), sum = splat(x[row].sum);
        OCTAVO_UNROLL
        for (int half = 0; half < 2; ++half) {
          Floats& total = totals[2 * (first + row) + half];
          const Floats start = K::kOffsets ? fma(offsets[half], sum, total) : total;
          total = fma(to_floats(sums[row][half]), scales[half] * scale, start);
        }
      }
    };
    constexpr int together = kQuadRows<K::kShortSums>;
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
    OCTAVO_UNROLL
    for (int k = 0; k < kStreams; ++k) {
      prefetch_blocks<K, kStreams>(weights, k, at + kLowBitAhead, index);
      Uints unpacked[8 * K::kUnits];
      const Uints* const bytes = unpack_block<K>(weights[k] + at, table, unpacked);
      Ints sums[1][2];
      dot_quads<2 * K::kZero - 1, 4 * K::kUnits, K::kShortSums>(sums, x->values, 0, bytes);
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
  const int size = round_up(ceil_div(*a.in.count, low_bit_blocks(a)), kQuadRows<kHasShortSums>);
  return {0, index * size, min(size, *a.in.count - index * size)};
}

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
