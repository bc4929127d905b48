// Paged attention: causal softmax(q kᵀ × scale) v, with GQA, a sliding window, sinks and logit
// soft-capping. One kernel serves prefill and decode, with an online softmax as in FlashAttention.
//
// Layout: queries are the first columns of the rows of `qkv`, and keys and values come from the
// pages that kv_cache.h describes. attention_tasks.h says what a task takes. A "query" below is one
// (token, head). An FP8 cache or a latent one is unpacked, a span at a time.
//
// Order of summation: positions are cut into spans of 256, counted from position 0. A span has a
// softmax of its own, in which each score and each weighted sum of values is summed on its own
// (exactly, in int32, for an int16 cache), and the denominator lane by lane. Spans are merged left
// to right under a running maximum, whichever threads computed them. A masked position adds exactly
// zero, so the other queries of a task do not change a query's result: the kernel is batch
// invariant, and chunked prefill gives the same bits as decode.
#pragma once

#include "attention_tasks.h"

namespace octavo {
namespace {

OCTAVO_INLINE const uint8_t* page_at(const Cache& cache, const PageLayout& layout, const Tile& tile,
                                     unsigned position) {
  const unsigned size = cache.block_size;
  return layout.page(cache, tile.blocks[position / size], tile.head, position % size);
}

// Prefetches the pages that a thread will read, one span ahead of it and at the pace of its reads.
// Past the end of a tile it goes on with the next tile's pages. It walks several pages side by
// side, since scattered pages arrive a quarter faster that way than one after another.
class PageFetcher {
 public:
  explicit PageFetcher(const Cache& cache) : cache_(cache), layout_(cache) {}

  void start(const Tile& tile, const Tile& next_tile) {
    tiles_[0] = tile, tiles_[1] = next_tile;
    tile_ = 0, position_ = tile.first / kPageSlots * kPageSlots + kSpan;
  }

  // Fetches about `Bytes` more.
  template <int Bytes>
  OCTAVO_INLINE void advance() {
    constexpr int each = Bytes / kPages;
    if (at_ + each > end_ && !turn_pages()) return;
    OCTAVO_UNROLL
    for (int line = 0; line < each; line += 64) fetch(at_ + line);
    at_ += each;
  }

 private:
  static constexpr int kPages = 4;

  OCTAVO_INLINE void fetch(size_t at) const {
    OCTAVO_UNROLL
    for (const uint8_t* page : pages_) __builtin_prefetch(page + at, 0, 2);
  }

  // Fetches the rest of these pages and finds the next ones. Returns whether there are any.
  OCTAVO_INLINE bool turn_pages() {
    for (; at_ < end_; at_ += 64) fetch(at_);
    for (int i = 0; i < kPages; ++i) {
      if (position_ >= tiles_[tile_].last && tile_ == 0)
        position_ = tiles_[++tile_].first / kPageSlots * kPageSlots;
      if (position_ < tiles_[tile_].last) {
        pages_[i] = page_at(cache_, layout_, tiles_[tile_], position_);
        position_ += kPageSlots;
      } else if (i == 0) {
        return false;
      }
    }
    at_ = 0, end_ = layout_.size;
    return true;
  }

  const Cache& cache_;
  const PageLayout layout_;
  Tile tiles_[2];
  int tile_, position_;
  size_t at_ = 0, end_ = 0;  // in each of the pages
  const uint8_t* pages_[kPages] = {cache_.data, cache_.data, cache_.data, cache_.data};
};

// The online softmax's state for one query.
struct Query {
  int first, last;  // the positions that it sees, `last` excluded
  float scale;      // of its scores, to log2 units
  float max_score, total;
  float gain;             // turns the current span's sums into its outputs
  float rescale, weight;  // of the outputs so far, and of the current span's

  // Takes in a span's largest score and its total. `merged` then merges its outputs.
  OCTAVO_INLINE void add_span(float span_max, float span_total) {
    const float largest = max(max_score, span_max);
    const Floats factors = exp2(Floats{max_score, span_max} - largest);
    max_score = largest, rescale = factors[0], weight = factors[1];
    total = total * rescale + span_total * weight;
  }

  OCTAVO_INLINE Floats merged(Floats earlier, Floats span) const {
    return fma(span, splat(weight), earlier * rescale);
  }
};

constexpr float kNoScore = -1e30f;

// Divides a query's sums by its softmax's denominator, and writes them out.
inline void write_output(const Attention& a, int row, int head, const Query& q, const float* sums) {
  const int size = value_dim(a.cache);
  float* __restrict const out = row_of(a.out, row) + head * size;
  const float* __restrict const own = sums + a.cache.head_dim - size;
  float total = q.total;
  if (a.sinks) total += exp2(splat(min(126.f, a.sinks[head] * kLog2e - q.max_score)))[0];
  const float factor = 1 / total;
  for (int i = 0; i < size; ++i) out[i] = own[i] * factor;
}

// Computes attention for one task's rows, in the thread's scratch memory.
template <class Lanes>
class TileAttention {
  using Vector = typename Lanes::Vector;
  static constexpr bool kInt16 = Lanes::kPerLane == 2;
  static constexpr int kPair = 2 * kLanes, kAlign = kPair > kPageSlots ? kPair : kPageSlots;
  static constexpr int kBurst = 8;  // steps that are unrolled together
  static constexpr int kBurstBytes = 2 * kBurst * sizeof(Vector);  // of the cache, in those steps
  static constexpr int kChunk = kInt16 ? 32 : 64;                  // contiguous lanes of one query

 public:
  static size_t scratch_bytes(const Attention& a) {
    const size_t queries = round_up(group_size(a) << tile_bits(a), 16);
    return unpacked_bytes(a.cache) +
           queries * (2 * sizeof(float) * round_up(a.cache.head_dim, 64) + sizeof(Query)) +
           (2 * kRows + 1) * kSpan * sizeof(float) + sizeof(float) * PageLayout(a.cache).dims;
  }

  TileAttention(const Attention& a, const Tile& rows, void* scratch)
      : a_(a),
        stored_(a.cache),
        layout_(a.cache.head_dim, kInt16 ? CacheFormat::int16 : CacheFormat::float32),
        rows_(rows),
        group_(group_size(a)),
        count_(rows.tokens * group_),
        fetcher_(a.cache) {
    const int floats = count_ * round_up(layout_.dims, 64);
    unpacked_ = (uint8_t*)scratch;
    scores_ = (float*)(unpacked_ + unpacked_bytes(a.cache));
    weights_ = scores_ + kRows * kSpan;
    value_scales_ = weights_ + kRows * kSpan;
    padded_ = value_scales_ + kSpan;
    outputs_ = padded_ + layout_.dims;
    lanes_ = (uint32_t*)(outputs_ + floats);
    queries_ = (Query*)(lanes_ + floats);
    read_queries();
  }

  // Takes a tile's positions into the softmax of its rows, span by span. A row must get its
  // positions in order. The first block of queries also prefetches the cache.
  void attend(const Tile& tile, const Tile& next_tile) {
    tile_ = tile, first_query_ = (tile.row - rows_.row) * group_;
    fetcher_.start(tile, next_tile);
    const int end = first_query_ + tile.tokens * group_;
    for (span_ = tile_.first / kSpan * kSpan; span_ < tile_.last; span_ += kSpan) {
      find_pages();
      if (unpacked_bytes(a_.cache)) unpack_span();
      for (int query = first_query_, block; query < end; query += block) {
        block = next_block(end - query);
        first_ = max(queries_[query].first - span_, 0);
        last_ = min(queries_[query + block - 1].last - span_, kSpan);
        if (first_ >= last_) continue;
        with_rows(block, [&](auto m) { this->template score<decltype(m)::value>(query); });
        softmax(query, block);
        with_rows(block, [&](auto m) { this->template sum_values<decltype(m)::value>(query); });
      }
    }
  }

  void write_outputs() const {
    for (int query = 0; query < count_; ++query)
      write_output(a_, rows_.row + query / group_, head_of(query), queries_[query],
                   outputs_ + query * layout_.dims);
  }

  // Writes the result of a tile of one span, for merge_spans.
  void write_partials(float* out) const {
    const int dims = layout_.dims;
    for (int query = 0; query < count_; ++query, out += AttentionPlan::partial_floats(a_)) {
      memcpy(out, outputs_ + query * dims, dims * sizeof(float));
      out[dims] = queries_[query].max_score, out[dims + 1] = queries_[query].total;
    }
  }

 private:
  static size_t unpacked_bytes(const Cache& cache) {
    if (cache.format != CacheFormat::fp8 && !cache.latent) return 0;
    const CacheFormat format = cache.format == CacheFormat::fp8 ? CacheFormat::int16 : cache.format;
    return kSpan / kPageSlots * PageLayout(cache.head_dim, format).size;
  }

  // Unpacks the span's pages. Those that no query sees are skipped: whatever the scratch held there
  // is masked.
  void unpack_span() {
    for (int page = 0; page < kSpan / kPageSlots; ++page) {
      const int position = span_ + page * kPageSlots;
      uint8_t* const wide = unpacked_ + page * layout_.size;
      if (position + kPageSlots > tile_.first && position < tile_.last)
        unpack_page(wide, layout_, pages_[page], stored_, a_.cache);
      pages_[page] = wide;
    }
  }

  int head_of(int query) const { return rows_.head * group_ + query % group_; }

  // Queries lie as [chunk][query][lane], so that a register block has a constant stride.
  uint32_t* lanes_of(int query, int lane) const { return lanes_ + lane * count_ + query * kChunk; }

  void read_queries() {
    const int dims = layout_.dims;
    const float scale = kLog2e * a_.scale;
    const float limit = query_norm(a_.cache, dims);
    memset(outputs_, 0, sizeof(float) * count_ * dims);
    for (int query = 0; query < count_; ++query) {
      const int token = rows_.row + query / group_;
      Query& q = queries_[query];
      q = {window_start(a_, a_.batch.positions[token]), visible_end(a_.batch, token), scale,
           kNoScore};
      const float* const row = row_of(a_.qkv, token);
      copy_padded(padded_, row + head_of(query) * a_.cache.head_dim, a_.cache.head_dim);
      const float norm = __builtin_sqrtf(sum_of_squares(padded_, dims));
      for (int i = 0; i < dims; i += 64) {
        uint32_t* const out = lanes_of(query, i / Lanes::kPerLane);
        if constexpr (kInt16)
          q.scale = scale * to_int16(out, padded_ + i, min(64, dims - i), norm, limit);
        else
          memcpy(out, padded_ + i, sizeof(float) * min(64, dims - i));
      }
    }
  }

  // Looks up a span's pages in the block table. Past the sequence's end the last page is used
  // again, and what is read there is masked.
  void find_pages() {
    for (int page = 0; page < kSpan / kPageSlots; ++page)
      pages_[page] =
          page_at(a_.cache, stored_, tile_, min(span_ + page * kPageSlots, tile_.last - 1));
  }

  // The positions that the block sees, widened to whole pages and whole pairs of vectors.
  int aligned_first() const { return first_ / kAlign * kAlign; }
  int aligned_last() const { return round_up(last_, kAlign); }

  // Computes q · k for M queries and the span's keys, into `scores_`.
  template <int M>
  __attribute__((noinline)) void score(int query) {
    const int steps = layout_.dims / Lanes::kPerLane;
    for (unsigned token = aligned_first(), end = aligned_last(); token < end; token += kPair) {
      const uint8_t* keys[2];
      for (int half = 0; half < 2; ++half) {
        const unsigned at = token + half * kLanes;
        keys[half] = pages_[at / kPageSlots] + at % kPageSlots * 4;
      }
      Sums<Lanes, M> sums;
      unsigned step = 0;
      do {
        const uint32_t* const lanes = lanes_of(query, step / kChunk * kChunk) + step % kChunk;
        const uint8_t *first = keys[0] + step * kRowBytes, *second = keys[1] + step * kRowBytes;
        if (query == first_query_) fetcher_.advance<kBurstBytes>();
        OCTAVO_UNROLL
        for (int i = 0; i < kBurst; ++i)
          sums.add(lanes + i, kChunk, load<Vector>(first + i * kRowBytes),
                   load<Vector>(second + i * kRowBytes));
      } while (int(step += kBurst) < steps);
      OCTAVO_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int at = token + half * kLanes;
        float* const scores = scores_ + at;
        Floats key_scales = splat(1);
        if constexpr (kInt16) {
          key_scales = load(keys[half] + layout_.key_scales);
          const Ints position = span_ + at + lane_index();
          store(value_scales_ + at, select((position >= tile_.first) & (position < tile_.last),
                                           load(keys[half] + layout_.value_scales), Floats{}));
        }
        OCTAVO_UNROLL
        for (int m = 0; m < M; ++m) store(scores + m * kSpan, sums.total(m, half) * key_scales);
      }
    }
  }

  // Masks the scores and turns them into unnormalised softmax weights. Each pass covers all the
  // block's queries, so that one query's reductions overlap the next one's loop.
  __attribute__((noinline)) void softmax(int query, int block) {
    const int begin = aligned_first(), end = aligned_last();
    float norms[kRows], scales[kRows], largest[kRows];
    for (int m = 0; m < block; ++m) {
      Query& q = queries_[query + m];
      float* const scores = scores_ + m * kSpan;
      const int first = q.first - span_, last = q.last - span_;
      // A query of all zeros has scale 0, and 0 × -infinity must not become a weight.
      scales[m] = max(1e-30f, q.scale);
      if (a_.cap) {
        for (int at = begin; at < end; at += kLanes)
          store(scores + at, soft_cap(load(scores + at) * scales[m], a_.cap * kLog2e));
        scales[m] = 1;
      }
      auto mask = [&](int at) {
        const Ints position = at + lane_index();
        store(scores + at, select((position >= first) & (position < last), load(scores + at),
                                  splat(-kInfinity)));
      };
      for (int at = begin; at < min(first, end); at += kLanes) mask(at);
      for (int at = max(last, begin) / kLanes * kLanes; at < end; at += kLanes) mask(at);
      Floats even = splat(-kInfinity), odd = even;
      for (int at = begin; at < end; at += kPair)
        even = max(even, load(scores + at)), odd = max(odd, load(scores + at + kLanes));
      largest[m] = max(kNoScore, max_lanes(max(even, odd)) * scales[m]);
    }
    for (int m = 0; m < block; ++m) {
      Query& q = queries_[query + m];
      float* const scores = scores_ + m * kSpan;
      const float* const value_scales = value_scales_;
      const Floats scale = splat(scales[m]), shift = splat(-largest[m]);
      Floats total = {}, squares = {};
      for (int at = begin; at < end; at += kLanes) {
        Floats weight = exp2(fma(load(scores + at), scale, shift));
        total += weight;
        if constexpr (kInt16) {
          weight *= load(value_scales + at);
          squares = fma(weight, weight, squares);
        }
        store(scores + at, weight);
      }
      q.add_span(largest[m], sum_lanes(total));
      q.gain = 1;
      if constexpr (kInt16) norms[m] = __builtin_sqrtf(sum_lanes(squares));
    }
    if constexpr (kInt16)
      for (int m = 0; m < block; ++m)
        queries_[query + m].gain =
            to_int16((int16_t*)weights_ + m * kSpan + begin, scores_ + m * kSpan + begin,
                     end - begin, norms[m], operand_norm(a_.cache.format, kSpan));
  }

  // Adds the span's weighted values to the running outputs of M queries.
  template <int M>
  __attribute__((noinline)) void sum_values(int query) {
    constexpr int per_lane = Lanes::kPerLane, per_page = kPageSlots / per_lane;
    const uint32_t* const weights = (const uint32_t*)(kInt16 ? weights_ : scores_);
    // An unwritten float may be NaN, which a weight of 0 does not hide. Unwritten integers are
    // harmless.
    constexpr int burst = kInt16 ? kBurst : 1;
    const int dims = layout_.dims, begin = first_ / (per_lane * burst) * burst;
    const int end = ceil_div(last_, per_lane * burst) * burst;
    for (int dim = (a_.cache.head_dim - value_dim(a_.cache)) / kPair * kPair; dim < dims;
         dim += kPair) {
      Sums<Lanes, M> sums;
      const size_t offset = layout_.values + value_offset<per_lane>(0, dim);
      unsigned step = begin;
      do {
        const uint8_t* const values =
            pages_[step / per_page] + offset + step % per_page * kRowBytes;
        if (query == first_query_ && step % kBurst == 0) fetcher_.advance<kBurstBytes>();
        OCTAVO_UNROLL
        for (int i = 0; i < burst; ++i)
          sums.add(weights + step + i, kSpan / per_lane, load<Vector>(values + i * kRowBytes),
                   load<Vector>(values + i * kRowBytes + value_offset<per_lane>(0, kLanes)));
      } while (int(step += burst) < end);
      float* const outputs = outputs_ + query * dims + dim;
      const Query* const queries = queries_ + query;
      OCTAVO_UNROLL
      for (int i = 0; i < 2 * M; ++i) {
        float* const out = outputs + i / 2 * dims + i % 2 * kLanes;
        const Query& q = queries[i / 2];
        store(out, q.merged(load(out), sums.total(i / 2, i % 2) * q.gain));
      }
    }
  }

  const Attention& a_;
  const PageLayout stored_, layout_;  // in the cache, and as the loops read a page
  const Tile rows_;                   // all the task's rows; its positions are not used
  const int group_, count_;
  PageFetcher fetcher_;
  float *scores_, *weights_, *value_scales_, *padded_, *outputs_;
  uint8_t* unpacked_;
  uint32_t* lanes_;
  Query* queries_;

  Tile tile_;         // the current one
  int first_query_;   // of that tile
  int span_;          // the current span's first position
  int first_, last_;  // the positions that the current block sees, relative to span_
  const uint8_t* pages_[kSpan / kPageSlots];
};

template <class Lanes>
void run_attention_task(const Attention& a, Task& task) {
  const AttentionPlan plan(a);
  const AttentionTask work = plan.find(task.index);
  TileAttention<Lanes> attention(a, work.tile, task.scratch);
  // The shared tile goes first, then each sequence's own. Each prefetches the one after it.
  Tile tile = work.tile;
  for (int index = 0; work.sequences > 1 && index < work.sequences; ++index) {
    const Tile next_tile = plan.unshared_tile(work, index);
    attention.attend(tile, next_tile);
    tile = next_tile;
  }
  attention.attend(tile, plan.find(min(task.index + 1, plan.tasks() - 1)).tile);
  if (!task.commit()) return;
  plan.is_split() ? attention.write_partials(plan.partials_of(task.index))
                  : attention.write_outputs();
}

// Merges the spans of one sequence and KV head, where each span was a task.
inline void merge_spans(const Attention& a, Task& task) {
  const AttentionPlan plan(a);
  const int head = task.index / *a.batch.sequences, sequence = task.index % *a.batch.sequences;
  const int group = group_size(a), dims = PageLayout(a.cache).dims;
  const int first = plan.first_task(head, sequence);
  const Tile tile = plan.tile_of(head, sequence, 0);
  float* const sums = (float*)task.scratch;
  for (int query = 0; query < tile.tokens * group; ++query) {
    Query q = {};
    q.max_score = kNoScore;
    memset(sums, 0, dims * sizeof(float));
    for (int span = 0; span < tile.spans(); ++span) {
      const float* const part = plan.partials_of(first + span) + query * plan.partial_floats(a);
      q.add_span(part[dims], part[dims + 1]);
      for (int i = 0; i < dims; i += kLanes)
        store(sums + i, q.merged(load(sums + i), load(part + i)));
    }
    write_output(a, tile.row + query / group, head * group + query % group, q, sums);
  }
}

constexpr Kernel<Attention> kAttention = {
    [](const Attention& a) { return AttentionPlan(a).tasks(); },
    [](const Attention& a, Task& task) {
      a.cache.format == CacheFormat::float32 ? run_attention_task<FloatLanes>(a, task)
                                             : run_attention_task<PairLanes>(a, task);
    },
    TileAttention<FloatLanes>::scratch_bytes,
    true,
};

constexpr Kernel<Attention> kMergeSpans = {
    [](const Attention& a) {
      return AttentionPlan(a).is_split() ? *a.batch.sequences * a.cache.heads : 0;
    },
    merge_spans,
    [](const Attention& a) { return sizeof(float) * PageLayout(a.cache).dims; },
};

}  // namespace
}  // namespace octavo
