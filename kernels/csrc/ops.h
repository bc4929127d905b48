// Declares the arguments of each op, and the table of kernels that one instruction set provides.
//
// octavo_kernels/ops.py defines what each op computes. Every kernel is batch invariant: it sums
// each output element in one fixed order, which its header gives, whatever the batch size or thread
// count.
//
// Arguments are recorded once and replayed, so whatever varies from step to step (row counts,
// positions, block tables) is behind a pointer.
#pragma once

#include <cstddef>
#include <cstdint>

namespace octavo {

// The element type of a weight.
enum class Format { fp8, int8, bfloat16, float16, float32 };

constexpr int kGroup = 128;       // inputs of a GEMM that share one activation scale
constexpr int kSuperBlock = 256;  // inputs of a K-quant whose groups share a float16 scale
constexpr int kPageSlots = 16;    // tokens in one page of the KV cache
constexpr int kPadding = 32;      // every row of floats is zero-padded to a multiple of this

// How gates multiply values. simd.h's apply_gate defines each.
enum class Gate { none, silu, gelu, clamped_silu, sigmoid, relu };

// A buffer of float32 activations. Only the first *count rows are in use (live).
struct Rows {
  float* data;
  int width, stride;
  const int32_t* count;
};

// `groups` runs of `size` floats for each of *count tokens, within a buffer of activations.
struct Columns {
  float* data;
  int size, groups, group_stride, token_stride;
  const int32_t* count;
};

// What a matrix of low-bit codes adds to its Weight. low_bit.h describes its layout.
struct LowBit {
  int bits;   // 0 for any other matrix
  int group;  // 0 if each output has one scale and no other
  bool has_offsets, has_super_blocks;
  const uint8_t* table;  // each code's level plus 128, or null if the codes are integers
  const int32_t* order;  // [expert][padded inputs] the input that each column multiplies, or null
  int32_t* max_squares;  // the largest squared norm of a half block; see low_bit_input.h
};

// One matrix of outputs × inputs, or one for each expert, in the layout that weights.h describes.
struct Weight {
  Format format;
  uint8_t* data;
  size_t bytes;
  float* scales;  // [tile][group, if `grouped`][place]; null for the float formats
  float* bias;    // [tile][place], or null
  int outputs, inputs;
  Gate gate;     // how the first half of the outputs gates the second half
  bool grouped;  // each output has a scale for each group of inputs
  LowBit low_bit;
};

// The experts that an MoE router chose. The (token, expert) pairs are numbered token × top_k +
// rank.
struct Routing {
  int experts, top_k;   // 0 for a dense layer
  int32_t* expert_ids;  // [pairs]
  float* weights;       // [pairs]
  int32_t* order;       // the pairs, sorted by expert
  int32_t* blocks;      // a count, then (expert, first index in `order`, rows) for each block
};

enum class CacheFormat { fp8, int16, float32 };  // an element has 1 << format bytes

// One layer's keys and values, in the paged layout that kv_cache.h describes.
struct Cache {
  CacheFormat format;
  uint8_t* data;
  size_t block_stride;  // bytes
  int block_size, heads, head_dim;
  int latent;                    // if not 0, a key's last `latent` dimensions are its value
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
  const int32_t* state_slots;   // [sequences] the recurrent state that each starts from
  const int32_t* state_stores;  // [rows] the slot that gets the state after a row, or -1
  const int32_t* ends;  // [rows] the position after the last key that each sees; null if causal
};

// Each struct from here to Sample holds the arguments of one op.
struct Quantize {
  Format from, to;
  const uint8_t* source;
  uint8_t* codes;
  float* scales;
  int outputs, inputs;
  int bits, group;  // for low-bit codes; else 0
};

struct Pack {
  Weight weight;
  int expert;
  const uint8_t* source;  // row-major
  const float *scales, *bias;
  const uint16_t *group_scales, *group_offsets;  // float16, of each group or super-block
  const int8_t* multipliers;  // [output][group][scale, minimum], if it has super-blocks
};

struct Embed {
  Rows out;
  Weight table;
  const int32_t *ids, *sampled;
};

struct Gather {
  Rows out, in;
  const int32_t* index;
};

struct RmsNorm {
  Rows out, residual;
  const float* delta;  // times `gain`, added to the residual first, unless null
  const float* weight;
  float eps, gain;
};

struct Scale {
  Rows rows;
  float factor, cap;  // a cap of 0 is none
};

struct AddAndGate {
  Rows out, x, delta;
  Gate gate;
};

struct NormAndGate {
  Columns out, x;
  const float* weight;  // null for no norm
  float eps;
  Columns gates;  // its data is null for no gate
  Gate gate;
};

struct Linear {
  Rows out, in;
  Weight weight;
  uint32_t* staged;  // the input, in the layout that the GEMM's header describes
  Routing routing;
  int pairs_per_row;  // how many (token, expert) pairs read one row of the input
  int threads;
};

struct MoeRoute {
  Routing routing;
  Rows logits;
  bool normalize, sigmoid;
  const float *bias, *scales;  // [expert], or null
  int groups, top_groups;
  float eps;
};

struct MoeSum {
  Rows out, routed;
  Routing routing;
  const float* shared;  // rows like those of `out`, or null
  Rows logits;
};

struct RopeCosSin {
  Rows out;
  const int32_t* positions;
  const float* frequencies;
  float amplitude;
};

struct Rotary {
  Rows qkv;
  const float* cos_sin;       // null leaves queries and keys unrotated
  int cos_sin_stride, pairs;  // a head's first 2 × pairs dimensions are rotated
  const float *query_norm, *key_norm;
  float eps;
  Cache cache;
  Batch batch;  // its slots are null if `qkv` holds only queries
  float query_beta;
  int query_period;
};

struct Attention {
  Rows out, qkv;
  Cache cache;
  Batch batch;
  int window;          // 0 for none
  float scale, cap;    // of the scores; a cap of 0 is none
  const float* sinks;  // [head], or null
  int threads;
  float* partials;  // room for the results of single spans; see attention_tasks.h
  size_t partials_size;
};

// One layer's recurrent states, in the layout that recurrent.h describes.
struct States {
  float* data;
  size_t slot_stride;
};

struct CausalConv1d {
  Rows out, x;
  States states;
  Batch batch;
  int taps;
  const float *weight, *bias;  // [tap][channel] and [channel]
  bool silu;
};

struct SelectiveScan {
  Rows out, projected, convolved;
  States states;
  Batch batch;
  int heads, head_dim, state_size, groups;
  const float *dt_bias, *A, *D;  // [head]
  float dt_min, dt_max;
};

struct GatedDeltaRule {
  Rows out, qkv, rates;
  States states;
  Batch batch;
  int key_heads, heads, key_dim, value_dim;
  const float *dt_bias, *A;  // [head]
};

struct Sample {
  int32_t* out;
  Rows logits;
  const float *temperature, *top_p;
  const int32_t* top_k;
  const uint64_t* keys;
};

// One piece of a kernel's work, which the thread pool gives to one thread.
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

// All the kernels, as compiled for one instruction set. isa.cpp fills this in, in this order.
struct Kernels {
  const char* name;
  int lanes;
  Kernel<Quantize> quantize;
  Kernel<Pack> pack, low_bit_pack;
  Kernel<Embed> embed, low_bit_embed;
  Kernel<Gather> gather;
  Kernel<RmsNorm> rms_norm;
  Kernel<Scale> scale;
  Kernel<AddAndGate> add_and_gate;
  Kernel<NormAndGate> norm_and_gate;
  Kernel<Linear> gemm_input, gemm, low_bit_gemm_input, low_bit_gemm;
  Kernel<MoeRoute> moe_top_k, moe_sort;
  Kernel<MoeSum> moe_sum;
  Kernel<RopeCosSin> rope_cos_sin;
  Kernel<Rotary> rotary;
  Kernel<Attention> attention, merge_spans;
  Kernel<CausalConv1d> causal_conv1d;
  Kernel<SelectiveScan> selective_scan;
  Kernel<GatedDeltaRule> gated_delta_rule;
  Kernel<Sample> sample;
};

extern const Kernels portable, neon, neondot, avx2, avx512, avx512vnni;

}  // namespace octavo
