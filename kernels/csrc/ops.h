// The arguments of each op, and the table of kernels that one instruction set provides.
//
// Arguments are recorded once and replayed, so whatever varies from step to step (row counts,
// positions, block tables) is behind a pointer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo {

enum class Format { fp8, int8, bfloat16, float16, float32 };

constexpr int kGroup = 128;     // inputs of a linear layer that share one activation scale
constexpr int kPageSlots = 16;  // tokens in one page of the KV cache
constexpr int kPadding = 32;    // every row of floats is zero-padded to a multiple of this

// float32 activations, of which the first *count rows are live.
struct Rows {
  float* data;
  int width, stride;
  const int32_t* count;
};

// A matrix of outputs × inputs in the tiled layout that weights.h describes.
struct Weight {
  Format format;
  uint8_t* data;
  size_t bytes;
  float* scales;  // one for each output, in tile order; null for the float formats
  float* bias;    // in tile order, or null
  int outputs, inputs;
  bool gated;  // the first half of the outputs are gates for the second half
};

// One layer's keys and values, in the paged layout that cache.h describes.
struct Cache {
  bool int16;
  uint8_t* data;
  size_t block_stride;  // bytes
  int block_size, heads, head_dim;
};

// Which sequence and position each row of a step belongs to.
struct Batch {
  const int32_t* sequences;
  const int32_t* row_starts;  // [sequences + 1]
  const int32_t* positions;   // [rows]
  const int32_t* slots;       // [rows] block × block_size + offset
  const int32_t* block_tables;
  int table_stride;
};

struct Quantize {
  Format from, to;
  const uint8_t* source;
  uint8_t* codes;
  float* scales;
  int outputs, inputs;
};

struct Pack {
  Weight weight;
  const uint8_t* source;  // row-major
  const float *scales, *bias;
};

struct Embed {
  Rows out;
  Weight table;
  const int32_t* ids;
};

struct Gather {
  Rows out, in;
  const int32_t* index;
};

struct Norm {
  Rows out, residual;
  const float* delta;  // added to the residual first, unless null
  const float* weight;
  float eps;
};

struct Linear {
  Rows out, in;
  Weight weight;
  uint32_t* staged;  // the input as the matmul reads it
};

struct Angles {
  Rows out;
  const int32_t* positions;
  const float* frequencies;
  float amplitude;
};

struct Rotary {
  Rows qkv;
  const float* angles;  // null leaves queries and keys unrotated
  int angles_stride;
  const float *query_norm, *key_norm;
  float eps;
  Cache cache;
  Batch batch;
};

struct Attention {
  Rows out, qkv;
  Cache cache;
  Batch batch;
  int window;  // 0 for none
};

struct Sample {
  int32_t* out;
  Rows logits;
  const float *temperature, *top_p;
  const int32_t* top_k;
  const uint64_t* keys;
};

struct Task {
  int index;
  void* scratch;  // the thread's own, aligned to 64 bytes

  // A kernel that `commits` calls this once, before its first write outside `scratch`. False means
  // that another thread has done the task: the inputs may have changed since, so write nothing.
  virtual bool commit() = 0;

 protected:
  ~Task() = default;
};

// A kernel splits its work into independent tasks. No result depends on which thread runs which.
template <class Args>
struct Kernel {
  int (*tasks)(const Args&);
  void (*run)(const Args&, Task&);
  size_t (*scratch_bytes)(const Args&) = nullptr;
  bool commits = false;
};

struct Kernels {
  const char* name;
  int lanes;
  Kernel<Quantize> quantize;
  Kernel<Pack> pack;
  Kernel<Embed> embed;
  Kernel<Gather> gather;
  Kernel<Norm> norm;
  Kernel<Linear> stage_input, matmul;
  Kernel<Angles> angles;
  Kernel<Rotary> rotary;
  Kernel<Attention> attention;
  Kernel<Sample> sample;
};

extern const Kernels portable, avx2, avx512, avx512vnni;

}  // namespace octavo
