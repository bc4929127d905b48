"""A small model that guesses the large one's next tokens.

Its cache has the same block numbers, so it needs no pool of its own. It draws with the request's
seed, so where the two models agree on the odds they agree on the token, at any temperature.
"""

from array import array

from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk, Limits
from octavo.engine.types import Request

_PRIOR, _LEARNING, _FORGETTING = 0.7, 0.08, 0.01


class Shadow(Sequence):
    """A sequence as far as the draft model has read it, for as long as it holds its blocks."""

    __slots__ = ("_agreement", "known")

    def __init__(self, of: Sequence) -> None:
        super().__init__(Request(of.id, [], of.sampling))
        self.blocks, self._agreement = of.blocks, _PRIOR
        self.known = 0  # how many of its tokens are the real ones; the rest are guesses

    def chance(self) -> float:
        """That a guess is right. A low one recovers, or it would never be tried again."""
        self._agreement += _FORGETTING * max(_PRIOR - self._agreement, 0)
        return self._agreement

    def follow(self, tokens: "array[int]", vocabulary: int) -> None:
        for guess, token in zip(self.tokens[self.known :], tokens[self.known :], strict=False):
            self._agreement += _LEARNING * ((guess == token) - self._agreement)
            if guess != token:
                break
            self.known += 1
        self.computed = min(self.computed, self.known, len(tokens) - 1)
        new = (token if token < vocabulary else 0 for token in tokens[self.known :])
        self.tokens[self.known :], self.known = array("i", new), len(tokens)


class DraftModel:
    def __init__(
        self, runner: ModelRunner, limits: Limits, context_length: int, cost: float
    ) -> None:
        """`cost` is that of its step, as a share of the large model's."""
        self.cost, self.context_length = cost, context_length
        self._runner, self._limits = runner, limits
        self._holds: dict[int, bytes | None] = {}  # the hash of what it last wrote to each block

    def guess(self, wanted: list[tuple[Sequence, Shadow, int]]) -> dict[Sequence, list[int]]:
        """So many tokens for each, but none for one whose prompt it has yet to finish reading."""
        chunks, budget = [], self._limits.max_tokens
        for sequence, shadow, _ in wanted:
            shadow.follow(sequence.tokens, self._runner.logits.width)
            self._skip_cached(sequence, shadow)
        for sequence, shadow, _ in sorted(wanted, key=lambda it: it[1].known - it[1].computed):
            if count := min(left := shadow.known - shadow.computed, budget):
                self._note_written(sequence, shadow.computed, shadow.computed + count)
                chunks.append(Chunk(shadow, count, count == left))
                budget -= count
        ends = {id(shadow): shadow.known + count for _, shadow, count in wanted}
        while chunks:
            self._runner.forward(chunks)
            sampled = [chunk.sequence for chunk in chunks if chunk.samples]
            for chunk in chunks:
                chunk.sequence.computed += chunk.length
            for drawing, token in zip(sampled, self._runner.sample(sampled)(), strict=True):
                drawing.tokens.append(max(token, 0))
            chunks = [Chunk(s, 1, True) for s in sampled if len(s.tokens) < ends[id(s)]]
        return {sequence: list(shadow.tokens[shadow.known :]) for sequence, shadow, _ in wanted}

    def _skip_cached(self, sequence: Sequence, shadow: Shadow) -> None:
        size = self._limits.block_size
        while not shadow.computed % size and shadow.computed + size < shadow.known:
            index = shadow.computed // size
            if self._holds.get(shadow.blocks[index]) != sequence.block_hash(index, size):
                return
            shadow.computed += size

    def _note_written(self, sequence: Sequence, start: int, end: int) -> None:
        """A mistake here could only make guesses worse."""
        size = self._limits.block_size
        for index in range(start // size, -(-end // size)):
            full = (index + 1) * size <= end
            self._holds[sequence.blocks[index]] = sequence.block_hash(index, size) if full else None
