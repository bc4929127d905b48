// Rounds a row-major matrix to FP8 (E4M3) or int8, with one scale for each row.
//
// An FP8 scale is the best of 16 within an octave by squared error: each lays the format's
// uneven grid over the row differently.
#pragma once

#include "weights.h"

namespace octavo {
namespace {

constexpr int kRowsToQuantize = 16;

// The nearest E4M3 value to each size in [0, 448]. Adding a power of two 20 bits above the
// value's own leaves three bits of mantissa.
OCTAVO_INLINE Floats round_to_fp8(Floats size) {
  const Floats shift = (Floats)(((Ints)max(size, splat(0x1p-6f)) & 0x7f800000) + (20 << 23));
  return size + shift - shift;
}

inline float best_fp8_scale(const float* row, int count, float smallest) {
  float best = smallest, least_error = kInfinity;
  for (int candidate = 0; candidate < 16; ++candidate) {
    const float stretch = exp2(splat(candidate / 16.f))[0], factor = 1 / (smallest * stretch);
    Floats squares = {};
    for (int i = 0; i < count; i += kLanes) {
      const Floats size = abs(load(row + i)) * factor, miss = round_to_fp8(size) - size;
      squares = fma(miss, miss, squares);
    }
    const float error = sum_lanes(squares) * stretch * stretch;
    if (error < least_error) least_error = error, best = smallest * stretch;
  }
  return best;
}

OCTAVO_INLINE Ints fp8_codes(Floats x) {
  const Floats size = round_to_fp8(abs(x));
  const Ints code = size < 0x1p-6f ? round_to_ints(size * 512) : ((Ints)size >> 20) - (120 << 3);
  return code | (((Ints)x >> 24) & 0x80);
}

template <Format From>
void quantize_row(const Quantize& a, int output, float* row) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const int count = round_up(a.inputs, kPadding), element = Step<From>::kElement;
  uint8_t* const bytes = (uint8_t*)(row + count);
  memset(bytes + a.inputs * element, 0, (count - a.inputs) * element);
  memcpy(bytes, a.source + size_t(output) * a.inputs * element, a.inputs * element);
  Floats poison = {};  // NaN if the row holds NaN or infinity; it ends up in the scale
  for (int i = 0; i < count; i += kLanes) {
    store(row + i, Step<From>::floats(bytes + i * element));
    poison += load(row + i) * 0;
  }
  const bool fp8 = a.to == Format::fp8;
  const float largest = max(largest_size(row, count), 1e-20f);
  const float scale = fp8 ? best_fp8_scale(row, count, largest / 448) : largest / 127;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(row + i) / scale;
    store(bytes + i, __builtin_convertvector(fp8 ? fp8_codes(x) : round_to_ints(x), Bytes));
  }
  memcpy(a.codes + size_t(output) * a.inputs, bytes, a.inputs);
  a.scales[output] = scale + sum_lanes(poison);
}

constexpr Kernel<Quantize> kQuantize = {
    [](const Quantize& a) { return ceil_div(a.outputs, kRowsToQuantize); },
    [](const Quantize& a, Task& task) {
      const int end = min(a.outputs, (task.index + 1) * kRowsToQuantize);
      for (int output = task.index * kRowsToQuantize; output < end; ++output)
        with_format(a.from, [&](auto f) {
          if constexpr (!Step<decltype(f)::value>::kBytes)
            quantize_row<decltype(f)::value>(a, output, (float*)task.scratch);
        });
    },
    [](const Quantize& a) { return 2 * sizeof(float) * round_up(a.inputs, kPadding); },
};

}  // namespace
}  // namespace octavo
