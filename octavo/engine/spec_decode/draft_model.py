"""The draft model proposer: a small model that proposes the target model's next tokens.

Its KV cache has the same block numbers as the target's, so it needs no pool of its own. It samples
with the request's seed, so where the two models agree on the probabilities they agree on the token,
at any temperature.
"""

from array import array

from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk
from octavo.engine.types import Proposer, Request
from octavo_kernels.ops import ceil_div

_PRIOR = 0.7  # the acceptance rate that a sequence starts with
_LEARNING_RATE = 0.08  # how far each verified draft token moves the rate
_RECOVERY_RATE = 0.01  # how far a low rate returns to the prior each time that it is read


class DraftSequence(Sequence):
    """The draft model's state for one sequence: what it has read, and what it has proposed.

    It shares the target sequence's block table, and is dropped when the target frees its blocks.
    """

    def __init__(self, target: Sequence) -> None:
        super().__init__(Request(target.id, [], target.sampling, spans=target.spans))
        self.blocks, self._acceptance_rate = target.blocks, _PRIOR
        self.known = 0  # how many of its tokens are the target's; the rest are draft tokens

    def acceptance_rate(self) -> float:
        """Returns the estimated rate. A low one recovers, or drafts would never be tried again."""
        self._acceptance_rate += _RECOVERY_RATE * max(_PRIOR - self._acceptance_rate, 0)
        return self._acceptance_rate

    def update(self, tokens: "array[int]", vocab_size: int) -> None:
        """Catches up with the target's tokens, and learns from how its own drafts fared."""
        for draft, token in zip(self.tokens[self.known :], tokens[self.known :], strict=False):
            outcome = 1 if draft == token else 0
            self._acceptance_rate += _LEARNING_RATE * (outcome - self._acceptance_rate)
            if draft != token:
                break
            self.known += 1
        self.computed = min(self.computed, self.known, len(tokens) - 1)
        # The draft model's vocabulary may be the smaller one.
        new = (token if token < vocab_size else 0 for token in tokens[self.known :])
        self.tokens[self.known :], self.known = array("i", new), len(tokens)


class DraftModel:
    """Runs the draft model. `cost` is that of its step, as a share of the target model's."""

    name: Proposer = "draft_model"

    def __init__(self, runner: ModelRunner, context_length: int, cost: float) -> None:
        self.cost, self.context_length = cost, context_length
        self._runner, self._limits = runner, runner.limits
        # Its own prefix cache: the hash of what it last wrote to each block, if that was full.
        self._block_hashes: dict[int, bytes | None] = {}

    def propose(self, jobs: list[tuple[Sequence, DraftSequence, int]]) -> dict[Sequence, list[int]]:
        """Returns the given number of draft tokens for each target sequence.

        A sequence gets none while the draft model is still reading its prompt, which it does in
        chunks, the shortest first.
        """
        chunks, budget = [], self._limits.max_tokens
        for target, draft, _ in jobs:
            draft.update(target.tokens, self._runner.logits.width)
            self._skip_cached(target, draft)
        for target, draft, _ in sorted(jobs, key=lambda job: job[1].known - job[1].computed):
            left = draft.known - draft.computed
            if count := min(left, budget):
                self._note_written(target, draft.computed, draft.computed + count)
                chunks.append(Chunk(draft, count, count == left))
                budget -= count
        ends: dict[Sequence, int] = {draft: draft.known + count for _, draft, count in jobs}
        while chunks:
            self._runner.forward(chunks)
            sampled = [chunk.sequence for chunk in chunks if chunk.samples]
            for chunk in chunks:
                chunk.sequence.computed += chunk.length
            for sequence, token in zip(sampled, self._runner.sample(sampled)(), strict=True):
                sequence.tokens.append(max(token, 0))
            chunks = [Chunk(s, 1, True) for s in sampled if len(s.tokens) < ends[s]]
        return {target: list(draft.tokens[draft.known :]) for target, draft, _ in jobs}

    def _skip_cached(self, target: Sequence, draft: DraftSequence) -> None:
        """Skips the next blocks that already hold the draft model's keys and values."""
        size = self._limits.block_size
        while not draft.computed % size and draft.computed + size < draft.known:
            index = draft.computed // size
            if self._block_hashes.get(draft.blocks[index]) != target.block_hash(index, size):
                return
            draft.computed += size

    def _note_written(self, target: Sequence, start: int, end: int) -> None:
        """Records the blocks that these positions write. A mistake could only make drafts worse."""
        size = self._limits.block_size
        for index in range(start // size, ceil_div(end, size)):
            block, is_full = target.blocks[index], (index + 1) * size <= end
            self._block_hashes[block] = target.block_hash(index, size) if is_full else None
