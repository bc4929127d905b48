// The packed layout of a weight matrix, the kernel that packs one, and the embedding lookup, which
// reads one row of it. Neither kernel sums anything.
//
// Layout: outputs are cut into tiles of two vectors. A tile is a contiguous run of steps, and a
// step holds what dot.h multiplies at once: for each output of the tile, one float input or two
// one-byte inputs. A gated matrix has the gate projection in a tile's first vector and the up
// projection in its second.
//
// An FP8 weight is stored as simd.h's stored_fp8, and widens to an int16 that is kFp8One times its
// value. Only the smallest are rounded, by at most 4. To lose little, the values that share a scale
// are first doubled until the largest passes 224: then none is off by over 1 / (56 × kFp8One) of
// the largest.
#pragma once

#include "dot.h"

namespace octavo {
namespace {

constexpr int kTile = 2 * kLanes;

// The size of one step of a tile in format F, and how to load it.
template <Format F>
struct Step {
  static constexpr bool kBytes = F == Format::fp8 || F == Format::int8;
  static constexpr int kElement = kBytes ? 1 : F == Format::float32 ? 4 : 2;
  static constexpr int kInputs = kBytes ? 2 : 1;
  static constexpr int kSize = kTile * kInputs * kElement;

  static constexpr int offset(int half, int lane, int input) {
    if (kBytes) return 2 * (2 * lane + input) + half;
    return (half * kLanes + lane) * kElement;
  }

  static OCTAVO_INLINE Floats floats(const uint8_t* from) {
    if constexpr (F == Format::bfloat16) return widen_bfloat16(from);
    if constexpr (F == Format::float16) return widen_float16(from);
    return load(from);
  }

  static OCTAVO_INLINE void widen(const uint8_t* step, Floats& first, Floats& second) {
    first = floats(step), second = floats(step + kSize / 2);
  }

  static OCTAVO_INLINE void widen(const uint8_t* step, Ints& first, Ints& second) {
    const Ushorts codes = load<Ushorts>(step);
    if constexpr (F == Format::fp8) return widen_fp8(codes, first, second);
    first = (Ints)((Shorts)(codes << 8) >> 8), second = (Ints)((Shorts)codes >> 8);
  }
};

template <Format F, bool = Step<F>::kBytes>
struct LanesFor : FloatLanes {};
template <Format F>
struct LanesFor<F, true> : PairLanes {};

// Calls body(Constant<format>()).
template <class Body>
OCTAVO_INLINE void with_format(Format format, Body body) {
  switch (format) {
    case Format::fp8:
      return body(Constant<Format::fp8>());
    case Format::int8:
      return body(Constant<Format::int8>());
    case Format::bfloat16:
      return body(Constant<Format::bfloat16>());
    case Format::float16:
      return body(Constant<Format::float16>());
    case Format::float32:
      return body(Constant<Format::float32>());
  }
}

inline bool is_gated(const Weight& weight) { return weight.gate != Gate::none; }

inline int tiles_of(const Weight& weight) { return ceil_div(weight.outputs, kTile); }

inline int scale_groups(const Weight& weight) {
  return weight.grouped ? ceil_div(weight.inputs, kGroup) : 1;
}

// Tiles count on from one expert to the next.
inline float* scales_of(const Weight& weight, int tile, int group = 0) {
  return weight.scales + (size_t(tile) * scale_groups(weight) + group) * kTile;
}

template <Format F>
OCTAVO_INLINE int steps_of(const Weight& weight) {
  return round_up(weight.inputs, kPadding) / Step<F>::kInputs;
}

template <Format F>
OCTAVO_INLINE uint8_t* tile_of(const Weight& weight, int tile) {
  return weight.data + size_t(tile) * steps_of<F>(weight) * Step<F>::kSize;
}

// The output that a place in a tile holds, or -1 for padding.
inline int output_at(const Weight& weight, int tile, int half, int lane) {
  const int count = is_gated(weight) ? weight.outputs / 2 : weight.outputs;
  const int index = is_gated(weight) ? tile * kLanes + lane : tile * kTile + half * kLanes + lane;
  return index >= count ? -1 : is_gated(weight) ? half * count + index : index;
}

// The magnitude of an E4M3 code, times 512 so that it is an integer.
constexpr int fp8_size(int code) {
  return code & 0x78 ? (8 + code % 8) << ((code & 0x78) / 8 - 1) : code % 8;
}

// A table of the stored byte for each E4M3 code, after each number of doublings.
struct Fp8Codes {
  static constexpr int kMaxDoublings = 17;
  uint8_t stored[kMaxDoublings + 1][256];

  constexpr Fp8Codes() : stored() {
    for (int doublings = 0; doublings <= kMaxDoublings; ++doublings)
      for (int code = 0; code < 256; ++code)
        stored[doublings][code] =
            stored_fp8(code >> 7, (int64_t(fp8_size(code)) << doublings) * kFp8One);
  }

  static int doublings(const uint8_t* codes, int count) {
    uint8_t largest = 1;
    for (int i = 0; i < count; ++i) largest = max<uint8_t>(largest, codes[i] & 127);
    int times = 0;
    while (fp8_size(largest) << times <= 224 * 512) ++times;
    return times;
  }
};
constexpr Fp8Codes kFp8Codes;

// It fills a group of inputs at a time, whose part of the tile stays in L1.
template <Format F>
void pack_tile(const Pack& a, int index) {
  using S = Step<F>;
  const Weight& weight = a.weight;
  const int inputs = weight.inputs, tile = a.expert * tiles_of(weight) + index;
  const int groups = scale_groups(weight);
  uint8_t* const out = tile_of<F>(weight, tile);
  memset(out, F == Format::fp8 ? kStoredZero : 0, tile_of<F>(weight, tile + 1) - out);
  int doublings[kTile] = {};
  for (int group = 0, begin = 0; begin < inputs; ++group, begin += kGroup) {
    const int end = min(inputs, begin + kGroup);
    for (int place = 0; place < kTile; ++place) {
      const int half = place / kLanes, lane = place % kLanes;
      const int output = output_at(weight, index, half, lane);
      if (output < 0) continue;  // its scales and bias stay zero
      if (weight.bias) weight.bias[tile * kTile + place] = a.bias[output];
      const uint8_t* const row = a.source + size_t(output) * inputs * S::kElement;
      if (S::kBytes && group < groups) {
        if constexpr (F == Format::fp8)
          doublings[place] =
              Fp8Codes::doublings(row + begin, weight.grouped ? end - begin : inputs);
        scales_of(weight, tile, group)[place] =
            a.scales[size_t(output) * groups + group] /
            (F == Format::fp8 ? kFp8One << doublings[place] : 1);
      }
      const uint8_t* const stored = kFp8Codes.stored[doublings[place]];
      for (int first = 0; first < S::kInputs; ++first) {
        uint8_t* to = out + begin / S::kInputs * S::kSize + S::offset(half, lane, first);
        _Pragma("GCC unroll 4") for (int input = begin + first; input < end;
                                     input += S::kInputs, to += S::kSize) {
          if constexpr (F == Format::fp8)
            *to = stored[row[input]];
          else
            memcpy(to, row + input * S::kElement, S::kElement);
        }
      }
    }
  }
}

constexpr Kernel<Pack> kPack = {
    [](const Pack& a) { return tiles_of(a.weight); },
    [](const Pack& a, Task& task) {
      with_format(a.weight.format, [&](auto f) { pack_tile<decltype(f)::value>(a, task.index); });
    },
};

// The token of one row. An id of -1 - i means sampled[i], or 0 if that is negative.
inline int token_of(const Embed& a, int row) {
  return a.ids[row] >= 0 ? a.ids[row] : max(a.sampled[-1 - a.ids[row]], 0);
}

// Copies one token's row of the table.
template <Format F>
void embed_row(const Embed& a, int row) {
  const int id = token_of(a, row);
  const int half = id % kTile / kLanes, lane = id % kLanes;
  const uint8_t* step = tile_of<F>(a.table, id / kTile);
  float* const out = row_of(a.out, row);
  for (int input = 0; input < a.table.inputs; input += Step<F>::kInputs, step += Step<F>::kSize) {
    typename LanesFor<F>::Vector wide[2];
    Step<F>::widen(step, wide[0], wide[1]);
    const auto value = wide[half][lane];
    if constexpr (Step<F>::kBytes) {
      const float scale =
          scales_of(a.table, id / kTile, a.table.grouped ? input / kGroup : 0)[id % kTile];
      out[input] = int16_t(value) * scale, out[input + 1] = (value >> 16) * scale;
    } else {
      out[input] = value;
    }
  }
}

constexpr Kernel<Embed> kEmbed = {
    [](const Embed& a) { return int(*a.out.count); },
    [](const Embed& a, Task& task) {
      with_format(a.table.format, [&](auto f) { embed_row<decltype(f)::value>(a, task.index); });
    },
};

}  // namespace
}  // namespace octavo
