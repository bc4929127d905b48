// The GEMV: a linear layer on a single row. Its layout and its sums are those of gemm.h.
//
// A single row is bound by memory bandwidth, which is highest when a core reads several streams at
// once. So a task takes one tile from each quarter of a run of tiles, and the next task takes the
// tiles after those.
#pragma once

#include "gemm.h"

namespace octavo {
namespace {

constexpr int kStreams = 4, kTasksPerRun = 8, kRun = kStreams * kTasksPerRun;
constexpr int kMinStreamedTasks = 4;  // for each thread, or their shares would be too uneven
constexpr int kStreamAhead = kLanes < 16 ? 256 : 1024;  // bytes prefetched; more is slower on Zen 3

inline bool is_streamed(const Linear& a) {
  return *a.in.count == 1 && !a.routing.experts &&
         tiles_of(a.weight) >= kStreams * kMinStreamedTasks * a.threads;
}

// The tile that is a task's k-th stream. A task that lacks one does its first tile twice.
inline int streamed_tile(const Linear& a, const Task& task, int k) {
  const int start = task.index / kTasksPerRun * kRun, end = min(start + kRun, tiles_of(a.weight));
  const int first = start + task.index % kTasksPerRun, apart = ceil_div(end - start, kStreams);
  return first + k * apart < end ? first + k * apart : first;
}

template <Format F>
void multiply_streams(const Linear& a, Task& task) {
  using S = Step<F>;
  using Lanes = LanesFor<F>;
  constexpr int full = kGroup / S::kInputs, burst = ceil_div(64, S::kSize);
  const int steps = steps_of<F>(a.weight);
  int tiles[kStreams];
  const uint8_t* weights[kStreams];
  for (int k = 0; k < kStreams; ++k) {
    tiles[k] = streamed_tile(a, task, k);
    weights[k] = tile_of<F>(a.weight, tiles[k]);
    prefetch_outputs(a, tiles[k], 0, 1);
    if constexpr (S::kBytes) __builtin_prefetch(scales_of(a.weight, tiles[k]));
  }
  Floats totals[kStreams][2] = {};
  for (int group = 0; group * full < steps; ++group) {
    Sums<Lanes, 1> sums[kStreams];
    const uint32_t* row = staged_at(a, group, 0);
    const size_t stop = size_t(min(steps, (group + 1) * full)) * S::kSize;
    for (size_t at = size_t(group) * full * S::kSize; at < stop;
         at += burst * S::kSize, row += burst) {
      OCTAVO_UNROLL
      for (int k = 0; k < kStreams; ++k) {
        for (int line = 0; line < S::kSize; line += 64)
          __builtin_prefetch(weights[k] + at + kStreamAhead + line);
        OCTAVO_UNROLL
        for (int step = 0; step < burst; ++step) {
          typename Lanes::Vector low, high;
          S::widen(weights[k] + at + step * S::kSize, low, high);
          sums[k].add(row + step, 0, low, high);
        }
      }
    }
    OCTAVO_UNROLL
    for (int k = 0; k < kStreams; ++k)
      add_group<F>(totals[k], sums[k], staged_scales(a, group),
                   a.weight.grouped ? scales_of(a.weight, tiles[k], group) : nullptr);
  }
  if (!task.commit()) return;
  for (int k = 0; k < kStreams; ++k) write_tile(a, tiles[k], 0, 1, totals[k]);
}

}  // namespace
}  // namespace octavo
