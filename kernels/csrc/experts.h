// Routes tokens to experts, and sums what comes back in order of choice.
//
// The pairs are sorted by expert and cut into blocks, which are the matmul's tasks.
#pragma once

#include "rowwise.h"

namespace octavo {
namespace {

constexpr int kBlockRows = 8 * kRows;

struct Block {
  int expert, first, rows;
};

// Tasks are counted before the routing is known.
inline int most_blocks(const Routing& routing, int pairs) {
  const int experts = min(routing.experts, pairs);
  return experts + (pairs - experts) / kBlockRows;
}

// A thread whose task was taken over may read a later layer's list, and must stay in bounds.
inline Block find_block(const Routing& routing, int pairs, int index) {
  const volatile int32_t* const blocks = routing.blocks;
  if (index >= blocks[0]) return {};
  const int first = blocks[3 * index + 2];
  return {blocks[3 * index + 1], first, min<int>(blocks[3 * index + 3], pairs - first)};
}

inline void choose_row(const Route& a, int row, void* scratch) {
  const int experts = a.routing.experts, choices = a.routing.choices;
  const float* const logits = row_of(a.logits, row);
  float *const left = (float*)scratch, *const shares = left + a.logits.stride;
  int32_t* const chosen = a.routing.chosen + row * choices;
  // Even a row of NaN must name real experts. Its weights carry the NaN on.
  for (int expert = 0; expert < experts; ++expert) left[expert] = max(logits[expert], -3e38f);
  for (int choice = 0; choice < choices; ++choice) {
    int best = 0;
    for (int expert = 1; expert < experts; ++expert)
      if (left[expert] > left[best]) best = expert;
    chosen[choice] = best, left[best] = -kInfinity;
  }
  for (int i = 0; i < experts; i += kLanes)
    store(shares + i, exp2((load(logits + i) - logits[chosen[0]]) * kLog2e));
  float total = 0;
  for (int i = 0; i < (a.normalize ? choices : experts); ++i)
    total += shares[a.normalize ? chosen[i] : i];
  for (int choice = 0; choice < choices; ++choice)
    a.routing.weights[row * choices + choice] = shares[chosen[choice]] / total;
}

inline void sort_pairs(const Route& a, Task& task) {
  const Routing& routing = a.routing;
  const int pairs = *a.logits.count * routing.choices;
  int32_t* const places = (int32_t*)task.scratch;
  memset(places, 0, routing.experts * sizeof(int32_t));
  for (int pair = 0; pair < pairs; ++pair) ++places[routing.chosen[pair]];
  int blocks = 0;
  for (int expert = 0, first = 0; expert < routing.experts; ++expert) {
    int left = places[expert];
    places[expert] = first;
    for (int parts = ceil_div(left, kBlockRows); parts; --parts) {
      const Block block = {expert, first, ceil_div(left, parts)};
      store(routing.blocks + 1 + 3 * blocks++, block);
      first += block.rows, left -= block.rows;
    }
  }
  routing.blocks[0] = blocks;
  for (int pair = 0; pair < pairs; ++pair) routing.order[places[routing.chosen[pair]]++] = pair;
}

inline void mix_row(const Mix& a, int row, void*) {
  const int choices = a.routing.choices, first = row * choices;
  Floats gate = splat(1);
  if (a.logits.width > a.routing.experts)
    gate = times_sigmoid(gate, splat(row_of(a.logits, row)[a.logits.width - 1]));
  for (int i = 0; i < a.out.width; i += kLanes) {
    Floats total = {};
    for (int pair = first; pair < first + choices; ++pair)
      total = fma(splat(a.routing.weights[pair]), load(row_of(a.routed, pair) + i), total);
    if (a.shared) total = fma(gate, load(a.shared + size_t(row) * a.out.stride + i), total);
    store(row_of(a.out, row) + i, select(i + lane_index() < a.out.width, total, Floats{}));
  }
}

constexpr Kernel<Route> kChoose = for_each_row<Route, &Route::logits, choose_row>(
    [](const Route& a) { return 2 * sizeof(float) * a.logits.stride; });
constexpr Kernel<Route> kSort = {
    [](const Route&) { return 1; },
    sort_pairs,
    [](const Route& a) { return sizeof(int32_t) * a.routing.experts; },
};
constexpr Kernel<Mix> kMix = for_each_row<Mix, &Mix::out, mix_row>();

}  // namespace
}  // namespace octavo
