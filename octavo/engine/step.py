"""The work of one step, and the limits that it has to keep."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from octavo.engine.sequence import DraftToken, Sequence


class Chunk(NamedTuple):
    """The next `length` tokens of a sequence. Only one that reaches its end samples."""

    sequence: Sequence
    length: int
    samples: bool
    scores: range = range(0)  # the positions among them whose logits score the prompt
    draft: tuple[DraftToken, ...] = ()  # these follow its last token, and each samples too


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_sequences: int  # and so the rows of logits
    max_tokens: int  # in one step
    # The context at which a token's attention costs as much as the rest of it. Prompt chunks
    # shrink beyond it, so that a long prompt does not stall the other streams.
    costly_context: int
    prefix_caching: bool = True

    def token_cost(self, context: int) -> float:
        """How much of a step's budget one token takes, after so many others."""
        return max(1.0, context / self.costly_context)


class Step:
    """One step's chunks as they are chosen, and what is left of its tokens and rows of logits."""

    def __init__(self, limits: Limits, streams: list[Sequence]) -> None:
        self._limits = limits
        self._streams = {sequence: Chunk(sequence, 1, True) for sequence in streams}
        self._paused: dict[Sequence, Chunk] = {}
        self.prompts: dict[Sequence, Chunk] = {}
        self.budget = limits.max_tokens - len(streams)
        self.rows = limits.max_sequences - len(streams)
        self.in_flight: set[bytes] = set()  # the hashes of the blocks that are being computed
        self.unfit: set[Sequence] = set()  # waiting sequences that this step has no room for

    @property
    def has_room(self) -> bool:
        return self.budget > 0 and self.rows > 0

    def add_prompt(self, sequence: Sequence) -> Chunk:
        """Adds as much of a prompt as there is room for."""
        cost = self._limits.token_cost(sequence.computed)
        left = len(sequence.tokens) - sequence.computed
        count = min(left, max(1, int(self.budget / cost)))
        scores = range(0)
        if sequence.is_scoring:
            count = min(count, sequence.scored - sequence.computed + self.rows)
            end = min(sequence.computed + count, sequence.prompt_length - 1)
            scores = range(sequence.scored, end)
        self.prompts[sequence] = chunk = Chunk(sequence, count, count == left, scores)
        self.rows -= len(scores) + chunk.samples
        self.budget -= round(count * cost)
        return chunk

    def pause(self, stream: Sequence) -> None:
        """Leaves a stream out, unless there is room for it in the end."""
        if chunk := self._streams.pop(stream, None):
            self._paused[stream] = chunk
            self.budget, self.rows = self.budget + 1, self.rows + 1

    def drop(self, stream: Sequence) -> None:
        self.pause(stream)
        del self._paused[stream]

    def chunks(self) -> list[Chunk]:
        resumed = itertools.islice(self._paused.values(), max(0, min(self.budget, self.rows)))
        return [*self._streams.values(), *resumed, *self.prompts.values()]
