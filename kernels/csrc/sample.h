// Samples one token from each row of logits, with temperature, top-k and top-p, and without sorting
// the vocabulary.
//
// A token's weight is exp((logit - largest) / temperature). top_k and then top_p each keep the
// weights from some threshold up, ties included. The sample is taken by the Gumbel-max trick: it is
// the token with the largest weight / -log(u), where u is a hash of the row's key and the token's
// id. A row with NaN or +infinity gives -1.
//
// top_k's threshold is found by bisection. top_p uses rejection sampling: a sample is rejected if
// the heavier tokens reach top_p without it, and the next is taken among those. Each token keeps
// its u, so this ends on the token that a sample after the cut would be.
//
// Layout: one task takes one row, and keeps the remaining weights and their ids in its scratch.
//
// Order of summation: weights are summed in order of id, lane by lane in two vectors, then by
// simd.h's sum_lanes.
#pragma once

#include "simd.h"

namespace octavo {
namespace {

constexpr float kFloorStep = 4;  // what drop_tail divides its floor by in each step

// The tokens that may still be sampled: their weights, zero-padded to whole vectors, and their ids.
struct Candidates {
  float* weights;
  int32_t* ids;  // null while every token is still there
  int count;

  int id(int index) const { return ids ? ids[index] : index; }
  Ints ids_at(int index) const { return ids ? load<Ints>(ids + index) : index + lane_index(); }

  // The number (or the sum) of the weights from `threshold` up.
  template <bool Count>
  float measure(float threshold) const {
    Floats sums[2] = {};
    for (int i = 0; i < count; i += 2 * kLanes)
      for (int half = 0; half < 2; ++half) {
        const Floats weight = load(weights + i + half * kLanes);
        sums[half] += select(weight >= threshold, Count ? splat(1) : weight, Floats{});
      }
    return sum_lanes(sums[0] + sums[1]);
  }

  // Drops the weights below `threshold`.
  void keep_from(float threshold, int32_t* kept_ids) {
    int kept = 0;
    for (int i = 0; i < count; i += kLanes) {
      const Floats weight = load(weights + i);
      const Ints mask = weight >= threshold, id = ids_at(i);
      compress(kept_ids + kept, id, mask);
      kept += compress(weights + kept, (Ints)weight, mask);
    }
    ids = kept_ids, count = kept;
    memset(weights + kept, 0, kPadding * sizeof(float));
  }

  // Lowers a floor in steps until the measure from there up reaches `target`, and drops what lies
  // under it, which is most of the vocabulary. Returns the floor.
  template <bool Count>
  float drop_tail(float target, int32_t* kept_ids) {
    float floor = 1 / kFloorStep;
    while (floor > 0x1p-126f && measure<Count>(floor) < target) floor /= kFloorStep;
    keep_from(floor, kept_ids);
    return floor;
  }

  // Keeps the `k` largest weights, and those that tie with them.
  void keep_top_k(int k, int32_t* kept_ids) {
    // Positive floats order as their bits do.
    auto value = [](int32_t bits) { return load<float>(&bits); };
    const float floor = drop_tail<true>(k, kept_ids), ceiling = floor * kFloorStep;
    int32_t low = load<int32_t>(&floor), high = load<int32_t>(&ceiling) + 1;
    while (high - low > 1) {
      const int32_t middle = low + (high - low) / 2;
      (measure<true>(value(middle)) >= k ? low : high) = middle;
    }
    keep_from(value(low), kept_ids);
  }
};

// MurmurHash3's finalizer. The reference and the Triton kernel use the same hash.
template <class T>
OCTAVO_INLINE T hash32(T x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Returns the index of the candidate with the largest weight / -log(1 - uniform).
inline int gumbel_max(const Candidates& candidates, uint64_t key) {
  int winner = -1;
  float best = 0;
  for (int i = 0; i < candidates.count; i += kLanes) {
    const Uints ids = (Uints)candidates.ids_at(i);
    const Uints bits = hash32(hash32(ids ^ uint32_t(key)) + uint32_t(key >> 32));
    const Floats uniform = (to_floats((Ints)(bits >> 9)) + 0.5f) * 0x1p-23f;
    // -log(1 - uniform) is at least `uniform`, which rules out most tokens without a logarithm.
    const Floats weights = load(candidates.weights + i);
    const Ints may_win = weights > uniform * best;
    if (!any(may_win)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!may_win[lane]) continue;
      const float score = weights[lane] / -__builtin_log1pf(-uniform[lane]);
      if (score > best) best = score, winner = i + lane;
    }
  }
  return winner;
}

// Returns the id of a sample from the fewest top weights that make up `top_p` of the total.
inline int sample_top_p(Candidates& candidates, uint64_t key, float top_p, int32_t* kept_ids) {
  const float target = max(1.f, top_p * candidates.measure<false>(0));
  candidates.drop_tail<false>(target, kept_ids);
  for (;;) {
    const int winner = gumbel_max(candidates, key);
    const float heavier = __builtin_nextafterf(candidates.weights[winner], kInfinity);
    if (candidates.measure<false>(heavier) < target) return candidates.id(winner);
    candidates.keep_from(heavier, kept_ids);
  }
}

inline int sample_row(const Sample& a, int row, float* scratch) {
  const float* const logits = row_of(a.logits, row);
  const int vocabulary = a.logits.width, count = a.logits.stride;
  auto logits_at = [&](int i) {
    if (i + kLanes <= vocabulary) return load(logits + i);
    return select(i + lane_index() < vocabulary, load(logits + i), splat(-kInfinity));
  };
  Floats maxima = splat(-kInfinity);
  Ints is_nan = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = logits_at(i);
    maxima = max(maxima, x), is_nan |= x != x;
  }
  const float max_logit = max_lanes(maxima);
  if (any(is_nan) || max_logit - max_logit != 0) return -1;

  if (!(a.temperature[row] > 1e-30f)) {
    int id = 0;
    while (!any(logits_at(id) == max_logit)) id += kLanes;
    while (logits[id] != max_logit) ++id;
    return id;
  }
  const float logit_scale = kLog2e / a.temperature[row];
  for (int i = 0; i < count; i += kLanes)
    store(scratch + i, exp2((logits_at(i) - max_logit) * logit_scale));
  Candidates candidates = {scratch, nullptr, vocabulary};
  int32_t* const ids = (int32_t*)(scratch + count + kPadding);
  if (a.top_k[row] > 0 && a.top_k[row] < vocabulary) candidates.keep_top_k(a.top_k[row], ids);
  if (a.top_p[row] < 1) return sample_top_p(candidates, a.keys[row], a.top_p[row], ids);
  return candidates.id(gumbel_max(candidates, a.keys[row]));
}

constexpr Kernel<Sample> kSample = {
    [](const Sample& a) { return int(*a.logits.count); },
    [](const Sample& a, Task& task) {
      a.out[task.index] = sample_row(a, task.index, (float*)task.scratch);
    },
    [](const Sample& a) { return 2 * sizeof(float) * (a.logits.stride + kPadding); },
};

}  // namespace
}  // namespace octavo
