"""Turns a step's chunks into the arrays that a model's ops read."""

import itertools
from array import array
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from octavo.engine.runner.input_buffers import InputBuffers, TypeCode, fill
from octavo.engine.runner.span_inputs import SpanInputs
from octavo.engine.step import Chunk, Limits
from octavo.models.forward_context import Inputs
from octavo.models.kv_cache_spec import AttentionSpec, KVCacheSpec, in_hybrid_pool
from octavo_kernels.ops import Batch, Ops, ceil_div

Host = dict[str, Any]  # as `InputBuffers.host_views` returns it


class StepInputs:
    """A model's input buffers. `write` fills them for a step, and `send` uploads them."""

    def __init__(
        self,
        ops: Ops[Any, Any],
        limits: Limits,
        specs: list[KVCacheSpec],
        adapters: list[str | None],
        spans: SpanInputs,
        has_mtp: bool,
    ) -> None:
        rows, sequences = limits.buffer_tokens, limits.max_sequences
        self._limits, self._spans = limits, spans
        self._adapters = adapters  # by slot; it changes when an adapter is loaded
        attention = [spec for spec in specs if isinstance(spec, AttentionSpec)]
        self._windowed = [spec for spec in attention if in_hybrid_pool(spec, limits.window)]
        self._bidirectional = list(filter(spans.is_bidirectional, attention))
        self._has_states = len(attention) < len(specs)
        self._planners = {
            shape: planner
            for shape in dict.fromkeys(spec.shape for spec in attention)
            if (planner := ops.attention_planner(shape, rows, sequences, limits.context_length))
        }
        work_lists: dict[str, tuple[TypeCode, int]] = {
            repr(shape): ("i", planner.size) for shape, planner in self._planners.items()
        }
        tables = sequences * (2 if self._windowed else 1)
        self.buffers = InputBuffers(
            ops.device,
            rows=("i", 1),  # how many tokens the step has
            sequences=("i", 1),  # how many chunks
            sampled=("i", 1),  # how many rows of logits
            ids=("i", rows),
            next_ids=("i", rows if has_mtp else 1),  # the token after each
            hidden_rows=("i", sequences if has_mtp else 1),
            adapters=("i", rows),  # each token's LoRA adapter, or 0 for none
            positions=("i", rows),
            slots=("i", rows),  # the slot mapping: where each token's keys and values go
            row_starts=("i", sequences + 1),
            table_starts=("i", sequences),
            window_slots=("i", rows if self._windowed else 1),
            window_table_starts=("i", sequences),
            state_slots=("i", sequences),
            state_stores=("i", rows if self._has_states else 1),
            sampled_rows=("i", sequences),  # the tokens whose logits are computed
            **spans.buffers(),
            **work_lists,
            # The last two are large. The block tables lie end to end, and are copied only as far
            # as they are used, unless the step has a span: then they are copied whole.
            tables=("i", tables * ceil_div(limits.context_length, limits.block_size)),
            span_vectors=("f", rows * spans.width or 1),
        )
        self.used_bytes = 0  # of the buffers, by the last step

    def for_model(self, last_tokens: Tensor) -> Inputs:
        """Returns the buffers as a model reads them."""
        buffers, context = self.buffers, self._limits.context_length
        lists = {shape: buffers[repr(shape)] for shape in self._planners}
        batch = buffers.as_record(Batch, max_model_len=context, work_lists=lists, ends=None)
        own = replace(
            batch, slots=buffers["window_slots"], table_starts=buffers["window_table_starts"]
        )
        batches = dict.fromkeys(self._windowed, own)
        for spec in self._bidirectional:
            batches[spec] = replace(batches.get(spec, batch), ends=buffers["ends"])
        return buffers.as_record(Inputs, batch=batch, last_tokens=last_tokens, batches=batches)

    def write(self, chunks: list[Chunk]) -> tuple[Host, list[int]]:
        """Fills the host's buffers. Returns them, and each chunk's first row and the last's end."""
        host = self.buffers.host_views()
        row_starts = self._write_tokens(host, chunks)
        tables = [chunk.sequence.blocks for chunk in chunks]
        blocks = self._write_tables(host, "", chunks, tables, 0)
        if self._windowed:  # a step at start-up has no scheduler, and one table for both pools
            tables = [c.sequence.window_blocks or c.sequence.blocks for c in chunks]
            blocks = self._write_tables(host, "window_", chunks, tables, blocks)
        if self._has_states:
            _write_states(host, chunks, row_starts)
        logit_rows = _rows_of_logits(chunks, row_starts)
        fill(host["sampled_rows"], logit_rows)
        host["rows"][0], host["sequences"][0] = row_starts[-1], len(chunks)
        host["sampled"][0] = len(logit_rows)
        span_rows = self._spans.write(host, chunks, row_starts) if self._spans.width else 0
        for shape, planner in self._planners.items():
            prefix = "window_" if self._windowed and shape.window == self._limits.window else ""
            starts = host["row_starts"][: len(row_starts)]
            arrays = map(np.asarray, (starts, host["positions"], host[f"{prefix}table_starts"]))
            sees_ahead = any(spec.shape == shape for spec in self._bidirectional)
            work = planner.plan(*arrays, ends=np.asarray(host["ends"]) if sees_ahead else None)
            np.asarray(host[repr(shape)])[: len(work)] = work
        self.used_bytes = self.buffers.end_of("tables") - host["tables"][blocks:].nbytes
        if span_rows:
            unused = host["span_vectors"][span_rows * self._spans.width :]
            self.used_bytes = self.buffers.end_of("span_vectors") - unused.nbytes
        return host, row_starts

    def send(self) -> None:
        self.buffers.copy_to_device(self.used_bytes)

    def _write_tokens(self, host: Host, chunks: list[Chunk]) -> list[int]:
        """Writes each token's id, position and adapter. Returns the chunks' row starts."""
        row_starts = [0]
        ids: list[int] = []
        positions: list[int] = []
        for sequence, count, _, _, draft in chunks:
            first = sequence.computed
            if count == 1 and not draft:  # most chunks are decodes, and this is three times as fast
                ids.append(sequence.tokens[first])
                positions.append(first)
            else:
                ids += sequence.tokens[first : first + count]
                ids += [each.token for each in draft]
                positions += range(first, first + count + len(draft))
            row_starts.append(len(ids))
        fill(host["ids"], ids)
        fill(host["positions"], positions)
        fill(host["row_starts"], row_starts)
        if self._adapters:
            for chunk, (start, end) in zip(chunks, itertools.pairwise(row_starts), strict=True):
                name = chunk.sequence.adapter
                slot = 0 if name is None else 1 + self._adapters.index(name)
                host["adapters"][start:end] = array("i", [slot]) * (end - start)
        return row_starts

    def _write_tables(
        self, host: Host, prefix: str, chunks: list[Chunk], tables: list["array[int]"], start: int
    ) -> int:
        """Writes one pool's block tables from `start` on, and its slots. Returns their end."""
        size, slots = self._limits.block_size, list[int]()
        for (sequence, count, _, _, draft), blocks in zip(chunks, tables, strict=True):
            first = sequence.computed
            if count == 1 and not draft:
                slots.append(blocks[first // size] * size + first % size)
            else:
                span = range(first, first + count + len(draft))
                slots += [blocks[at // size] * size + at % size for at in span]
        *starts, end = itertools.accumulate(map(len, tables), initial=start)
        host["tables"][start:end] = memoryview(b"".join(tables)).cast("i")
        fill(host[f"{prefix}table_starts"], starts)
        fill(host[f"{prefix}slots"], slots)
        return end


def write_next_ids(host: Host, chunks: Iterable[Chunk]) -> None:
    """Writes the token that follows each row. For a sampled row, that is a placeholder."""
    ids: list[int] = []
    sampled = 0
    for sequence, count, samples, _, draft in chunks:
        ids += sequence.tokens[sequence.computed + 1 : sequence.computed + count + 1]
        if samples:
            ids += range(-1 - sampled, -2 - sampled - len(draft), -1)
            sampled += 1 + len(draft)
    fill(host["next_ids"], ids)


def _write_states(host: Host, chunks: list[Chunk], row_starts: list[int]) -> None:
    """Writes the slot that each sequence reads, and the slots that its rows store to."""
    stores = [-1] * row_starts[-1]
    for (sequence, count, _, _, draft), start in zip(chunks, row_starts, strict=False):
        stores[start + count - 1] = sequence.state_slot
        for length, slot in sequence.state_stores.items():
            if 0 < length - sequence.computed <= count + len(draft):
                stores[start + length - sequence.computed - 1] = slot
    fill(host["state_slots"], [chunk.sequence.state_source for chunk in chunks])
    fill(host["state_stores"], stores)


def _rows_of_logits(chunks: list[Chunk], row_starts: list[int]) -> list[int]:
    """Lists the rows whose next token is sampled, and then those that give prompt logprobs."""
    sampled: list[int] = []
    scored: list[int] = []
    for (sequence, count, samples, logprobs_at, draft), start in zip(
        chunks, row_starts, strict=False
    ):
        if draft:
            sampled += range(start + count - 1, start + count + len(draft))
        elif samples:
            sampled.append(start + count - 1)
        if logprobs_at:
            scored += (start + position - sequence.computed for position in logprobs_at)
    return sampled + scored
