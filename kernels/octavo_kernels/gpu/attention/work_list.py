"""The work list, in which the host divides each step's attention among the GPU's programs.

A sequence's new tokens are cut into tiles of queries. A tile whose context would keep one program
busy for longer than the rest of the step is split over several, at multiples of SPAN positions
(split-KV, as in Flash-Decoding). Each part then stores a partial result for each of its rows and
spans, in a "slot" of scratch memory.

The list is one array of int32:

- the number of items, padded to HEADER;
- each row's first slot, and the end of the last row's. A row that is not split has no slots;
- the items, longest first, each with the fields of `Field`. An item is run for each KV head.
"""

import enum
import functools
from dataclasses import dataclass

import numpy as np

from octavo_kernels.gpu.launch import GpuSpec
from octavo_kernels.ops import AttentionShape, Integers, ceil_div, round_up

SPAN = 256  # positions that share one softmax, however the work is divided
HEADER = 4  # integers; the arrays after it start at multiples of 16 bytes
LANES = 64  # (token, query head) pairs in a tile
_LARGE_STEP = 512  # tokens; a step of more is mostly prefill, and its tiles may have twice LANES
_PROGRAMS_PER_MULTIPROCESSOR = 3  # that the step's work should be enough for, after splitting
_MAX_SCRATCH_BYTES = 512 << 20


class Field(enum.IntEnum):
    """The integers of one item: a tile of queries, and a range of the keys that it attends to."""

    FIRST_ROW = 0
    ROWS = 1
    POSITION = 2  # of the first row
    TABLE = 3  # where the sequence's block table starts
    START = 4  # the position of the first key
    STOP = 5
    SLOT = 6  # for the first row and the span that holds START, or -1 if the tile is not split
    SLOTS_PER_ROW = 7


@dataclass(frozen=True)
class WorkListPlanner:
    """The `AttentionPlanner` of the Triton kernels."""

    shape: AttentionShape
    gpu: GpuSpec
    max_tokens: int
    max_sequences: int
    max_model_len: int

    @property
    def size(self) -> int:
        return self.items_start + len(Field) * self.max_items(self.max_tokens)

    @property
    def items_start(self) -> int:
        return HEADER + round_up(self.max_tokens + 1, HEADER)

    @property
    def window(self) -> int:
        return self.shape.window or self.max_model_len

    @functools.cached_property
    def gqa_ratio(self) -> int:
        """The query heads of a tile: those that share a KV head, or an even part that fits."""
        sharing = self.shape.heads // self.shape.kv_heads
        return max(size for size in range(1, LANES + 1) if sharing % size == 0)

    @property
    def head_groups(self) -> int:
        """How many such sets of query heads there are. An item is run for each."""
        return self.shape.heads // self.gqa_ratio

    def lanes(self, tokens: int) -> int:
        """Returns the size of a tile in a step of so many tokens.

        Twice the lanes on twice the warps read half the keys, and each warp adds as before.
        """
        has_room = self.gpu.generation == 9 and self.shape.head_dim <= 128
        return 2 * LANES if has_room and tokens > _LARGE_STEP else LANES

    def max_items(self, tokens: int) -> int:
        """Returns the most items that a step of up to so many tokens has."""
        sequences = min(tokens, self.max_sequences)
        tiles = sequences + (tokens - sequences) // max(1, LANES // self.gqa_ratio)
        # A split tile has a part for each half of `_longest_whole` keys, and two for ragged ends.
        parts = max(2 * self._items_to_fill_gpu, tiles) + 2 * tiles
        return min(parts, tiles * ceil_div(self.max_model_len, SPAN))

    def max_slots(self, tokens: int) -> int:
        """Returns the slots of scratch memory that a step of up to so many tokens may use."""
        slot_bytes = 4 * self.shape.heads * (self.shape.head_dim + 2)
        fitting = min(_MAX_SCRATCH_BYTES, self.gpu.memory_bytes // 128) // slot_bytes
        return min(fitting, tokens * ceil_div(self.max_model_len, SPAN))

    def plan(
        self,
        row_starts: Integers,
        positions: Integers,
        table_starts: Integers,
        longest_whole: float | None = None,
        *,
        ends: Integers | None = None,
    ) -> Integers:
        """Returns a step's work list. A tile of over `longest_whole` keys is split, if it can be.

        Only checks and tests give that argument. Their list may be longer than `size`.
        """
        tokens = int(row_starts[-1])
        tile_tokens = self.lanes(tokens) // self.gqa_ratio
        items = self._whole_tiles(row_starts, positions, table_starts, tile_tokens)
        if ends is not None:
            items[Field.STOP] = ends[items[Field.FIRST_ROW] + items[Field.ROWS] - 1]
        rows, start, stop = items[Field.ROWS], items[Field.START], items[Field.STOP]
        keys, work = stop - start, np.zeros(self.items_start, np.int32)
        if longest_whole is None:
            longest_whole = self._longest_whole(keys)
        if keys.max() > max(longest_whole, SPAN):
            # Storing partial results costs little for one row, and doubles a full tile's time.
            is_split = keys > longest_whole * (1 + (rows - 1) * (2 / tile_tokens))
            spans = (stop - 1) // SPAN + 1 - start // SPAN
            slots = _within_budget(spans * (is_split & (spans > 1)), rows, self.max_slots(tokens))
            row_slots = work[HEADER : HEADER + tokens + 1]
            np.cumsum(slots.repeat(rows), out=row_slots[1:])
            items[Field.SLOT] = np.where(slots, row_slots[items[Field.FIRST_ROW]], -1)
            items[Field.SLOTS_PER_ROW] = slots
            items = _cut(items, np.where(slots, int(longest_whole / 2) // SPAN + 1, spans), spans)
        longest_first = (items[Field.START] - items[Field.STOP]).argsort(kind="stable")
        work[0] = len(longest_first)
        return np.concatenate([work, items.T[longest_first].ravel()])

    def _whole_tiles(
        self, row_starts: Integers, positions: Integers, table_starts: Integers, tile_tokens: int
    ) -> Integers:
        """Returns an item for each tile of queries, with all of its keys: [fields, tiles]."""
        first_row, lengths = row_starts[:-1], row_starts[1:] - row_starts[:-1]
        table = table_starts[: len(lengths)]
        if lengths.max() > tile_tokens:  # most steps only decode, and skip this
            sequence, index = _number_parts(-(-lengths // tile_tokens))
            first_row, table = first_row[sequence] + index * tile_tokens, table[sequence]
            lengths = np.minimum(row_starts[1:][sequence] - first_row, tile_tokens)
        position, unused = positions[first_row], np.zeros_like(table)
        start, stop = np.maximum(position + (1 - self.window), 0), position + lengths
        fields = first_row, lengths, position, table, start, stop, unused - 1, unused
        return np.array(fields, np.int32)

    @property
    def _items_to_fill_gpu(self) -> int:
        programs = _PROGRAMS_PER_MULTIPROCESSOR * self.gpu.multiprocessors
        return ceil_div(programs, self.head_groups)

    def _longest_whole(self, keys: Integers) -> float:
        """Returns a fair share of the step's keys for one item, and at most twice the mean."""
        return float(keys.sum()) / max(self._items_to_fill_gpu, len(keys) / 2)


def _number_parts(counts: Integers) -> tuple[Integers, Integers]:
    """Given how many parts each thing has, returns each part's thing and its index within that."""
    things = np.arange(len(counts)).repeat(counts)
    return things, np.arange(len(things)) - (counts.cumsum() - counts)[things]


def _cut(tiles: Integers, spans_per_part: Integers, spans: Integers) -> Integers:
    """Replaces each tile's item with one for each part of its keys."""
    tile, part = _number_parts(-(-spans // spans_per_part))
    items, size = tiles[:, tile], spans_per_part[tile]
    start = (items[Field.START] // SPAN + part * size) * SPAN
    items[Field.START] = np.maximum(items[Field.START], start)
    items[Field.STOP] = np.minimum(items[Field.STOP], start + size * SPAN)
    items[Field.SLOT] += part * size
    return items


def _within_budget(slots_per_row: Integers, rows: Integers, budget: int) -> Integers:
    """Leaves tiles whole until the rest fit the scratch memory. Those of fewest rows stay split."""
    slots = slots_per_row * rows
    if slots.sum() > budget:
        order = np.lexsort((-slots, rows))
        slots_per_row[order[slots[order].cumsum() > budget]] = 0
    return slots_per_row
