"""One step at a time: schedule, forward, sample.

A launched step's tokens stand in their sequences as -1 - row until they are collected. The ops can
read such an id from the sampler's last output, so with `overlap` the next step is scheduled and
launched while the device still works on this one. A sequence that stops has then wasted one row.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from octavo.engine.messages import FinishReason, Output, Request, Runtime
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Chunk, Scheduler
from octavo.engine.sequence import Sequence
from octavo.errors import RequestError, one_line

logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    chunks: list[Chunk]
    tokens: Callable[[], list[int]]  # waits for one for each chunk that samples


class Engine:
    """Only `check` may be called from a second thread."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        runtime: Runtime,
        context_length: int,
        overlap: bool = False,
    ) -> None:
        self.runner, self.scheduler, self.runtime = runner, scheduler, runtime
        self.context_length = context_length
        # The last token is sampled but never cached.
        self._longest = min(context_length, runtime.num_blocks * runtime.block_size + 1)
        self._sequences: dict[str, Sequence] = {}
        self._overlap = overlap
        self._flight: _Flight | None = None

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def check(self, request: Request) -> None:
        """Refuses a request that could never run."""
        prompt, vocabulary = request.prompt, self.runner.logits.width
        if not prompt:
            raise RequestError("the prompt has no tokens", "prompt")
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            raise RequestError(f"the prompt has a token id outside 0 to {vocabulary - 1}", "prompt")
        if len(prompt) >= self._longest:
            raise RequestError(
                f"This server's maximum context length is {self._longest} tokens, given its KV "
                f"cache, but the prompt has {len(prompt)} and the answer needs at least one more.",
                "prompt",
                "context_length_exceeded",
            )

    def add(self, request: Request) -> None:
        """Takes a request that `check` has passed."""
        self._sequences[request.id] = sequence = Sequence(request)
        self.scheduler.add(sequence)

    def abort(self, request_id: str) -> list[Output]:
        sequence = self._sequences.get(request_id)
        return [] if sequence is None else [self._finish(sequence, [], "abort")]

    def step(self) -> list[Output]:
        chunks = self.scheduler.schedule()
        return self._run(chunks, self._overlap) if chunks else self._collect()

    def _run(self, chunks: list[Chunk], overlap: bool) -> list[Output]:
        try:
            self.runner.forward(chunks)
            tokens = self.runner.sample([chunk.sequence for chunk in chunks if chunk.samples])
        except Exception as error:
            self.runner.wait()
            outputs = self._collect()
            for chunk in filter(self._wanted, chunks):
                # Redoing a chunk changes nothing, so running each alone finds the culprit.
                if len(chunks) > 1:
                    outputs += self._run([chunk], overlap=False)
                    continue
                logger.exception("request %s failed", chunk.sequence.id)
                outputs.append(self._finish(chunk.sequence, [], "error", one_line(error)))
            return outputs
        outputs = self._collect()
        self._take_off(_Flight(chunks, tokens))
        return outputs if overlap else outputs + self._collect()

    def _take_off(self, flight: _Flight) -> None:
        """The device runs steps in order, so later ones may already share or reuse the blocks."""
        self._flight, row = flight, 0
        for chunk in flight.chunks:
            if self._wanted(chunk):
                self.scheduler.complete(chunk)
                if chunk.samples:
                    chunk.sequence.tokens.append(-1 - row)
                    if self._full(chunk.sequence):
                        self.scheduler.remove(chunk.sequence)
            row += chunk.samples

    def _collect(self) -> list[Output]:
        flight, self._flight = self._flight, None
        if flight is None:
            return []
        sampled = zip((c for c in flight.chunks if c.samples), flight.tokens(), strict=True)
        return [self._settle(c.sequence, token) for c, token in sampled if self._wanted(c)]

    def _settle(self, sequence: Sequence, token: int) -> Output:
        if token < 0:
            return self._finish(sequence, [], "error", "the model's logits are not finite")
        sequence.tokens[-1] = token
        if token in sequence.sampling.stop_token_ids:
            return self._finish(sequence, [token], "stop")
        if self._full(sequence):
            return self._finish(sequence, [token], "length")
        return Output(sequence.id, [token], sequence.cached)

    def _wanted(self, chunk: Chunk) -> bool:
        return self._sequences.get(chunk.sequence.id) is chunk.sequence

    def _full(self, sequence: Sequence) -> bool:
        """A full sequence left the scheduler when its last token was launched."""
        most = min(sequence.sampling.max_tokens, self._longest - sequence.prompt_length)
        return sequence.generated >= max(most, 1)

    def _finish(
        self, sequence: Sequence, tokens: list[int], reason: FinishReason, error: str | None = None
    ) -> Output:
        if not self._full(sequence):
            self.scheduler.remove(sequence)
        del self._sequences[sequence.id]
        return Output(sequence.id, tokens, sequence.cached, reason, error)
