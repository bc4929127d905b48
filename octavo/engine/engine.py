"""One step at a time: schedule, forward, sample.

A launched step's tokens stand in their sequences as -1 - row until they are collected. The ops can
read such an id from the sampler's last output, so with `overlap` the next step is scheduled and
launched while the device still works on this one. A sequence that stops has then wasted one row.
Penalties and grammars need the last token, so they wait for it between `forward` and `sample`.
"""

import logging
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from octavo.engine.messages import FinishReason, Output, Parcel, Request, Runtime, Score
from octavo.engine.own_cache import OwnCacheRunner
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Chunk, Scheduler
from octavo.engine.scores import Scoring
from octavo.engine.sequence import Sequence
from octavo.engine.shaping import Shaper
from octavo.errors import RequestError, one_line

logger = logging.getLogger(__name__)
# A parcel lies in shared memory, and is only read.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class _Flight(NamedTuple):
    chunks: list[Chunk]
    tokens: Callable[[], list[int]]  # waits for one for each chunk that samples
    scoring: Scoring


class Engine:
    """Only `check` may be called from a second thread."""

    def __init__(
        self,
        runner: Runner | OwnCacheRunner,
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
        self._shaper = Shaper(runner.logits)
        self._flight: _Flight | None = None
        self.prefilled_tokens = self.received_blocks = 0

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def check(self, request: Request) -> None:
        """Refuses a request that could never run."""
        prompt, vocabulary = request.prompt, self.runner.logits.width
        if not prompt:
            raise RequestError("the prompt has no tokens", "prompt")
        if request.adapter is not None and request.adapter not in self.runtime.adapters:
            message = f"No generator with the adapter {request.adapter!r} is up."
            raise RequestError(message, code="replica_lost", status=503)
        for field, ids in [
            ("prompt", prompt),
            ("logit_bias", request.sampling.logit_bias),
            ("stop_token_ids", request.sampling.stop_token_ids),
        ]:
            if ids and (min(ids) < 0 or max(ids) >= vocabulary):
                raise RequestError(f"{field} has a token id outside 0 to {vocabulary - 1}", field)
        if len(request.sampling.stop_token_ids) == vocabulary and request.sampling.min_tokens:
            raise RequestError("min_tokens cannot be met, since every token stops", "min_tokens")
        if request.answered and len(prompt) + len(request.answered) >= self._longest:
            message = "No generator with room to go on with this answer is left."
            raise RequestError(message, code="replica_lost", status=503)
        if len(prompt) >= self._longest:
            raise RequestError(
                f"This model's maximum context length is {self._longest} tokens, given the KV "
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
        while self.scheduler.arrivals:
            blocks, parcel = self.scheduler.arrivals.pop()
            shards = [torch.from_numpy(shard)[:, -len(blocks) :] for shard in parcel.shards]
            self.runner.write_blocks(blocks, shards)
            self.received_blocks += len(blocks)
        return self._run(chunks, self._overlap) if chunks else self._collect()

    def _run(self, chunks: list[Chunk], overlap: bool, again: bool = False) -> list[Output]:
        outputs: list[Output] = []
        sampled = [chunk.sequence for chunk in chunks if chunk.samples]
        try:
            if again and self.runtime.state_slots:
                self._rewind(chunks[0].sequence)
            self.runner.forward(chunks)
            if any(sequence.matcher or sequence.penalties for sequence in sampled):
                outputs += self._collect()
            flight = self._draw(chunks, sampled)
        except Exception as error:
            self.runner.wait()
            outputs += self._collect()
            for chunk in filter(self._wanted, chunks):
                if len(chunks) > 1:  # running each alone finds the culprit
                    outputs += self._run([chunk], overlap=False, again=True)
                    continue
                logger.exception("request %s failed", chunk.sequence.id)
                outputs.append(self._finish(chunk.sequence, [], "error", one_line(error)))
            return outputs
        outputs += self._collect()
        self._take_off(flight)
        return outputs if overlap else outputs + self._collect()

    def _rewind(self, sequence: Sequence) -> None:
        """Redoing a chunk changes no KV block, but a recurrent state may have taken it in."""
        end, step = sequence.computed, self.scheduler.limits.max_tokens
        try:
            for start in range(0, end, step):
                sequence.computed = start
                self.runner.forward([Chunk(sequence, min(step, end - start), False)])
        finally:
            sequence.computed = end

    def _draw(self, chunks: list[Chunk], sampled: list[Sequence]) -> _Flight:
        self._shaper.apply(sampled)
        scoring = Scoring(self.runner.logits, chunks)
        self._shaper.apply_min_p(sampled)
        tokens = self.runner.sample(sampled)
        scoring.pick(self.runner.drawn)
        return _Flight(chunks, tokens, scoring)

    def _take_off(self, flight: _Flight) -> None:
        """The device runs steps in order, so later ones may already share or reuse the blocks."""
        self._flight, row = flight, 0
        for chunk in flight.chunks:
            if self._wanted(chunk):
                self.scheduler.complete(chunk)
                self.prefilled_tokens += chunk.length - chunk.samples
                if chunk.samples:
                    self._pack(chunk.sequence)
                    chunk.sequence.tokens.append(-1 - row)
                    if self._full(chunk.sequence):
                        self.scheduler.remove(chunk.sequence)
            row += chunk.samples

    def _pack(self, sequence: Sequence) -> None:
        if (first := sequence.export_from) is not None:
            shards = self.runner.read_blocks(sequence.blocks[first:].tolist())
            arrays, seconds = [s.numpy() for s in shards], time.monotonic() - sequence.started
            sequence.parcel = Parcel(first, arrays, sequence.cached, seconds)

    def _collect(self) -> list[Output]:
        flight, self._flight = self._flight, None
        if flight is None:
            return []
        sampled = zip((c for c in flight.chunks if c.samples), flight.tokens(), strict=True)
        scores = flight.scoring.collect()
        return [
            self._settle(chunk.sequence, token, scores.get(chunk.sequence))
            for chunk, token in sampled
            if self._wanted(chunk)
        ]

    def _settle(self, sequence: Sequence, token: int, score: Score | None) -> Output:
        sampling, matcher = sequence.sampling, sequence.matcher
        if matcher and matcher.error:
            return self._finish(sequence, [], "error", matcher.error)._replace(status=400)
        if token < 0:
            return self._finish(sequence, [], "error", "the model's logits are not finite")
        sequence.tokens[-1] = token
        sequence.prefill_seconds = sequence.prefill_seconds or time.monotonic() - sequence.started
        if not sampling.max_tokens:
            output = self._finish(sequence, [], "length")._replace(parcel=sequence.parcel)
        elif token in sampling.stop_token_ids:
            output = self._finish(sequence, [token], "stop")
        elif self._full(sequence):
            output = self._finish(sequence, [token], "length")
        else:
            output = _output(sequence, [token])
            if matcher:
                matcher.advance(token)
            if sequence.penalties:
                sequence.penalties.count(token)
        if score is None:
            return output
        prompt_scores, sequence.prompt_scores = tuple(sequence.prompt_scores), []
        return output._replace(scores=(score,) * len(output.tokens), prompt_scores=prompt_scores)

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
        return _output(sequence, tokens, reason, error)


def _output(
    sequence: Sequence,
    tokens: list[int],
    reason: FinishReason | None = None,
    error: str | None = None,
) -> Output:
    return Output(
        sequence.id,
        tokens,
        sequence.cached,
        reason,
        error,
        preemptions=sequence.preemptions,
        prefill_seconds=sequence.prefill_seconds,
    )
