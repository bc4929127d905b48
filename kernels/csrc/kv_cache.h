// The layout of the paged KV cache, and the kernel that applies QK-norm and RoPE and then writes
// each token's key and value to the cache.
//
// Layout: a block is [head][page], and a page holds 16 tokens of one head, in the 32-bit lanes of
// dot.h:
//   keys    [dimension lane][token]         a lane is one float32 dimension, or two int16 ones
//   values  [slice][token lane][dimension]  a lane is one float32 token, or two int16 ones, and a
//                                           slice is 16 dimensions
//   key scales [token], value scales [token]    absent from a float32 cache
// Dimensions are zero-padded to a multiple of 32. A latent cache has neither values nor value
// scales. Its keys are rounded as values are, since attention reads them as both.
//
// An FP8 page has one byte in place of each int16, in the code and order that weights.h widens
// from. A token's scale is the layer's scale times a power of two. So values round as they would
// under the layer's scale, but never saturate.
//
// Order of summation: the only sums are norms of one head, taken by simd.h's sum_of_squares.
#pragma once

#include "quantize.h"
#include "rowwise.h"

namespace octavo {
namespace {

// Queries, keys and a span's softmax weights are scaled to this L2 norm, and a value to a largest
// element of 4095. Over a span of 256 tokens, 32700 × 4095 × √256 stays below 2^31.
constexpr float kUnitNorm = 32700, kValueLimit = 4095;
constexpr int kSpan = 256;

// The L2 norm that a query, or a span's softmax weights, of `count` elements is scaled to, so that
// its int32 dot product with the cache cannot overflow. Widened FP8 is at most 28672, and 2^31 /
// 28672 is 74898. The norm must leave room for √count such elements, and for its own rounding.
inline float operand_norm(CacheFormat format, int count) {
  const float root = __builtin_sqrtf(count);
  return format == CacheFormat::fp8 ? 74800 / root - root : kUnitNorm;
}

// As operand_norm, for a query. An int16 latent key has elements of up to 4095, in place of a norm.
inline float query_norm(const Cache& cache, int count) {
  const float root = __builtin_sqrtf(count), norm = operand_norm(cache.format, count);
  return cache.latent ? min(norm, 524000 / root - root) : norm;
}

// Keys and values both lie in rows of 16 lanes, and one step of attention's products reads one row.
constexpr int kRowBytes = 4 * kPageSlots;

// Where one dimension of one token lane lies among a page's values, in bytes. A lane has `PerLane`
// tokens.
template <int PerLane>
constexpr unsigned value_offset(unsigned lane, unsigned dim) {
  return (dim / kPageSlots * (kPageSlots / PerLane) + lane) * kRowBytes + dim % kPageSlots * 4;
}

// The offsets of the parts of one page.
struct PageLayout {
  int dims;
  size_t values, key_scales, value_scales, size;  // in bytes from the page's start

  PageLayout(int head_dim, CacheFormat format, bool latent = false)
      : dims(round_up(head_dim, kPadding)), values(kPageSlots * dims << int(format)) {
    const int parts = latent ? 1 : 2;
    const size_t scales = format == CacheFormat::float32 ? 0 : kPageSlots * sizeof(float);
    key_scales = parts * values, value_scales = key_scales + scales;
    size = parts * (values + scales);
  }
  explicit PageLayout(const Cache& cache)
      : PageLayout(cache.head_dim, cache.format, cache.latent) {}

  uint8_t* page(const Cache& cache, int block, int head, int offset) const {
    return cache.data + block * cache.block_stride +
           (head * cache.block_size + offset) / kPageSlots * size;
  }
};

OCTAVO_INLINE void copy_padded(float* out, const float* head, int head_dim) {
  const int whole = head_dim / kPadding * kPadding;
  for (int i = 0; i < whole; i += kLanes) store(out + i, load(head + i));
  if (whole == head_dim) return;
  memset(out + whole, 0, kPadding * sizeof(float));
  memcpy(out + whole, head + whole, (head_dim - whole) * sizeof(float));
}

// Applies RMSNorm (if `norm` is given) and RoPE to one head in place. Dimension i pairs with i +
// pairs, as in GPT-NeoX.
inline void rotate(const Rotary& a, int row, float* head, const float* norm, float* padded) {
  const int head_dim = a.cache.head_dim, half = a.pairs;
  if (norm) {
    copy_padded(padded, head, head_dim);
    rms_norm(padded, padded, norm, head_dim, a.eps);
    memcpy(head, padded, head_dim * sizeof(float));
  }
  if (!a.cos_sin) return;
  const float* __restrict const cos = a.cos_sin + size_t(row) * a.cos_sin_stride;
  const float* __restrict const sin = cos + half;
  float* __restrict const first = head, * __restrict const second = head + half;
  for (int i = 0; i < half; ++i) {
    const float x = first[i], y = second[i];
    first[i] = x * cos[i] - y * sin[i];
    second[i] = y * cos[i] + x * sin[i];
  }
}

// Copies a page's keys into its values, which have the transposed layout.
inline void values_from_keys(uint8_t* page, const PageLayout& layout, CacheFormat format) {
  uint8_t* const values = page + layout.values;
  if (format == CacheFormat::float32) {
    for (int token = 0; token < kPageSlots; ++token)
      for (int i = 0; i < layout.dims; ++i)
        memcpy(values + value_offset<1>(token, i), page + (i * kPageSlots + token) * 4, 4);
    return;
  }
  // A word is two dimensions of two tokens. Swapping its middle int16s transposes those.
  using Words = uint64_t __attribute__((vector_size(sizeof(Floats))));
  constexpr int words = kLanes / 2;
  for (int lane = 0; lane < layout.dims / 2; ++lane)
    for (int first = 0; first < kPageSlots / 2; first += words) {
      const Words x = load<Words>(page + (lane * kPageSlots + 2 * first) * 4);
      const Words change = (x ^ x >> 16) & 0xffff0000, swapped = x ^ change ^ change << 16;
      OCTAVO_UNROLL
      for (int i = 0; i < words; ++i)
        store<uint64_t>(values + value_offset<2>(first + i, 2 * lane), swapped[i]);
    }
}

// Writes an FP8 page or a latent one in the layout that attention reads: with both keys and values,
// and with int16 in place of FP8.
inline void unpack_page(uint8_t* out, const PageLayout& wide, const uint8_t* page,
                        const PageLayout& stored, const Cache& cache) {
  if (cache.format != CacheFormat::fp8)
    memcpy(out, page, stored.key_scales);
  else
    for (size_t at = 0; at < stored.key_scales; at += sizeof(Ints)) {
      Ints low, high;
      widen_fp8(load<Ushorts>(page + at), low, high);
      store(out + 2 * at, low), store(out + 2 * at + sizeof(Ints), high);
    }
  const size_t scales = stored.size - stored.key_scales;
  memcpy(out + wide.key_scales, page + stored.key_scales, scales);
  if (!cache.latent) return;
  memcpy(out + wide.value_scales, page + stored.key_scales, scales);
  values_from_keys(out, wide, cache.format);
}

// Quantises one head to FP8 and returns its scale. Element i is stored in the byte that widens to
// the int16 at index place(i). The scale is NaN if any element is not finite.
template <class Place>
float write_fp8(uint8_t* out, const float* x, int dims, float layer_scale, Place place) {
  const float min_scale = max(max_abs(x, dims) / layer_scale * (1.0001f / 448), 1e-30f);
  const int32_t power = (load<int32_t>(&min_scale) + 0x7fffff) & 0x7f800000;
  const float scale = layer_scale * load<float>(&power);
  Floats nan_check = {};
  for (int i = 0; i < dims; i += kLanes) {
    const Ints codes = fp8_codes(load(x + i) / scale);
    nan_check += load(x + i) * 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const unsigned at = place(i + lane), within = at % (2 * kTile);
      out[at - within + within % kTile * 2 + within / kTile] =
          kFp8Codes.stored[0][codes[lane] & 255];
    }
  }
  return scale / kFp8One + sum_lanes(nan_check);
}

// Writes one token's key and value for one head into its slot of the cache.
inline void write_token(const Cache& cache, int slot, int head, const float* key,
                        const float* value, float* padded) {
  const PageLayout layout(cache);
  const int dims = layout.dims, token = slot % kPageSlots;
  uint8_t* const page = layout.page(cache, slot / cache.block_size, head, slot % cache.block_size);
  copy_padded(padded, key, cache.head_dim);
  if (cache.format == CacheFormat::fp8) {
    auto key_place = [&](int i) { return (i / 2 * kPageSlots + token) * 2 + i % 2; };
    auto value_place = [&](int i) { return value_offset<2>(token / 2, i) / 2 + token % 2; };
    store(page + layout.key_scales + token * 4,
          write_fp8(page, padded, dims, cache.key_scale, key_place));
    if (cache.latent) return;
    copy_padded(padded, value, cache.head_dim);
    store(page + layout.value_scales + token * 4,
          write_fp8(page + layout.values, padded, dims, cache.value_scale, value_place));
    return;
  }
  if (cache.format == CacheFormat::float32) {
    for (int i = 0; i < dims; ++i) store(page + (i * kPageSlots + token) * 4, padded[i]);
    if (cache.latent) return;
    copy_padded(padded, value, cache.head_dim);
    for (int i = 0; i < dims; i += kLanes)
      store(page + layout.values + value_offset<1>(token, i), load(padded + i));
    return;
  }
  int16_t* const rounded = (int16_t*)(padded + dims);
  const float norm = __builtin_sqrtf(sum_of_squares(padded, dims));
  const float size = cache.latent ? max_abs(padded, dims) + norm * 0 : norm;  // keeps a NaN
  store(page + layout.key_scales + token * 4,
        to_int16(rounded, padded, dims, size, cache.latent ? kValueLimit : kUnitNorm));
  for (int i = 0; i < dims / 2; ++i)
    memcpy(page + (i * kPageSlots + token) * 4, rounded + 2 * i, 4);
  if (cache.latent) return;

  copy_padded(padded, value, cache.head_dim);
  store(page + layout.value_scales + token * 4,
        to_int16(rounded, padded, dims, max_abs(padded, dims), kValueLimit));
  for (int slice = 0; slice < dims; slice += kPageSlots) {
    uint8_t* const pairs = page + layout.values + value_offset<2>(token / 2, slice) + token % 2 * 2;
    for (int i = 0; i < kPageSlots; ++i) store(pairs + i * 4, rounded[slice + i]);
  }
}

inline void rotary_row(const Rotary& a, int row, void* scratch) {
  const int head_dim = a.cache.head_dim, kv_width = a.cache.heads * head_dim;
  float* const queries = row_of(a.qkv, row);
  const int cached = !a.batch.slots ? 0 : a.cache.latent ? kv_width : 2 * kv_width;
  float* const keys = queries + a.qkv.width - cached;
  for (float* query = queries; query < keys; query += head_dim)
    rotate(a, row, query, a.query_norm, (float*)scratch);
  if (!cached) return;
  if (const int periods = a.query_beta ? a.batch.positions[row] / a.query_period : 0) {
    const float factor = 1 + a.query_beta * __builtin_logf(1 + periods);
    for (float* at = queries; at < keys; ++at) *at *= factor;
  }
  for (int head = 0; head < a.cache.heads; ++head) {
    float* const key = keys + head * head_dim;
    rotate(a, row, key, a.key_norm, (float*)scratch);
    write_token(a.cache, a.batch.slots[row], head, key, key + kv_width, (float*)scratch);
  }
}

constexpr Kernel<Rotary> kRotary = for_each_row<Rotary, &Rotary::qkv, rotary_row>(
    [](const Rotary& a) { return 2 * sizeof(float) * PageLayout(a.cache).dims; });

}  // namespace
}  // namespace octavo
