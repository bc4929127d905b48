// Mamba-2's causal conv1d and selective scan. Prefill runs the same token-by-token recurrence as
// decode.
//
// Layout: a projected row is [x, B, C][gate][dt of each head]. A sequence's state slot holds, in
// float32:
//   conv state [conv_kernel - 1][channel]      the convolution's last inputs, oldest first
//   SSM state  [head][strip][state_size][32]   a strip is 32 of a head's dimensions
// A sequence at position 0 starts from zeros, whatever its slot held.
//
// Order of summation: the convolution adds the bias and then its inputs from the oldest. The scan
// adds D × x and then the state's elements from index 0 up. Nothing depends on where a chunk ends.
#pragma once

#include "rowwise.h"

namespace octavo {
namespace {

constexpr int kChannelsPerTask = 256, kStripVectors = kPadding / kLanes;

inline int inner_of(const MambaParams& layer) { return layer.heads * layer.head_dim; }
inline int channels_of(const MambaParams& layer) { return inner_of(layer) + 2 * layer.state_size; }
inline int strips_of(const MambaParams& layer) { return ceil_div(layer.head_dim, kPadding); }

// One sequence's rows in this step, and its state slot. It is `fresh` if it starts at position 0.
struct Chunk {
  int row, tokens;
  bool fresh;
  float* slot;

  Chunk(const Mamba& a, int sequence)
      : row(a.batch.row_starts[sequence]),
        tokens(a.batch.row_starts[sequence + 1] - row),
        fresh(a.batch.positions[row] == 0),
        slot(a.states + a.slots[sequence] * a.slot_floats) {}
};

// A task convolves some channels of one sequence.
inline void causal_conv1d(const Mamba& a, Task& task) {
  const int channels = channels_of(a.layer), stride = round_up(channels, kPadding);
  const int parts = ceil_div(channels, kChannelsPerTask), history = a.layer.conv_kernel - 1;
  const int begin = task.index % parts * kChannelsPerTask;
  const int end = min(channels, begin + kChannelsPerTask);
  const Chunk s(a, task.index / parts);
  const size_t bytes = (end - begin) * sizeof(float);
  auto input = [&](int token) {
    return token < 0 ? s.slot + (history + token) * stride : row_of(a.projected, s.row + token);
  };
  if (s.fresh)
    for (int token = -history; token < 0; ++token) memset(input(token) + begin, 0, bytes);
  for (int token = 0; token < s.tokens; ++token)
    for (int i = begin; i < end; i += kLanes) {
      Floats sum = load(a.layer.conv_bias + i);
      for (int tap = 0; tap <= history; ++tap)
        sum = fma(load(a.layer.conv_weight + tap * channels + i),
                  load(input(token - history + tap) + i), sum);
      store(row_of(a.convolved, s.row + token) + i,
            select(i + lane_index() < channels, times_sigmoid(sum, sum), Floats{}));
    }
  for (int token = -history; token < 0; ++token)
    memcpy(input(token) + begin, input(s.tokens + token) + begin, bytes);
}

// A task scans one strip of one head of one sequence.
inline void selective_scan(const Mamba& a, Task& task) {
  const MambaParams& layer = a.layer;
  const int strips = strips_of(layer), each = layer.heads * strips, size = layer.state_size;
  const int head = task.index % each / strips, within = task.index % strips * kPadding;
  const int first = head * layer.head_dim + within, inner = inner_of(layer);
  const size_t bytes = min(kPadding, layer.head_dim - within) * sizeof(float);
  const Chunk s(a, task.index / each);
  float* const state = s.slot + (layer.conv_kernel - 1) * round_up(channels_of(layer), kPadding) +
                       size_t(task.index % each) * size * kPadding;
  if (s.fresh) memset(state, 0, size * kPadding * sizeof(float));
  float x[kPadding] = {}, gate[kPadding] = {}, out[kPadding];
  for (int row = s.row; row < s.row + s.tokens; ++row) {
    const float* const gates = row_of(a.projected, row) + channels_of(layer);
    const float *const convolved = row_of(a.convolved, row), *const b = convolved + inner;
    memcpy(x, convolved + first, bytes), memcpy(gate, gates + first, bytes);
    float dt = gates[inner + head] + layer.dt_bias[head];
    if (dt < 20) dt = __builtin_log1pf(__builtin_expf(dt));
    dt = min(layer.dt_max, max(layer.dt_min, dt));
    const Floats decay = splat(__builtin_expf(dt * layer.A[head]));
    Floats inputs[kStripVectors], sums[kStripVectors];
    for (int v = 0; v < kStripVectors; ++v)
      inputs[v] = load(x + v * kLanes) * dt, sums[v] = load(x + v * kLanes) * layer.D[head];
    for (int n = 0; n < size; ++n) {
      const Floats in = splat(b[n]), read = splat(b[size + n]);
      OCTAVO_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        float* const at = state + n * kPadding + v * kLanes;
        const Floats value = fma(load(at), decay, inputs[v] * in);
        store(at, value);
        sums[v] = fma(value, read, sums[v]);
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats z = load(gate + v * kLanes);
      store(out + v * kLanes, times_sigmoid(z, z) * sums[v]);
    }
    memcpy(row_of(a.out, row) + first, out, bytes);
  }
}

constexpr Kernel<Mamba> kCausalConv1d = {
    [](const Mamba& a) {
      return *a.batch.sequences * ceil_div(channels_of(a.layer), kChannelsPerTask);
    },
    causal_conv1d,
};
constexpr Kernel<Mamba> kSelectiveScan = {
    [](const Mamba& a) { return *a.batch.sequences * a.layer.heads * strips_of(a.layer); },
    selective_scan,
};

}  // namespace
}  // namespace octavo
