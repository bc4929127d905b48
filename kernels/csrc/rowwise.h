// Ops that treat each row alone. A row's sums run lane by lane, then fold as simd.h says.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

constexpr int kRowsPerTask = 8;

// The kernel that applies Body to each live row of the member Which.
template <class Args, Rows Args::* Which, void (*Body)(const Args&, int, void*)>
constexpr Kernel<Args> for_each_row(size_t (*scratch_bytes)(const Args&) = nullptr) {
  return {
      [](const Args& a) { return ceil_div(*(a.*Which).count, kRowsPerTask); },
      [](const Args& a, Task& task) {
        const int end = min<int>(*(a.*Which).count, (task.index + 1) * kRowsPerTask);
        for (int row = task.index * kRowsPerTask; row < end; ++row) Body(a, row, task.scratch);
      },
      scratch_bytes,
  };
}

// `x` and `weight` are zero-padded.
OCTAVO_INLINE void rms_norm(float* out, const float* x, const float* weight, int width, float eps) {
  const int count = round_up(width, kPadding);
  const float factor = 1 / __builtin_sqrtf(sum_of_squares(x, count) / width + eps);
  for (int i = 0; i < count; i += kLanes) store(out + i, load(x + i) * factor * load(weight + i));
}

inline void norm_row(const Norm& a, int row, void*) {
  float* const x = row_of(a.residual, row);
  if (a.delta) {
    const float* const delta = a.delta + (x - a.residual.data);
    for (int i = 0; i < a.residual.width; i += kLanes) store(x + i, load(x + i) + load(delta + i));
  }
  rms_norm(row_of(a.out, row), x, a.weight, a.residual.width, a.eps);
}

inline void gather_row(const Gather& a, int row, void*) {
  memcpy(row_of(a.out, row), row_of(a.in, a.index[row]), a.out.width * sizeof(float));
}

// Cosines, then sines.
inline void angles_row(const Angles& a, int row, void*) {
  float* const out = row_of(a.out, row);
  for (int i = 0, half = a.out.width / 2; i < half; ++i) {
    const float angle = a.positions[row] * a.frequencies[i];
    out[i] = __builtin_cosf(angle) * a.amplitude;
    out[half + i] = __builtin_sinf(angle) * a.amplitude;
  }
}

constexpr Kernel<Norm> kNorm = for_each_row<Norm, &Norm::out, norm_row>();
constexpr Kernel<Gather> kGather = for_each_row<Gather, &Gather::out, gather_row>();
constexpr Kernel<Angles> kAngles = for_each_row<Angles, &Angles::out, angles_row>();

}  // namespace
}  // namespace octavo
