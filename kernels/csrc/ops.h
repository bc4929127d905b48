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

enum class Gate { none, silu, gelu };

// float32 activations, of which the first *count rows are live.
struct Rows {
  float* data;
  int width, stride;
  const int32_t* count;
};

// Matrices of outputs × inputs, one after another, in the tiled layout that weights.h describes.
struct Weight {
  Format format;
  uint8_t* data;
  size_t bytes;
  float* scales;  // [tile][group, if `grouped`][place]; null for the float formats
  float* bias;    // [tile][place], or null
  int outputs, inputs;
  Gate gate;     // how the first half of the outputs gates the second half
  bool grouped;  // each output has a scale for each group of inputs
};

// Each token's experts. A pair is token × choices + choice.
struct Routing {
  int experts, choices;  // 0 for a dense layer
  int32_t* chosen;       // [pairs]
  float* weights;        // [pairs]
  int32_t* order;        // the pairs, sorted by expert
  int32_t* blocks;       // how many, and then of each: its expert, first place in `order` and size
};

enum class CacheFormat { fp8, int16, float32 };  // an element has 1 << format bytes

// One layer's keys and values, in the paged layout that cache.h describes.
struct Cache {
  CacheFormat format;
  uint8_t* data;
  size_t block_stride;  // bytes
  int block_size, heads, head_dim;
  float key_scale, value_scale;  // for FP8
};

// Which sequence and position each row of a step belongs to.
struct Batch {
  const int32_t* sequences;
  const int32_t* row_starts;    // [sequences + 1]
  const int32_t* positions;     // [rows]
  const int32_t* slots;         // [rows] block × block_size + offset
  const int32_t* table_starts;  // [sequences], into `tables`
  const int32_t* tables;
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
  int expert;
  const uint8_t* source;  // row-major
  const float *scales, *bias;
};

struct Embed {
  Rows out;
  Weight table;
  const int32_t *ids, *drawn;
};

struct Gather {
  Rows out, in;
  const int32_t* index;
};

struct Norm {
  Rows out, residual;
  const float* delta;  // times `gain`, added to the residual first, unless null
  const float* weight;
  float eps, gain;
};

struct Scale {
  Rows rows;
  float factor, cap;  // a cap of 0 is none
};

struct Combine {
  Rows out, x, delta;
  Gate gate;
};

struct Linear {
  Rows out, in;
  Weight weight;
  uint32_t* staged;  // the input as the matmul reads it
  Routing routing;
  int sharing;  // pairs that read one row of the input
};

struct Route {
  Routing routing;
  Rows logits;
  bool normalize;
};

struct Mix {
  Rows out, routed;
  Routing routing;
  const float* shared;  // rows like those of `out`, or null
  Rows logits;
};

struct Angles {
  Rows out;
  const int32_t* positions;
  const float* frequencies;
  float amplitude;
};

struct Rotary {
  Rows qkv;
  const float* angles;       // null leaves queries and keys unrotated
  int angles_stride, pairs;  // that rotate, of a head's first dimensions
  const float *query_norm, *key_norm;
  float eps;
  Cache cache;
  Batch batch;
};

struct Attention {
  Rows out, qkv;
  Cache cache;
  Batch batch;
  int window;        // 0 for none
  float scale, cap;  // of the scores; a cap of 0 is none
};

// One Mamba-2 layer's constants.
struct Recurrence {
  int heads, head_dim, state_size, taps;
  const float *filters, *bias;             // [tap][channel] and [channel]
  const float *step_bias, *rates, *skips;  // [head]
  float least_step, most_step;
};

struct Mamba {
  Rows out, projected, convolved;
  Recurrence layer;
  float* states;  // as mamba.h describes
  size_t slot_floats;
  const int32_t* slots;  // [sequences]
  Batch batch;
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
  Kernel<Scale> scale;
  Kernel<Combine> combine;
  Kernel<Linear> stage_input, matmul;
  Kernel<Route> choose, sort;
  Kernel<Mix> mix;
  Kernel<Angles> angles;
  Kernel<Rotary> rotary;
  Kernel<Attention> attention;
  Kernel<Mamba> convolve, scan;
  Kernel<Sample> sample;
};

extern const Kernels portable, neon, avx2, avx512, avx512vnni;

}  // namespace octavo
