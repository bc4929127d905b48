// Cuts a step's attention into tasks.
//
// A task takes a few consecutive tokens of one sequence and all the query heads that share one KV
// head, so those keys and values are read once. There are two exceptions, and attention.h gives the
// same bits with or without them:
//  - When a step only decodes and one context is much of its work, there would be too few tasks.
//    Then each span of the context is a task of its own, as in Flash-Decoding, and a second kernel
//    merges their results.
//  - Neighbouring sequences that begin with the same blocks of the cache go into one task. It reads
//    those blocks once for all of them, and then each one's own ("cascade attention").
#pragma once

#include "kv_cache.h"

namespace octavo {
namespace {

constexpr int kMaxQueries = 96;  // in one task, unless one token has more
constexpr int kMinSplitSpans = 3, kTasksPerThread = 4;
constexpr int kJoinedTasksPerThread = 6;  // with fewer, the threads would end too far apart

inline int value_dim(const Cache& cache) { return cache.latent ? cache.latent : cache.head_dim; }

// The number of query heads that share one KV head.
inline int group_size(const Attention& a) {
  return a.out.width / value_dim(a.cache) / a.cache.heads;
}

// log2 of the tokens in one task.
inline int tile_bits(const Attention& a) {
  return 31 - __builtin_clz(max(1, kMaxQueries / group_size(a)));
}

inline int window_start(const Attention& a, int position) {
  return a.window ? max(0, position + 1 - a.window) : 0;
}

// The position after the last key that a row sees.
inline int visible_end(const Batch& batch, int row) {
  return batch.ends ? batch.ends[row] : batch.positions[row] + 1;
}

// Consecutive rows that read the same blocks of one KV head.
struct Tile {
  int head, row, tokens;
  const int32_t* blocks;
  int first, last;  // the positions that it reads, `last` excluded

  int spans() const { return (last - 1) / kSpan - first / kSpan + 1; }
};

// The work of one task. If it has several sequences, `tile` has all their rows and the positions
// that they share.
struct AttentionTask {
  Tile tile;
  int first_sequence, sequences;
};

// The tasks of one step. They run head by head, so that sequences with a shared prefix find it in
// L2.
class AttentionPlan {
 public:
  explicit AttentionPlan(const Attention& a) : a_(a), bits_(tile_bits(a)) {
    int spans = 0, longest = 0, most_tokens = 0;
    for (int sequence = 0; sequence < *a.batch.sequences; ++sequence) {
      const Tile tile = tile_of(0, sequence, 0);
      per_head_ += tiles_in(sequence), spans += tile.spans();
      longest = max(longest, tile.spans()), most_tokens = max(most_tokens, tile.tokens);
    }
    task_floats_ = size_t(most_tokens) * group_size(a) * partial_floats(a);
    const int64_t work = int64_t(spans) * a.cache.heads;
    split_ = a.threads > 1 && per_head_ == *a.batch.sequences && longest >= kMinSplitSpans &&
             int64_t(longest) * a.threads * kTasksPerThread > work &&
             work * task_floats_ <= a.partials_size;
    if (split_)
      per_head_ = spans;
    else if (longest > 1 && !a.window)
      join_shared_prefixes();
  }

  // The size of one query's result for one span: its outputs, its largest score and its total.
  static int partial_floats(const Attention& a) { return PageLayout(a.cache).dims + kLanes; }

  bool is_split() const { return split_; }
  int tasks() const { return per_head_ * a_.cache.heads; }
  float* partials_of(int task) const { return a_.partials + task * task_floats_; }

  AttentionTask find(int task) const {
    int sequence = 0, index = task % per_head_;
    for (int own; index >= (own = tasks_in(sequence)); sequence += sequences_in_task(sequence))
      index -= own;
    const int sequences = sequences_in_task(sequence);
    Tile tile = tile_of(task / per_head_, sequence, split_ ? 0 : index);
    if (split_) {
      const int span = (tile.first / kSpan + index) * kSpan;
      tile.first = max(tile.first, span), tile.last = min(tile.last, span + kSpan);
    } else if (sequences > 1) {
      tile.tokens = a_.batch.row_starts[sequence + sequences] - tile.row;
      for (int other = sequence + 1; other < sequence + sequences; ++other)
        tile.last = min(tile.last, shared_positions(sequence, other, tile.last));
    }
    return {tile, sequence, sequences};
  }

  // The positions that one sequence of a task has after those that all its sequences share.
  Tile unshared_tile(const AttentionTask& task, int index) const {
    Tile tile = tile_of(task.tile.head, task.first_sequence + index, 0);
    tile.first = task.tile.last;
    return tile;
  }

  int first_task(int head, int sequence) const {
    int task = head * per_head_;
    while (sequence--) task += tasks_in(sequence);
    return task;
  }

  Tile tile_of(int head, int sequence, int index) const {
    const Batch& batch = a_.batch;
    const int row = batch.row_starts[sequence] + (index << bits_);
    const int tokens = min(1 << bits_, batch.row_starts[sequence + 1] - row);
    return {head,
            row,
            tokens,
            batch.tables + batch.table_starts[sequence],
            window_start(a_, batch.positions[row]),
            visible_end(batch, row + tokens - 1)};
  }

 private:
  int tiles_in(int sequence) const {
    const int32_t* const starts = a_.batch.row_starts;
    return ((starts[sequence + 1] - starts[sequence] - 1) >> bits_) + 1;
  }

  // Lets a task take several sequences, as far as enough tasks remain for the threads.
  void join_shared_prefixes() {
    const int sequences = *a_.batch.sequences, tasks_before = per_head_;
    max_joined_ = max(1, sequences * a_.cache.heads / (a_.threads * kJoinedTasksPerThread));
    for (int sequence = 0, count; sequence < sequences; sequence += count)
      count = sequences_in_task(sequence), per_head_ -= count - 1;
    if (per_head_ == tasks_before) max_joined_ = 1;  // which saves `find` from comparing blocks
  }

  // How many of two sequences' first `limit` positions are in the same blocks, in whole spans.
  int shared_positions(int sequence, int other, int limit) const {
    const Batch& batch = a_.batch;
    const int32_t *const blocks = batch.tables + batch.table_starts[sequence],
                         *const others = batch.tables + batch.table_starts[other];
    limit = min(limit, min(batch.positions[batch.row_starts[sequence]],
                           batch.positions[batch.row_starts[other]]));
    int same = 0;
    while (same * a_.cache.block_size < limit && blocks[same] == others[same]) ++same;
    return min(limit, same * a_.cache.block_size) / kSpan * kSpan;
  }

  // How many sequences go into the task that starts with this one.
  int sequences_in_task(int sequence) const {
    const int32_t* const starts = a_.batch.row_starts;
    const int limit = min(sequence + max_joined_, *a_.batch.sequences);
    int end = sequence + 1;
    while (end < limit && starts[end + 1] - starts[sequence] <= 1 << bits_ &&
           shared_positions(sequence, end, kSpan))
      ++end;
    return end - sequence;
  }

  int tasks_in(int sequence) const {
    return split_ ? tile_of(0, sequence, 0).spans() : tiles_in(sequence);
  }

  const Attention& a_;
  const int bits_;
  int per_head_ = 0, max_joined_ = 1;
  size_t task_floats_;
  bool split_;
};

}  // namespace
}  // namespace octavo
