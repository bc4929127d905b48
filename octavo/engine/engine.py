"""One step at a time: schedule, forward, sample."""

import logging

from octavo.engine.messages import FinishReason, Output, Request, Runtime
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Chunk, Scheduler
from octavo.engine.sequence import Sequence
from octavo.errors import RequestError, one_line

logger = logging.getLogger(__name__)


class Engine:
    """Only `check` may be called from a second thread."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, runtime: Runtime, context_length: int
    ) -> None:
        self.runner, self.scheduler, self.runtime = runner, scheduler, runtime
        self.context_length = context_length
        # The last token is sampled but never cached.
        self._longest = min(context_length, runtime.num_blocks * runtime.block_size + 1)
        self._sequences: dict[str, Sequence] = {}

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
        return self._run(chunks) if chunks else []

    def _run(self, chunks: list[Chunk]) -> list[Output]:
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        try:
            self.runner.forward(chunks)
            tokens = self.runner.sample(sampled)
        except Exception as error:
            # Redoing a chunk changes nothing, so the culprit can be found by running each alone.
            if len(chunks) > 1:
                return [output for chunk in chunks for output in self._run([chunk])]
            logger.exception("request %s failed", chunks[0].sequence.id)
            return [self._finish(chunks[0].sequence, [], "error", one_line(error))]
        for chunk in chunks:
            self.scheduler.complete(chunk)
        return list(map(self._append, sampled, tokens))

    def _append(self, sequence: Sequence, token: int) -> Output:
        if token < 0:
            return self._finish(sequence, [], "error", "the model's logits are not finite")
        sequence.tokens.append(token)
        if token in sequence.sampling.stop_token_ids:
            return self._finish(sequence, [token], "stop")
        if (
            sequence.generated >= sequence.sampling.max_tokens
            or len(sequence.tokens) >= self._longest
        ):
            return self._finish(sequence, [token], "length")
        return Output(sequence.id, [token], sequence.cached)

    def _finish(
        self, sequence: Sequence, tokens: list[int], reason: FinishReason, error: str | None = None
    ) -> Output:
        self.scheduler.remove(sequence)
        del self._sequences[sequence.id]
        return Output(sequence.id, tokens, sequence.cached, reason, error)
