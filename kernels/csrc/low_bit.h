// The packed layout of a low-bit weight matrix, and the functions that pack one and read a row of
// it. The only sums are those of update_max_squares, which are exact.
//
// A weight is level(code) × scale + offset, times its output's scale. A group of consecutive inputs
// shares the scale and the offset, which are float16. The level of a code is the code less
// 2^(bits - 1), or else its entry in a table of bytes, less 128. A W8A8 matrix has no groups: only
// its outputs have scales, and its sections are blocks of 32 inputs with no header.
//
// A GGUF K-quant's scales are quantised too. A super-block of 256 inputs has a float16 scale, and a
// group's scale is that times an int8 multiplier. Q4_K and Q5_K store each group's minimum, the
// weight of its lowest code, in the same way: its offset is minimum + 2^(bits - 1) × scale.
//
// Layout: outputs are cut into tiles as in weights.h. A tile is a run of sections, and a section is
// a group or a super-block: a header and then units. The header has kTile scales, then kTile
// offsets or minimums if the matrix has any, and then the multipliers of each group in the same
// order.
//
// A unit holds 16 inputs in `bits` vectors. Unpacked it is 8 vectors: number 2 × step + half has,
// in each lane, four one-byte codes of one output. Each width is stored so that it unpacks quickly:
//   4 bits  stored vector `step` has both halves, in the low and high four bits of its bytes
//   5 bits  the same, and then a vector that has the top bit of all eight
//   6 bits  of each four vectors, three are stored, and their top two bits hold the fourth
//   8 bits  as they are
#pragma once

#include "byte_dot.h"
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
  static constexpr int kBits = Bits;
  static constexpr bool kTable = Table;

  // Gives each code of a unit as an unsigned byte: its level plus kZero.
  static OCTAVO_INLINE void unpack(const uint8_t* unit, Uints table, Uints* bytes) {
    auto stored = [unit](int i) { return load<Uints>(unit + i * kVectorBytes); };
    OCTAVO_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (Bits == 8) {
        bytes[i] = stored(i);
      } else if constexpr (Bits == 6) {
        auto top = [&](int k) {
          return stored(i / 4 * 3 + k) >> (6 - 2 * k) & 0x03030303 << 2 * k;
        };
        bytes[i] = i % 4 < 3 ? stored(i - i / 4) & 0x3f3f3f3f : top(0) | top(1) | top(2);
      } else {
        bytes[i] = stored(i / 2) >> i % 2 * 4 & 0x0f0f0f0f;
        if constexpr (Table) bytes[i] = look_up_bytes(table, bytes[i]);
        if constexpr (Bits == 5)
          bytes[i] |= (i < 4 ? stored(4) << (4 - i) : stored(4) >> (i - 4)) & 0x10101010;
      }
    }
  }

  static OCTAVO_INLINE void pack(uint8_t* unit, const Uints* codes) {
    Uints stored[Bits] = {};
    OCTAVO_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (Bits == 8) {
        stored[i] = codes[i];
      } else if constexpr (Bits == 6) {
        const Uints top = codes[i | 3] >> i % 4 * 2 & 0x03030303;
        if (i % 4 < 3) stored[i - i / 4] = codes[i] | top << 6;
      } else {
        stored[i / 2] |= (codes[i] & 0x0f0f0f0f) << i % 2 * 4;
        if constexpr (Bits == 5) stored[4] |= (codes[i] >> 4 & 0x01010101) << i;
      }
    }
    memcpy(unit, stored, kSize);
  }
};

// Which scales a matrix has besides the one of each output.
enum class Scaled { nothing, groups, super_blocks };

// One kind of matrix. Its inputs are multiplied in blocks of `Units` units: 32 inputs, or 16 where
// `with_kind` says so.
template <class C, int Units, bool Offsets, Scaled S = Scaled::groups>
struct Kind : C {
  static constexpr int kUnits = Units, kBlock = Units * kUnit, kBlockSize = Units * C::kSize;
  static constexpr bool kOffsets = Offsets, kGroups = S != Scaled::nothing,
                        kSuperBlocks = S == Scaled::super_blocks;
  // The header's parts, in bytes: its float16s, and each group's multipliers.
  static constexpr int kFloatBytes = kScaleBytes * (kGroups + Offsets),
                       kMultiplierBytes = kFloatBytes / 2;
  static constexpr int kHeader =
      kFloatBytes + (kSuperBlocks ? kSuperBlock / kBlock * kMultiplierBytes : 0);
  // Whether a block is summed in int16. Where groups of 32 each use a byte's whole range, as in
  // Q8_0 and IQ4_XS, that would take too many bits from the inputs.
  static constexpr bool kShortSums =
      kHasShortSums && !(kGroups && (C::kBits == 8 || (C::kTable && Units > 1)));
  // Whether inputs of up to 127 could then overflow a sum, and so must be scaled down.
  static constexpr bool kLimitsInputs = kShortSums && C::kZero * 127 * kBlock / 2 > INT16_MAX;

  static int blocks_per_section(const LowBit& form) {
    return kGroups ? (kSuperBlocks ? kSuperBlock : form.group) / kBlock : 1;
  }
  static size_t section_bytes(const LowBit& form) {
    return kHeader + blocks_per_section(form) * kBlockSize;
  }
  // The sections cover the padding of the input's rows too.
  static uint8_t* tile_of(const Weight& weight, int tile) {
    const int blocks = round_up(weight.inputs, kPadding) / kBlock;
    const size_t sections = ceil_div(blocks, blocks_per_section(weight.low_bit));
    return weight.data + tile * sections * section_bytes(weight.low_bit);
  }

  // The scales of one half of a tile, in a section's `block`-th block.
  static OCTAVO_INLINE Floats scales(const uint8_t* header, int block, int half) {
    if constexpr (!kGroups) return splat(1);
    const Floats scale = widen_float16(header + half * kScaleBytes / 2);
    if constexpr (!kSuperBlocks) return scale;
    return scale * widen_int8(header + kFloatBytes + block * kMultiplierBytes + half * kLanes);
  }
  static OCTAVO_INLINE Floats offsets(const uint8_t* header, int block, int half) {
    if constexpr (!Offsets) return Floats{};
    const Floats offset = widen_float16(header + kScaleBytes + half * kScaleBytes / 2);
    if constexpr (!kSuperBlocks) return offset;
    const Floats minimum = offset * widen_int8(header + kFloatBytes + block * kMultiplierBytes +
                                               kTile + half * kLanes);
    return fma(scales(header, block, half), splat(C::kZero), minimum);
  }
};

// Calls body(Kind<…>()) with the matrix's kind. cpu.py allows super-blocks only for these four.
template <class Body>
OCTAVO_INLINE void with_kind(const LowBit& form, Body body) {
  if (!form.group) return body(Kind<Codes<8, false>, 2, false, Scaled::nothing>());
  if (form.has_super_blocks) {
    constexpr Scaled supers = Scaled::super_blocks;
    if (form.table) return body(Kind<Codes<4, true>, 2, false, supers>());      // IQ4_XS
    if (form.bits == 4) return body(Kind<Codes<4, false>, 2, true, supers>());  // Q4_K
    if (form.bits == 5) return body(Kind<Codes<5, false>, 2, true, supers>());  // Q5_K
    return body(Kind<Codes<6, false>, 1, false, supers>());                     // Q6_K
  }
  auto with = [&](auto codes) {
    using C = decltype(codes);
    // A table's levels may be large, and an int16 sum of half as many leaves the inputs more bits.
    const bool is_small = form.group == kUnit || (C::kTable && kHasShortSums);
    if constexpr (!C::kTable)
      if (form.has_offsets) return is_small ? body(Kind<C, 1, true>()) : body(Kind<C, 2, true>());
    is_small ? body(Kind<C, 1, false>()) : body(Kind<C, 2, false>());
  };
  if (form.table) return with(Codes<4, true>());
  if (form.bits == 4) return with(Codes<4, false>());
  if (form.bits == 5) return with(Codes<5, false>());
  if (form.bits == 6) return with(Codes<6, false>());
  with(Codes<8, false>());
}

// The table of levels, repeated in each 16 bytes of a vector.
OCTAVO_INLINE Uints table_of(const LowBit& form) {
  Uints table = {};
  for (int at = 0; form.table && at < kVectorBytes; at += 16)
    memcpy((uint8_t*)&table + at, form.table, 16);
  return table;
}

// Raises the matrix's `max_squares` to the largest that a packed tile has. A block's halves are
// those of dot_quads' int16 sums.
template <class K>
void update_max_squares(const Weight& weight, int tile) {
  const int section = K::blocks_per_section(weight.low_bit) * K::kBlock;
  const Uints table = table_of(weight.low_bit);
  const uint8_t* at = K::tile_of(weight, tile);
  Ints largest = {};
  for (int first = 0; first < weight.inputs; first += K::kBlock) {
    if (first % section == 0) at += K::kHeader;
    Ints squares[2][2] = {};  // [half of the tile][half of the block]
    for (int input = first; input < min(weight.inputs, first + K::kBlock); input += kUnit) {
      Uints bytes[8];
      K::unpack(at, table, bytes), at += K::kSize;
      OCTAVO_UNROLL
      for (int i = 0; i < 32; ++i) {
        const Ints level = (Ints)(bytes[i / 4] >> i % 4 * 8 & 255) - K::kZero;
        squares[i / 4 % 2][i % 4 / 2] += level * level;
      }
    }
    for (int i = 0; i < 4; ++i) largest = max(largest, squares[i / 2][i % 2]);
  }
  const int32_t found = max_lanes(to_floats(largest));
  int32_t* const known = weight.low_bit.max_squares;
  int32_t seen = 0;
  while (seen < found && !__atomic_compare_exchange_n(known, &seen, found, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

// The source has signed codes, and its inputs are a multiple of kUnit. The weight's memory is zero.
template <class K>
void pack_low_bit_tile(const Pack& a, int index) {
  using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
  const Weight& weight = a.weight;
  const LowBit& form = weight.low_bit;
  const int tile = a.expert * tiles_of(weight) + index;
  const int blocks = K::blocks_per_section(form), size = blocks * K::kBlock;
  const int sections = ceil_div(weight.inputs, size);
  int outputs[kTile];
  for (int place = 0; place < kTile; ++place) {
    const int output = output_at(weight, index, place / kLanes, place % kLanes);
    outputs[place] = max(output, 0);
    if (output < 0) continue;  // its scale and bias stay zero
    scales_of(weight, tile)[place] = a.scales[output];
    if (weight.bias) weight.bias[tile * kTile + place] = a.bias[output];
  }
  for (int section = 0; section < sections; ++section) {
    uint8_t* out = K::tile_of(weight, tile) + section * K::section_bytes(form);
    for (int place = 0; place < kTile; ++place) {
      const size_t at = size_t(outputs[place]) * sections + section;
      if (K::kGroups) store(out + 2 * place, a.group_scales[at]);
      if (K::kOffsets) store(out + kScaleBytes + 2 * place, a.group_offsets[at]);
      for (int block = 0; K::kSuperBlocks && block < blocks; ++block)
        for (int part = 0; part <= K::kOffsets; ++part)
          out[K::kFloatBytes + block * K::kMultiplierBytes + part * kTile + place] =
              a.multipliers[2 * (at * blocks + block) + part];
    }
    out += K::kHeader;
    const int end = min(weight.inputs, (section + 1) * size);
    for (int input = section * size; input < end; input += kUnit, out += K::kSize) {
      uint32_t quads[4][kTile];
      for (int place = 0; place < kTile; ++place) {
        const uint8_t* const row = a.source + size_t(outputs[place]) * weight.inputs + input;
        for (int step = 0; step < 4; ++step) quads[step][place] = load<uint32_t>(row + 4 * step);
      }
      Uints codes[8];
      for (int i = 0; i < 8; ++i)
        codes[i] =
            (Uints)(load<Bytes>(&quads[i / 2][i % 2 * kLanes]) + uint8_t(1 << (form.bits - 1)));
      K::pack(out, codes);
    }
  }
  if constexpr (K::kLimitsInputs) update_max_squares<K>(weight, tile);
}

// Dequantises one output's row of a matrix whose inputs are in their own order.
template <class K>
void read_low_bit_row(const Weight& weight, int output, float* out) {
  const LowBit& form = weight.low_bit;
  const int tile = output / kTile, half = output % kTile / kLanes, lane = output % kLanes;
  const float row_scale = scales_of(weight, tile)[output % kTile];
  const int size = K::blocks_per_section(form) * K::kBlock;
  for (int input = 0; input < weight.inputs; input += kUnit) {
    const uint8_t* const header = K::tile_of(weight, tile) + input / size * K::section_bytes(form);
    const float scale = K::scales(header, input % size / K::kBlock, half)[lane];
    const float offset = K::offsets(header, input % size / K::kBlock, half)[lane];
    Uints bytes[8];
    K::unpack(header + K::kHeader + input % size / kUnit * K::kSize, table_of(form), bytes);
    for (int i = 0; i < kUnit; ++i) {
      const int level = int(bytes[i / 4 * 2 + half][lane] >> i % 4 * 8 & 255) - K::kZero;
      out[input + i] = (level * scale + offset) * row_scale;
    }
  }
}

constexpr Kernel<Pack> kLowBitPack = {
    [](const Pack& a) { return tiles_of(a.weight); },
    [](const Pack& a, Task& task) {
      with_kind(a.weight.low_bit,
                [&](auto kind) { pack_low_bit_tile<decltype(kind)>(a, task.index); });
    },
};

constexpr Kernel<Embed> kLowBitEmbed = {
    [](const Embed& a) { return int(*a.out.count); },
    [](const Embed& a, Task& task) {
      with_kind(a.table.low_bit, [&](auto kind) {
        read_low_bit_row<decltype(kind)>(a.table, token_of(a, task.index),
                                         row_of(a.out, task.index));
      });
    },
};

}  // namespace
}  // namespace octavo
