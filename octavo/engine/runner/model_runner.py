"""Lays a step's chunks out in the model's buffers and replays the forward pass."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from octavo.engine.runner.input_buffers import InputBuffers, upload
from octavo.engine.sample.sampler import Sampler
from octavo.engine.step import Chunk, Limits
from octavo.models.decoder import Inputs
from octavo_kernels.ops import Batch, Ops, Rows, ceil_div


class PagedModel(Protocol):
    ops: Ops[Any, Any]
    logits_width: int
    adapters: tuple[str, ...]

    def bind(
        self,
        inputs: Inputs,
        caches: list[Any],
        logits: Rows,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> Callable[[int], None]: ...


class ModelRunner:
    """On a GPU, `forward` and `sample` only queue their work."""

    def __init__(
        self,
        model: PagedModel,
        caches: list[Any],
        limits: Limits,
        context_length: int,
        all_reduce: Callable[[Tensor], None] | None = None,
    ) -> None:
        ops, rows, sequences = model.ops, limits.max_tokens, limits.max_sequences
        self.ops, self.caches = ops, caches
        self._layers = [c.data.view(torch.uint8).flatten(1) for c in caches]  # [blocks, bytes]
        self._adapters = {name: array("i", [i]) for i, name in enumerate([None, *model.adapters])}
        self._block_size = limits.block_size
        self._inputs = staged = InputBuffers(
            ops.device,
            rows=("i", 1),
            sequences=("i", 1),
            sampled=("i", 1),
            ids=("i", rows),
            adapters=("i", rows),
            positions=("i", rows),
            slots=("i", rows),
            row_starts=("i", sequences + 1),
            table_starts=("i", sequences),
            state_slots=("i", sequences),
            sampled_rows=("i", sequences),
            tables=("i", sequences * ceil_div(context_length, limits.block_size)),
        )
        names = "sequences", "row_starts", "positions", "slots", "table_starts", "tables"
        lists = {name: staged[name] for name in (*names, "state_slots")}
        batch = Batch(**lists, longest=context_length)
        logits = ops.rows(sequences, model.logits_width, staged["sampled"])
        self.logits = self._sampled_from(logits)
        self.sample = Sampler(ops, self.logits)
        self.drawn = self.sample.drawn
        inputs = Inputs(
            rows=staged["rows"],
            ids=staged["ids"],
            adapters=staged["adapters"],
            drawn=self.drawn,
            batch=batch,
            sampled=staged["sampled"],
            sampled_rows=staged["sampled_rows"],
        )
        self._forward = model.bind(inputs, caches, logits, all_reduce)

    def forward(self, chunks: list[Chunk]) -> None:
        """Leaves a row of `logits` for each token to draw, then those that score prompts."""
        host = self._inputs.open()
        ids, positions, slots, tables = (host[n] for n in ("ids", "positions", "slots", "tables"))
        size, row, table, sampled = self._block_size, 0, 0, 0
        scoring: list[int] = []
        for index, (sequence, count, samples, scores, draft) in enumerate(chunks):
            blocks, first = sequence.blocks, sequence.computed
            tokens = sequence.tokens[first : first + count]
            if draft:
                tokens.extend([guess.token for guess in draft])
            count, end = len(tokens), row + len(tokens)
            ids[row:end] = tokens
            for at, position in enumerate(range(first, first + count), row):
                positions[at] = position
                slots[at] = blocks[position // size] * size + position % size
            if len(self._adapters) > 1:
                host["adapters"][row:end] = self._adapters[sequence.adapter] * count
            host["table_starts"][index], host["state_slots"][index] = table, sequence.slot
            tables[table : table + len(blocks)] = blocks
            table += len(blocks)
            if scores:
                scoring += range(row + scores.start - first, row + scores.stop - first)
            host["row_starts"][index + 1] = row = end
            for at in range(end - samples - len(draft), end):
                host["sampled_rows"][sampled] = at
                sampled += 1
        for at in scoring:
            host["sampled_rows"][sampled] = at
            sampled += 1
        host["rows"][0], host["sequences"][0], host["sampled"][0] = row, len(chunks), sampled
        used = len(self._inputs.memory) - tables[table:].nbytes
        self._inputs.send(used)
        self._launch(row, sampled, used)

    def read_blocks(self, blocks: Sequence[int]) -> list[Tensor]:
        """A copy on the host for each rank: [layers, blocks, bytes]."""
        index, layers = upload(blocks, self.ops.device, torch.int64), self._layers
        widest = max(layer.shape[1] for layer in layers)
        data = torch.zeros(len(layers), len(index), widest, dtype=torch.uint8)
        for copy, layer in zip(data, layers, strict=True):
            copy[:, : layer.shape[1]] = layer.index_select(0, index)
        return [data]

    def write_blocks(self, blocks: Sequence[int], shards: list[Tensor]) -> None:
        index = upload(blocks, self.ops.device, torch.int64)
        for copy, layer in zip(shards[0], self._layers, strict=True):
            layer.index_copy_(0, index, copy[:, : layer.shape[1]].to(self.ops.device))

    def wait(self) -> None:
        """Raises if the device has had a fault, after which it can run nothing."""
        if self.ops.device.type == "cuda":
            torch.cuda.synchronize()

    def _sampled_from(self, own: Rows) -> Rows:
        return own

    def _launch(self, rows: int, sampled: int, size: int) -> None:
        self._forward(rows)
