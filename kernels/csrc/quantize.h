// Quantises a weight to FP8 (E4M3) or int8, with one scale for each row (per-channel), or to
// low-bit integer codes with a scale for each group of inputs.
//
// Layout: the source and the result are both row-major. weights.h packs the result for the GEMM.
//
// An int8 scale comes from the row's largest magnitude. An FP8 scale is the one with the least
// squared error among 16 within a factor of two, since each places FP8's uneven grid differently
// over the row. octavo_kernels/low_bit.py defines the search for a group's scale.
//
// Order of summation: a row's or a group's squared errors are summed lane by lane, then by simd.h's
// sum_lanes.
#pragma once

#include "weights.h"

namespace octavo {
namespace {

constexpr int kRowsToQuantize = 16;

// Rounds each magnitude in [0, 448] to the nearest E4M3 value. Adding a power of two 20 bits above
// the value's own leaves three bits of mantissa.
OCTAVO_INLINE Floats round_to_fp8(Floats magnitude) {
  const Floats shift = (Floats)(((Ints)max(magnitude, splat(0x1p-6f)) & 0x7f800000) + (20 << 23));
  return magnitude + shift - shift;
}

inline float best_fp8_scale(const float* row, int count, float smallest) {
  float best = smallest, min_error = kInfinity;
  for (int candidate = 0; candidate < 16; ++candidate) {
    const float stretch = exp2(splat(candidate / 16.f))[0], factor = 1 / (smallest * stretch);
    Floats squares = {};
    for (int i = 0; i < count; i += kLanes) {
      const Floats magnitude = abs(load(row + i)) * factor,
                   difference = round_to_fp8(magnitude) - magnitude;
      squares = fma(difference, difference, squares);
    }
    const float error = sum_lanes(squares) * stretch * stretch;
    if (error < min_error) min_error = error, best = smallest * stretch;
  }
  return best;
}

// The E4M3 bit pattern nearest to each value.
OCTAVO_INLINE Ints fp8_codes(Floats x) {
  const Floats magnitude = round_to_fp8(abs(x));
  const Ints code =
      magnitude < 0x1p-6f ? round_to_ints(magnitude * 512) : ((Ints)magnitude >> 20) - (120 << 3);
  return code | (((Ints)x >> 24) & 0x80);
}

// Rounds `count` floats to codes of so many bits, and returns their scale.
inline float quantize_group(const float* x, int count, int bits, int8_t* out) {
  const float lowest = -(1 << (bits - 1)), largest = max_abs(x, count);
  int peak = 0;
  while (peak + 1 < count && __builtin_fabsf(x[peak]) != largest) ++peak;
  const float factor = largest > 1e-30f ? lowest / x[peak] : 0;
  auto codes_at = [&](int i, float stretch) {
    return round_to_ints(
        max(splat(lowest), min(splat(-lowest - 1), load(x + i) * (factor * stretch))));
  };
  float best_stretch = 1, best_scale = 0, best_gain = -1;
  for (int step = -5; step <= 6; ++step) {
    const float stretch = 1 + step / 40.f;
    Floats products = {}, squares = {};
    for (int i = 0; i < count; i += kLanes) {
      const Floats codes = to_floats(codes_at(i, stretch));
      products = fma(codes, load(x + i), products), squares = fma(codes, codes, squares);
    }
    const float product = sum_lanes(products), scale = product / max(sum_lanes(squares), 1.f);
    const bool better = scale * product > best_gain;
    best_stretch = better ? stretch : best_stretch, best_scale = better ? scale : best_scale;
    best_gain = max(scale * product, best_gain);
  }
  for (int i = 0; i < count; i += kLanes) store_bytes(out + i, codes_at(i, best_stretch));
  return best_scale;
}

template <Format From>
void quantize_row(const Quantize& a, int output, float* row) {
  const int count = round_up(a.inputs, kPadding), element = Step<From>::kElement;
  uint8_t* const bytes = (uint8_t*)(row + count);
  memset(bytes + a.inputs * element, 0, (count - a.inputs) * element);
  memcpy(bytes, a.source + size_t(output) * a.inputs * element, a.inputs * element);
  Floats nan_check = {};  // NaN if the row holds NaN or infinity; it ends up in the scale
  for (int i = 0; i < count; i += kLanes) {
    store(row + i, Step<From>::floats(bytes + i * element));
    nan_check += load(row + i) * 0;
  }
  if (a.bits) {
    float* scale = a.scales + size_t(output) * ceil_div(a.inputs, a.group);
    for (int i = 0; i < a.inputs; i += a.group)
      *scale++ = quantize_group(row + i, min(a.group, count - i), a.bits, (int8_t*)bytes + i) +
                 sum_lanes(nan_check);
    return void(memcpy(a.codes + size_t(output) * a.inputs, bytes, a.inputs));
  }
  const bool fp8 = a.to == Format::fp8;
  const float largest = max(max_abs(row, count), 1e-20f);
  const float scale = fp8 ? best_fp8_scale(row, count, largest / 448) : largest / 127;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(row + i) / scale;
    store_bytes(bytes + i, fp8 ? fp8_codes(x) : round_to_ints(x));
  }
  memcpy(a.codes + size_t(output) * a.inputs, bytes, a.inputs);
  a.scales[output] = scale + sum_lanes(nan_check);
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
