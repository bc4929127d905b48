"""A runner on each rank. Rank 0 schedules and samples, and the others follow its orders."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.engine.distributed.collectives import TensorParallelGroup
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.step import Limits
from octavo.models.decoder import DecoderModel
from octavo.models.loader.sharding import Shard
from octavo_kernels.ops import Rows


class RanksOutOfSync(BaseException):
    """The ranks are out of step. It is no fault of a request's, so no handler for those gets it."""


class _Order(enum.IntEnum):
    STEP = 1
    READ = 2
    WRITE = 3


class TensorParallelRunner(ModelRunner):
    def __init__(
        self,
        model: DecoderModel,
        caches: list[Any],
        limits: Limits,
        context_length: int,
        ranks: TensorParallelGroup,
    ) -> None:
        self._ranks, count = ranks, ranks.shard.ranks
        self._vocabularies = [Shard(rank, count).of(model.vocabulary) for rank in range(count)]
        super().__init__(model, caches, limits, context_length, ranks.all_reduce)
        self._block_bytes = ranks.exchange(self._layers[0].shape[1])

    def follow(self) -> None:
        """The whole life of a rank other than 0."""
        while True:
            order, *numbers = self._ranks.order()
            if order == _Order.STEP:
                self._step(*numbers)
                continue
            blocks = torch.empty(numbers[0], dtype=torch.int64)
            self._ranks.share_on_host(blocks)
            if order == _Order.READ:
                self._ranks.send(super().read_blocks(blocks.tolist())[0], 0)
            else:
                data = self._ranks.receive(self._room(len(blocks), self._ranks.shard.rank), 0)
                super().write_blocks(blocks.tolist(), [data])

    def read_blocks(self, blocks: Sequence[int]) -> list[Tensor]:
        with _in_step():
            self._name(_Order.READ, blocks)
            others = range(1, self._ranks.shard.ranks)
            own = super().read_blocks(blocks)
            return own + [self._ranks.receive(self._room(len(blocks), r), r) for r in others]

    def write_blocks(self, blocks: Sequence[int], shards: list[Tensor]) -> None:
        with _in_step():
            self._name(_Order.WRITE, blocks)
            for rank, data in enumerate(shards[1:], 1):
                self._ranks.send(data.contiguous(), rank)
            super().write_blocks(blocks, shards[:1])

    def _sampled_from(self, own: Rows) -> Rows:
        self._own_logits = own
        if self._ranks.shard.rank:
            return own
        return self.ops.rows(len(own.data), self._vocabularies[0].total, own.count)

    def _launch(self, rows: int, sampled: int, size: int) -> None:
        with _in_step():
            self._ranks.order(_Order.STEP, rows, sampled, size)
            ids = self._inputs["ids"][:rows]  # only this rank knows what the last step drew
            ids.copy_(ids.where(ids >= 0, self.drawn[(-1 - ids).clamp(min=0)].clamp(min=0)))
            self._step(rows, sampled, size)

    def _step(self, rows: int, sampled: int, size: int) -> None:
        self._ranks.share(self._inputs.memory[:size])
        own, ids = self._vocabularies[self._ranks.shard.rank], self._inputs["ids"][:rows]
        ids.copy_((ids - own.start).where((ids >= own.start) & (ids < own.stop), own.size))
        self._forward(rows)
        if sampled:
            widest = self._vocabularies[0].size  # the others' blank makes up what they lack
            pieces = self._ranks.gather(self._own_logits.data[:sampled, :widest].contiguous())
            for span, piece in zip(self._vocabularies, pieces, strict=False):
                self.logits.data[:sampled, span.start : span.stop] = piece[:, : span.size]

    def _name(self, order: _Order, blocks: Sequence[int]) -> None:
        self._ranks.order(order, len(blocks))
        self._ranks.share_on_host(torch.tensor(blocks, dtype=torch.int64))

    def _room(self, blocks: int, rank: int) -> Tensor:
        return torch.empty(len(self._layers), blocks, self._block_bytes[rank], dtype=torch.uint8)


@contextlib.contextmanager
def _in_step() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RanksOutOfSync(str(error)) from error
