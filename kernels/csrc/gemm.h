// The plain GEMM of a linear layer: out = in × weightᵀ + bias. For a gated weight it also applies
// activation(gate) × up. With an MoE routing it is a grouped GEMM, whose rows are the (token,
// expert) pairs in order of expert. linear.h cuts it into tasks.
//
// Layout: weights.h describes the weight. stage_row first copies ("stages") the input as
// [group][row][lane], where a group is 128 inputs. For FP8 and int8 weights it also quantises the
// input to int16, with one scale for each row and group; those scales follow the last group.
//
// Order of summation: each group is summed on its own (exactly, in int32, for FP8 and int8
// weights), and the groups are added left to right in float32. A per-channel weight scale and the
// bias come last. No sum is split across threads or depends on the row count, so the GEMM is batch
// invariant.
#pragma once

#include "moe.h"
#include "rowwise.h"
#include "weights.h"

namespace octavo {
namespace {

// The L2 norm that a group of inputs is scaled to, so that no int32 sum overflows. A group of
// widened FP8 weights has a norm of at most 448 × kFp8One × √128, and 2^31 over that is 423,690 /
// kFp8One. Rounding adds at most √128 / 2 to a norm.
constexpr float kInputNorm = 422400 / kFp8One;
constexpr int kMaxRows = 192;  // in one task
constexpr size_t kTileScratchBytes =
    2 * (kGroup + kMaxRows) * sizeof(Floats);  // a panel, and totals

inline int groups_of(const Linear& a) { return ceil_div(a.weight.inputs, kGroup); }
inline int lanes_per_group(const Linear& a) { return a.weight.scales ? kGroup / 2 : kGroup; }

inline int rows_of(const Linear& a) { return *a.in.count * max(a.routing.top_k, 1); }

// The row of the output that a staged row gives.
inline int target_of(const Linear& a, int row) {
  return a.routing.experts ? a.routing.order[row] : row;
}

inline uint32_t* staged_at(const Linear& a, int group, int row) {
  return a.staged + (size_t(group) * rows_of(a) + row) * lanes_per_group(a);
}
inline float* staged_scales(const Linear& a, int group) {
  return (float*)staged_at(a, groups_of(a), 0) + size_t(group) * rows_of(a);
}

// Quantises one group of one row's inputs to int16, and returns its scale.
OCTAVO_INLINE float stage_group(void* out, const float* x, int count) {
  return to_int16(out, x, count, __builtin_sqrtf(sum_of_squares(x, count)), kInputNorm);
}

inline void stage_row(const Linear& a, int row) {
  const float* const source = row_of(a.in, target_of(a, row) / a.pairs_per_row);
  for (int group = 0; group < groups_of(a); ++group) {
    const float* const x = source + group * kGroup;
    const int count = min(kGroup, a.in.stride - group * kGroup);
    uint32_t* const out = staged_at(a, group, row);
    if (a.weight.scales)
      staged_scales(a, group)[row] = stage_group(out, x, count);
    else
      memcpy(out, x, count * sizeof(float));
  }
}

// Weight prefetching: a core prefetches four cache lines for every four that it uses. An Ice Lake
// core gets a sixth more bandwidth if they come from the next four pages, and a Zen 3 core a
// seventh more if they are simply one page ahead. The vector width is used to tell the two kinds
// apart.
constexpr int kMemoryPage = 4096, kFetchPages = 4, kFetchStride = 64 * kFetchPages;

OCTAVO_INLINE const uint8_t* line_to_fetch(const uint8_t* weights, int line) {
  if (kLanes < 16) return weights + kMemoryPage + 64 * line;
  constexpr uintptr_t window = kFetchPages * kMemoryPage;
  const uintptr_t at = uintptr_t(weights), ahead = (at / window + 1) * window;
  return (const uint8_t*)(ahead + at % window / kFetchStride * 64 + line * kMemoryPage);
}

// Adds a group's sums to the totals of their rows. Only a grouped weight has `weight_scales`.
template <Format F, class Lanes, int M>
OCTAVO_INLINE void add_group(Floats* totals, const Sums<Lanes, M>& sums, const float* scales,
                             const float* weight_scales) {
  if (F == Format::fp8 && weight_scales) {
    OCTAVO_UNROLL
    for (int i = 0; i < 2 * M; ++i)
      totals[i] = fma(sums.total(i / 2, i % 2) * load(weight_scales + i % 2 * kLanes),
                      splat(scales[i / 2]), totals[i]);
    return;
  }
  OCTAVO_UNROLL
  for (int i = 0; i < 2 * M; ++i) {
    if constexpr (Step<F>::kBytes)
      totals[i] = fma(sums.total(i / 2, i % 2), splat(scales[i / 2]), totals[i]);
    else
      totals[i] += sums.total(i / 2, i % 2);
  }
}

// Which block of rows is passing over a group of weights. The first block widens the weights and
// keeps them in L1 (the panel) for later blocks. The first two share the prefetching, so that
// memory does not idle when the batch has only a few blocks.
enum class Pass { only, first, second, later };

struct GroupWork {
  const uint8_t* weights;
  int steps;
  const uint32_t* rows;
  const float *row_scales, *weight_scales;  // the second only of a grouped weight
  Floats* totals;                           // [row][2]
  void* panel;
};

// Multiplies M rows by one group of one tile's weights.
template <Format F, int M, Pass P>
__attribute__((noinline)) void multiply_group(const GroupWork& work) {
  using Lanes = LanesFor<F>;
  using Vector = typename Lanes::Vector;
  constexpr int stride = kGroup / Lanes::kPerLane, burst = kFetchStride / Step<F>::kSize;
  Sums<Lanes, M> sums;
  const uint8_t* weights = work.weights;
  Vector* panel = (Vector*)work.panel;
  const uint32_t *rows = work.rows, *const end = rows + work.steps;
  const uint32_t* next_rows = rows + M * stride;
  do {
    OCTAVO_UNROLL
    for (int page = 0; page < kFetchPages; ++page) {
      const bool mine =
          P == Pass::only || P == (2 * page < kFetchPages ? Pass::first : Pass::second);
      if (mine) __builtin_prefetch(line_to_fetch(weights, page), 0, P == Pass::only ? 3 : 2);
    }
    if constexpr (P == Pass::later) {
      OCTAVO_UNROLL
      for (int lane = 0; lane < M * burst; lane += 16) __builtin_prefetch(next_rows + lane);
      next_rows += M * burst;
    }
    OCTAVO_UNROLL
    for (int step = 0; step < burst; ++step) {
      Vector first, second;
      if constexpr (P == Pass::only || P == Pass::first)
        Step<F>::widen(weights, first, second);
      else
        first = panel[0], second = panel[1];
      if constexpr (P == Pass::first) panel[0] = first, panel[1] = second;
      sums.add(rows++, stride, first, second);
      weights += Step<F>::kSize, panel += 2;
    }
  } while (rows < end);
  add_group<F>(work.totals, sums, work.row_scales, work.weight_scales);
}

inline int first_column(const Weight& weight, int tile) {
  return tile % tiles_of(weight) * (is_gated(weight) ? kLanes : kTile);
}

// Prefetches the output's cache lines for writing. They are usually in the cache of another core,
// which read them a stage ago.
OCTAVO_INLINE void prefetch_outputs(const Linear& a, int tile, int first_row, int rows) {
  for (int row = first_row, column = first_column(a.weight, tile); row < first_row + rows; ++row) {
    const float* const out = row_of(a.out, target_of(a, row)) + column;
    __builtin_prefetch(out, 1);
    if (!is_gated(a.weight)) __builtin_prefetch(out + kLanes, 1);
  }
}

// The epilogue: applies the scale, the bias and the gate, and stores one tile of outputs.
inline void write_tile(const Linear& a, int tile, int first_row, int rows, const Floats* totals) {
  const Weight& weight = a.weight;
  Floats scale[2], bias[2];
  for (int half = 0; half < 2; ++half) {
    scale[half] =
        weight.scales && !weight.grouped ? load(scales_of(weight, tile) + half * kLanes) : splat(1);
    bias[half] = weight.bias ? load(weight.bias + tile * kTile + half * kLanes) : splat(0);
  }
  // Padding is written as 0, since 0 × NaN would otherwise outlive the request that made it.
  const int column = first_column(weight, tile);
  const Ints columns_left = a.out.width - column - lane_index();
  const Gate gate = weight.gate;
  const bool gated = is_gated(weight);
  for (int row = 0; row < rows; ++row) {
    float* const out = row_of(a.out, target_of(a, first_row + row)) + column;
    const Floats first = fma(totals[2 * row], scale[0], bias[0]);
    const Floats second = fma(totals[2 * row + 1], scale[1], bias[1]);
    store(out, select(columns_left > 0, gated ? apply_gate(gate, first, second) : first, Floats{}));
    if (!gated) store(out + kLanes, select(columns_left > kLanes, second, Floats{}));
  }
}

// Computes one tile of outputs for a range of rows.
template <Format F>
void multiply_tile(const Linear& a, int tile, int first_row, int rows, Task& task) {
  using S = Step<F>;
  constexpr int full = kGroup / S::kInputs;
  Floats* const totals = (Floats*)task.scratch + 2 * kGroup;
  for (int i = 0; i < 2 * rows; ++i) totals[i] = Floats{};
  if constexpr (S::kBytes)
    for (int at = 0, end = scale_groups(a.weight) * kTile; at < end; at += kLanes)
      __builtin_prefetch(scales_of(a.weight, tile) + at);
  // Every group has the same blocks of rows and the same strides, so they are worked out once. The
  // first block's size is rounded down, since it needs registers to widen the weights too. If there
  // are several blocks, each has at least kRows / 2 rows.
  uint8_t blocks[kMaxRows];
  int passes = 0;
  for (int left = rows; left; left -= blocks[passes++])
    blocks[passes] = passes ? next_block(left) : rows / ceil_div(rows, kRows);
  const size_t all_rows = rows_of(a);
  GroupWork start = {
      tile_of<F>(a.weight, tile),
      full,
      staged_at(a, 0, first_row),
      staged_scales(a, 0) + first_row,
      a.weight.grouped ? scales_of(a.weight, tile) : nullptr,
      totals,
      task.scratch,
  };
  for (int steps = steps_of<F>(a.weight); steps > 0; steps -= full) {
    GroupWork work = start;
    work.steps = min(full, steps);
    for (int pass = 0, row = first_row; pass < passes; ++pass) {
      const int block = blocks[pass];
      if (steps <= full) prefetch_outputs(a, tile, row, block);
      with_rows(block, [&](auto m) {
        constexpr int M = decltype(m)::value;
        if (passes == 1) return multiply_group<F, M, Pass::only>(work);
        if constexpr (2 * M >= kRows) {
          if (pass == 0) return multiply_group<F, M, Pass::first>(work);
          if (pass == 1) return multiply_group<F, M, Pass::second>(work);
          // Once widened, the formats differ only in their lanes.
          multiply_group<S::kBytes ? Format::fp8 : Format::float32, M, Pass::later>(work);
        }
      });
      row += block, work.rows += block * full, work.row_scales += block, work.totals += 2 * block;
    }
    start.weights += full * S::kSize, start.rows += all_rows * full, start.row_scales += all_rows;
    if (start.weight_scales) start.weight_scales += kTile;
  }
  if (task.commit()) write_tile(a, tile, first_row, rows, totals);
}

}  // namespace
}  // namespace octavo
