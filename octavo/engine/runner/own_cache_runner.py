"""Runs steps on a model that keeps a cache of its own: prompts alone, and streams in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from octavo.engine.runner.cache_layout import CacheLayout, Held, Side
from octavo.engine.sample.sampler import Sampler
from octavo.engine.startup.backend_selection import NO_KV_TRANSFER
from octavo.engine.step import Chunk, Limits
from octavo.models.backends.stepper import Stepper
from octavo_kernels.ops import Ops

_FREE_PADDING = 2048  # tokens; beyond them, a batch has no more padding than text


@dataclass(frozen=True)
class Driver:
    """A model, and what it can do with its cache."""

    stepper: Stepper
    layout: CacheLayout | None = None  # without one, every step reads the whole text again
    continues: bool = False  # whether a cache takes several more tokens at once
    padding: Side | None = None  # without it, streams take turns

    def extend(self, ids: Sequence[int], held: Held | None, keep: int) -> tuple[Tensor, Held]:
        """Gives the logits of the last `keep` ids."""
        start, device = held.length if held else 0, self.stepper.device
        end = start + len(ids)
        logits, cache = self.stepper(
            torch.tensor([ids], device=device),
            torch.arange(start, end, device=device)[None],
            torch.ones(1, end, dtype=torch.int64, device=device),
            held and self._cache_of([held]),
            keep,
        )
        return logits[0], Held(cache, end, 0, 1, end)

    def decode(self, ids: Sequence[int], parts: Sequence[Held]) -> tuple[Tensor, list[Held]]:
        """One more token for each."""
        device, width = self.stepper.device, max(part.length for part in parts) + 1
        lengths = torch.tensor([[part.length] for part in parts], device=device)
        mask = torch.arange(width, device=device) <= lengths
        if self.padding == "left":
            mask = mask.flip(1)
        if self.layout and not self.layout.grows:
            mask = torch.ones_like(mask)
        given = torch.tensor(ids, device=device)[:, None], lengths, mask.long()
        logits, cache = self.stepper(*given, self._cache_of(parts), 1)
        after = [Held(cache, p.length + 1, row, len(parts), width) for row, p in enumerate(parts)]
        return logits[:, 0], after

    def _cache_of(self, parts: Sequence[Held]) -> Any:
        """A batch that nobody has joined or left goes on with its cache."""
        cache = parts[0].cache
        if all(
            p.cache is cache and (p.row, p.rows) == (i, len(parts)) for i, p in enumerate(parts)
        ):
            return cache
        assert self.layout and self.padding
        return self.layout.join(parts, self.padding)


class OwnCacheRunner:
    """A sequence's `state` is taken before a call that may spoil it, and can be made anew."""

    def __init__(self, driver: Driver, ops: Ops[Any, Any], limits: Limits, vocabulary: int) -> None:
        self._driver, self._step, self.ops = driver, limits.max_tokens, ops
        count = torch.zeros(1, dtype=torch.int32, device=ops.device)
        self.logits = ops.rows(limits.max_sequences, vocabulary, count)
        self.sample = Sampler(ops, self.logits)
        self.drawn = self.sample.drawn

    def forward(self, chunks: list[Chunk]) -> None:
        """Leaves a row of `logits` for each chunk that samples, then those that score prompts."""
        found: dict[Chunk, Tensor] = {}  # the logits of its last tokens
        streams = [c for c in chunks if c.length == 1 and self._driver.layout and _is_current(c)]
        for batch in self._batches(streams):
            ids = [chunk.sequence.tokens[chunk.sequence.computed] for chunk in batch]
            logits, states = self._driver.decode(ids, [_take_state(chunk) for chunk in batch])
            for chunk, row, state in zip(batch, logits.split(1), states, strict=True):
                found[chunk], chunk.sequence.state = row, state
        for chunk in chunks:
            if chunk not in found and (self._driver.continues or chunk.samples or chunk.scores):
                found[chunk] = self._read(chunk)
        rows = [found[chunk][-1:] for chunk in chunks if chunk.samples]
        rows += [found[chunk][: len(chunk.scores)] for chunk in chunks if chunk.scores]
        self.logits.count.fill_(count := sum(map(len, rows)))
        if count:
            self.logits.data[:count, : self.logits.width] = torch.cat(rows)

    def read_blocks(self, blocks: Sequence[int]) -> NoReturn:
        raise TypeError(NO_KV_TRANSFER)

    def write_blocks(self, blocks: Sequence[int], shards: list[Tensor]) -> NoReturn:
        raise TypeError(NO_KV_TRANSFER)

    def wait(self) -> None:
        if self.ops.device.type == "cuda":
            torch.cuda.synchronize()

    def _read(self, chunk: Chunk) -> Tensor:
        driver, sequence = self._driver, chunk.sequence
        tokens, first = sequence.tokens, sequence.computed
        start, end, held = 0, first + chunk.length, _take_state(chunk)
        if driver.continues:
            for at in () if held else range(0, first, self._step):
                _, held = driver.extend(tokens[at : min(at + self._step, first)].tolist(), held, 1)
            start = first
        keep = end - chunk.scores.start if chunk.scores else 1
        logits, held = driver.extend(tokens[start:end].tolist(), held if start else None, keep)
        sequence.state = held if driver.layout else None
        return logits

    def _batches(self, streams: list[Chunk]) -> Iterator[list[Chunk]]:
        layout, batch, spare = self._driver.layout, list[Chunk](), _FREE_PADDING
        for chunk in sorted(streams, key=lambda chunk: -chunk.sequence.computed):
            length = chunk.sequence.computed
            if batch and layout and layout.grows:
                spare += 2 * length - batch[0].sequence.computed
            if batch and (spare < 0 or not self._driver.padding):
                yield batch
                batch, spare = [], _FREE_PADDING
            batch.append(chunk)
        if batch:
            yield batch


def _is_current(chunk: Chunk) -> bool:
    state = chunk.sequence.state
    return state is not None and bool(state.length == chunk.sequence.computed)


def _take_state(chunk: Chunk) -> Any:
    state = chunk.sequence.state if _is_current(chunk) else None
    chunk.sequence.state = None
    return state
