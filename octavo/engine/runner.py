"""Lays a step's chunks out in the model's buffers and replays the forward pass."""

from typing import Any

import torch
from torch import Tensor

from octavo.engine.sampler import Sampler
from octavo.engine.scheduler import Chunk, Limits
from octavo.models.llama import Forward, Inputs, Llama
from octavo_kernels.ops import Batch


class Runner:
    def __init__(
        self, model: Llama, caches: list[Any], limits: Limits, context_length: int
    ) -> None:
        def ints(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32)

        rows, sequences = limits.max_tokens, limits.max_sequences
        self.caches = caches
        self._block_size = limits.block_size
        self._table_width = -(-context_length // limits.block_size)
        batch = Batch(
            sequences=ints(1),
            row_starts=ints(sequences + 1),
            positions=ints(rows),
            slots=ints(rows),
            block_tables=ints(sequences, self._table_width),
        )
        inputs = Inputs(ints(1), ints(rows), batch, ints(1), ints(sequences))
        self.logits = model.ops.rows(sequences, model.config.vocab_size, inputs.sampled)
        self.sample = Sampler(model.ops, self.logits)
        self._forward = model.ops.record(Forward(model, inputs, caches, self.logits))

        self._rows, self._ids = _view(inputs.rows), _view(inputs.ids)
        self._sampled, self._sampled_rows = _view(inputs.sampled), _view(inputs.sampled_rows)
        self._sequences, self._row_starts = _view(batch.sequences), _view(batch.row_starts)
        self._positions, self._slots = _view(batch.positions), _view(batch.slots)
        self._tables = _view(batch.block_tables)

    def forward(self, chunks: list[Chunk]) -> None:
        """Leaves one row of `logits` for each chunk that samples."""
        size, row, sampled = self._block_size, 0, 0
        for index, (sequence, count, samples) in enumerate(chunks):
            blocks, first, end = sequence.blocks, sequence.computed, row + count
            self._ids[row:end] = sequence.tokens[first : first + count]
            for at, position in enumerate(range(first, first + count), row):
                self._positions[at] = position
                self._slots[at] = blocks[position // size] * size + position % size
            table = index * self._table_width
            self._tables[table : table + len(blocks)] = blocks
            self._row_starts[index + 1] = row = end
            if samples:
                self._sampled_rows[sampled] = end - 1
                sampled += 1
        self._rows[0], self._sequences[0], self._sampled[0] = row, len(chunks), sampled
        self._forward()


def _view(tensor: Tensor) -> memoryview:
    """Writing one element through this takes a hundredth of the time that torch does."""
    return tensor.numpy().data.cast("B").cast("i")
