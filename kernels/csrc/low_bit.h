// The packed layout of a low-bit weight matrix, and the functions that pack one and read a row of
// it. Nothing here sums anything.
//
// A weight is level(code) × scale + offset, times its output's scale. A group of consecutive inputs
// shares the scale and the offset, which are float16. The level of a code is the code less
// 2^(bits - 1), or else its entry in a table of bytes, less 128.
//
// Layout: outputs are cut into tiles as in weights.h. A tile is a run of groups. A group is its
// kTile scales, its kTile offsets if the matrix has any, and then its units. A unit holds 16 inputs
// in `bits` vectors. Unpacked it is 8 vectors: number 2 × step + half has, in each lane, four
// one-byte codes of one output. With 8 bits these are stored as they are. Otherwise stored vector
// `step` has the low four bits of both halves, and the vectors after the fourth have the rest.
#pragma once

#include "weights.h"

namespace octavo {
namespace {

constexpr int kUnit = 16;  // inputs
constexpr int kVectorBytes = 4 * kLanes, kScaleBytes = 2 * kTile;

// How codes of one width are stored.
template <int Bits, bool Table>
struct Codes {
  static constexpr int kSize = Bits * kVectorBytes;            // of a unit
  static constexpr int kZero = Table ? 128 : 1 << (Bits - 1);  // the byte that stands for 0
  static constexpr int kExtra = Bits - 4;

  // Gives each code of a unit as an unsigned byte: its level plus kZero.
  static OCTAVO_INLINE void unpack(const uint8_t* unit, Uints table, Uints* bytes) {
    OCTAVO_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (Bits == 8) {
        bytes[i] = load<Uints>(unit + i * kVectorBytes);
      } else {
        bytes[i] = load<Uints>(unit + i / 2 * kVectorBytes) >> i % 2 * 4 & 0x0f0f0f0f;
        if constexpr (Table) bytes[i] = look_up_bytes(table, bytes[i]);
        if constexpr (kExtra > 0) {
          const Uints high = load<Uints>(unit + (4 + i * kExtra / 8) * kVectorBytes);
          const int at = i * kExtra % 8;
          constexpr uint32_t mask = 0x10101010u * ((1 << kExtra) - 1);
          bytes[i] |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & mask;
        }
      }
    }
  }

  static OCTAVO_INLINE void pack(uint8_t* unit, const Uints* codes) {
    Uints stored[Bits] = {};
    OCTAVO_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (Bits == 8) {
        stored[i] = codes[i];
      } else {
        stored[i / 2] |= (codes[i] & 0x0f0f0f0f) << i % 2 * 4;
        if constexpr (kExtra > 0)
          stored[4 + i * kExtra / 8] |= (codes[i] >> 4 & 0x0f0f0f0f) << i * kExtra % 8;
      }
    }
    memcpy(unit, stored, kSize);
  }
};

// Calls body(Codes<…>()) with the matrix's kind of codes.
template <class Body>
OCTAVO_INLINE void with_codes(const LowBit& form, Body body) {
  if (form.table) return body(Codes<4, true>());
  if (form.bits == 4) return body(Codes<4, false>());
  if (form.bits == 5) return body(Codes<5, false>());
  if (form.bits == 6) return body(Codes<6, false>());
  body(Codes<8, false>());
}

// The table of levels, repeated in each 16 bytes of a vector.
OCTAVO_INLINE Uints table_of(const LowBit& form) {
  Uints table = {};
  for (int at = 0; form.table && at < kVectorBytes; at += 16)
    memcpy((uint8_t*)&table + at, form.table, 16);
  return table;
}

inline int header_bytes(const LowBit& form) { return kScaleBytes * (form.has_offsets ? 2 : 1); }

inline int group_bytes(const LowBit& form) {
  return header_bytes(form) + form.group / kUnit * form.bits * kVectorBytes;
}

// The groups in a tile. They cover the padding of the input's rows too.
inline int low_bit_groups(const Weight& weight) {
  return ceil_div(round_up(weight.inputs, kPadding), weight.low_bit.group);
}

inline uint8_t* low_bit_tile(const Weight& weight, int tile) {
  return weight.data + size_t(tile) * low_bit_groups(weight) * group_bytes(weight.low_bit);
}

// The source has signed codes, and its inputs are a multiple of kUnit. The weight's memory is zero.
template <class C>
void pack_low_bit_tile(const Pack& a, int index) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  const Weight& weight = a.weight;
  const LowBit& form = weight.low_bit;
  const int tile = a.expert * tiles_of(weight) + index,
            groups = ceil_div(weight.inputs, form.group);
  int outputs[kTile];
  for (int place = 0; place < kTile; ++place) {
    const int output = output_at(weight, index, place / kLanes, place % kLanes);
    outputs[place] = max(output, 0);
    if (output < 0) continue;  // its scale and bias stay zero
    scales_of(weight, tile)[place] = a.scales[output];
    if (weight.bias) weight.bias[tile * kTile + place] = a.bias[output];
  }
  for (int group = 0; group < groups; ++group) {
    uint8_t* out = low_bit_tile(weight, tile) + group * group_bytes(form);
    for (int place = 0; place < kTile; ++place) {
      const size_t at = size_t(outputs[place]) * groups + group;
      store(out + 2 * place, a.group_scales[at]);
      if (form.has_offsets) store(out + kScaleBytes + 2 * place, a.group_offsets[at]);
    }
    out += header_bytes(form);
    const int end = min(weight.inputs, (group + 1) * form.group);
    for (int input = group * form.group; input < end; input += kUnit, out += C::kSize) {
      uint32_t quads[4][kTile];
      for (int place = 0; place < kTile; ++place) {
        const uint8_t* const row = a.source + size_t(outputs[place]) * weight.inputs + input;
        for (int step = 0; step < 4; ++step) quads[step][place] = load<uint32_t>(row + 4 * step);
      }
      Uints codes[8];
      for (int i = 0; i < 8; ++i)
        codes[i] =
            (Uints)(load<Bytes>(&quads[i / 2][i % 2 * kLanes]) + uint8_t(1 << (form.bits - 1)));
      C::pack(out, codes);
    }
  }
}

// Dequantises one output's row of a matrix whose inputs are in their own order.
template <class C>
void read_low_bit_row(const Weight& weight, int output, float* out) {
  const LowBit& form = weight.low_bit;
  const int tile = output / kTile, half = output % kTile / kLanes, lane = output % kLanes;
  const float row_scale = scales_of(weight, tile)[output % kTile];
  for (int input = 0; input < weight.inputs; input += kUnit) {
    const uint8_t* const group =
        low_bit_tile(weight, tile) + input / form.group * group_bytes(form);
    const uint8_t* const scales = group + half * kScaleBytes / 2;
    const float scale = widen_float16(scales)[lane];
    const float offset = form.has_offsets ? widen_float16(scales + kScaleBytes)[lane] : 0;
    Uints bytes[8];
    C::unpack(group + header_bytes(form) + input % form.group / kUnit * C::kSize, table_of(form),
              bytes);
    for (int i = 0; i < kUnit; ++i) {
      const int level = int(bytes[i / 4 * 2 + half][lane] >> i % 4 * 8 & 255) - C::kZero;
      out[input + i] = (level * scale + offset) * row_scale;
    }
  }
}

constexpr Kernel<Pack> kLowBitPack = {
    [](const Pack& a) { return tiles_of(a.weight); },
    [](const Pack& a, Task& task) {
      with_codes(a.weight.low_bit, [&](auto c) { pack_low_bit_tile<decltype(c)>(a, task.index); });
    },
};

constexpr Kernel<Embed> kLowBitEmbed = {
    [](const Embed& a) { return int(*a.out.count); },
    [](const Embed& a, Task& task) {
      with_codes(a.table.low_bit, [&](auto c) {
        read_low_bit_row<decltype(c)>(a.table, token_of(a, task.index), row_of(a.out, task.index));
      });
    },
};

}  // namespace
}  // namespace octavo
