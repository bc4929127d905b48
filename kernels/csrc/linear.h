// The two kernels of a linear layer whose weight is not low-bit: one stages the input, and one
// multiplies. They cut the work into tasks, and choose among gemv.h, gemm.h and strassen.h by the
// number of rows. Those three have the same layout of weights and give the same bits.
#pragma once

#include "gemv.h"
#include "strassen.h"

namespace octavo {
namespace {

constexpr int kStagedBytes = 512 << 10;  // of one task's rows, so that they stay in L2

inline int rows_per_task(const Linear& a) {
  const int rows = *a.in.count;
  if (rows <= 4 * kRows) return max(rows, 1);
  auto evenly = [rows](int max_rows, int multiple) {
    return round_up(ceil_div(rows, ceil_div(rows, max_rows)), multiple);
  };
  // Strassen's right factors cost more than reading the rows from L3 does.
  if (uses_strassen(a)) return evenly(kMaxRows, 2 * kRows);
  const int fit = kStagedBytes / (groups_of(a) * lanes_per_group(a) * 4) / kRows * kRows;
  return evenly(max(4 * kRows, min(kMaxRows, fit)), kRows);
}

inline int blocks_of(const Linear& a) {
  if (a.routing.experts) return max_blocks(a.routing, rows_of(a));
  return ceil_div(*a.in.count, rows_per_task(a));
}

inline Block block_of(const Linear& a, int index) {
  if (a.routing.experts) return find_block(a.routing, rows_of(a), index);
  const int max_rows = rows_per_task(a);
  return {0, index * max_rows, min(max_rows, *a.in.count - index * max_rows)};
}

inline int tasks_per_block(const Linear& a) {
  return ceil_div(tiles_of(a.weight), uses_strassen(a) ? 2 : 1);
}

constexpr Kernel<Linear> kGemmInput = {
    [](const Linear& a) { return ceil_div(rows_of(a), kRowsPerTask); },
    [](const Linear& a, Task& task) {
      const int end = min(rows_of(a), (task.index + 1) * kRowsPerTask);
      if (uses_strassen(a)) {
        for (int row = task.index * kRowsPerTask; row < end; row += 2) stage_row_pair(a, row);
        return;
      }
      for (int row = task.index * kRowsPerTask; row < end; ++row) stage_row(a, row);
    },
};

constexpr Kernel<Linear> kGemm = {
    [](const Linear& a) {
      return is_streamed(a) ? ceil_div(tiles_of(a.weight), kStreams)
                            : blocks_of(a) * tasks_per_block(a);
    },
    [](const Linear& a, Task& task) {
      if (is_streamed(a))
        return with_format(a.weight.format,
                           [&](auto f) { multiply_streams<decltype(f)::value>(a, task); });
      const int each = tasks_per_block(a), index = task.index % each;
      const Block block = block_of(a, task.index / each);
      if (block.rows <= 0) return void(task.commit());
      with_format(a.weight.format, [&](auto f) {
        constexpr Format F = decltype(f)::value;
        if constexpr (kHasStrassen && Step<F>::kBytes)
          if (uses_strassen(a))
            return multiply_tile_pair<F>(a, 2 * index, block.first, block.rows, task);
        multiply_tile<F>(a, block.expert * each + index, block.first, block.rows, task);
      });
    },
    [](const Linear&) { return max(kTileScratchBytes, sizeof(StrassenScratch)); },
    true,
};

}  // namespace
}  // namespace octavo
