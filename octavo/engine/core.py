"""One step at a time: schedule, forward, sample.

A launched step's tokens stand in their sequences as -1 - row until they are collected. The ops can
read such an id from the sampler's last output, so with `overlap` the next step is scheduled and
launched while the device still works on this one. A sequence that stops has then wasted one row.
Penalties and grammars need the last token, so they wait for it between `forward` and `sample`.
A step with drafts overlaps with no other.
"""

import itertools
import logging
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.runner.own_cache_runner import OwnCacheRunner
from octavo.engine.sample.logits_processors import Shaper
from octavo.engine.sample.logprobs import Scoring
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Drawing, Sequence
from octavo.engine.spec_decode.speculator import Speculation
from octavo.engine.step import Chunk
from octavo.engine.types import FinishReason, KVPayload, Logprobs, Output, Request, RuntimeInfo
from octavo.errors import RequestError, UnavailableError, context_exceeded, one_line

logger = logging.getLogger(__name__)
# A parcel lies in shared memory, and is only read.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class _Flight(NamedTuple):
    chunks: list[Chunk]
    tokens: Callable[[], list[int]]  # waits for one for each chunk that samples, and each guess
    scoring: Scoring


class Engine:
    """Only `check` may be called from a second thread."""

    def __init__(
        self,
        runner: ModelRunner | OwnCacheRunner,
        scheduler: Scheduler,
        runtime: RuntimeInfo,
        context_length: int,
        overlap: bool = False,
        speculation: Speculation | None = None,
    ) -> None:
        self.runner, self.scheduler, self.runtime = runner, scheduler, runtime
        self.context_length = context_length
        # The last token is sampled but never cached.
        self._longest = min(context_length, runtime.num_blocks * runtime.block_size + 1)
        self._sequences: dict[str, Sequence] = {}
        self._overlap, self._speculation = overlap, speculation
        self._shaper = Shaper(runner.logits)
        self._flight: _Flight | None = None
        self.prefilled_tokens = self.received_blocks = self.guesses = self.right_guesses = 0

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
            raise UnavailableError(message, code="replica_lost")
        for field, ids in [
            ("prompt", prompt),
            ("logit_bias", request.sampling.logit_bias),
            ("stop_token_ids", request.sampling.stop_token_ids),
        ]:
            if ids and (min(ids) < 0 or max(ids) >= vocabulary):
                raise RequestError(f"{field} has a token id outside 0 to {vocabulary - 1}", field)
        if len(request.sampling.stop_token_ids) == vocabulary and request.sampling.min_tokens:
            raise RequestError("min_tokens cannot be met, since every token stops", "min_tokens")
        if request.output_tokens and len(prompt) + len(request.output_tokens) >= self._longest:
            message = "No generator with room to go on with this answer is left."
            raise UnavailableError(message, code="replica_lost")
        if len(prompt) >= self._longest:
            cause = ", given the KV cache"
            raise context_exceeded("prompt", len(prompt), self._longest, cause=cause)

    def add(self, request: Request) -> None:
        """Takes a request that `check` has passed."""
        self._sequences[request.id] = sequence = Sequence(request)
        sequence.max_tokens = min(sequence.max_tokens, self._longest - sequence.prompt_length)
        self.scheduler.add(sequence)

    def abort(self, request_id: str) -> list[Output]:
        sequence = self._sequences.get(request_id)
        return [] if sequence is None else [self._finish(sequence, [], "abort")]

    def step(self) -> list[Output]:
        speculation = self._speculation
        waits = self._flight and speculation and speculation.is_worth_waiting()
        outputs = self._collect() if waits else []
        chunks = self.scheduler.schedule()
        while self.scheduler.arrivals:
            blocks, kv_payload = self.scheduler.arrivals.pop()
            shards = [torch.from_numpy(shard)[:, -len(blocks) :] for shard in kv_payload.shards]
            self.runner.write_blocks(blocks, shards)
            self.received_blocks += len(blocks)
        if not chunks:
            return outputs + self._collect()
        if speculation and not self._flight:
            chunks = speculation.extend(chunks, self._overlap)
        return outputs + self._run(chunks, self._overlap and not any(c.draft for c in chunks))

    def _run(self, chunks: list[Chunk], overlap: bool, again: bool = False) -> list[Output]:
        outputs: list[Output] = []
        sampled: list[Drawing] = []
        for chunk in chunks:
            sampled += (chunk.sequence, *chunk.draft) if chunk.samples else ()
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
                if len(chunks) > 1 or chunk.draft:  # running each alone finds the culprit
                    outputs += self._run([chunk._replace(draft=())], overlap=False, again=True)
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

    def _draw(self, chunks: list[Chunk], sampled: list[Drawing]) -> _Flight:
        self._shaper.apply(sampled)
        scoring = Scoring(self.runner.logits, chunks, sampled)
        self._shaper.apply_min_p(sampled)
        tokens = self.runner.sample(sampled)
        scoring.pick(self.runner.drawn)
        return _Flight(chunks, tokens, scoring)

    def _take_off(self, flight: _Flight) -> None:
        """The device runs steps in order, so later ones may already share or reuse the blocks."""
        self._flight, row = flight, 0
        for chunk in flight.chunks:
            if self._wanted(chunk):
                self._advance(chunk, row)
            row += chunk.samples + len(chunk.draft)

    def _advance(self, chunk: Chunk, row: int) -> None:
        self.scheduler.complete(chunk)
        self.prefilled_tokens += chunk.length - chunk.samples
        if chunk.samples:
            self._pack(chunk.sequence)
            chunk.sequence.tokens.append(-1 - row)
            if self._full(chunk.sequence):
                self.scheduler.remove(chunk.sequence)

    def _pack(self, sequence: Sequence) -> None:
        if (first := sequence.export_from) is not None:
            shards = self.runner.read_blocks(sequence.blocks[first:].tolist())
            arrays, seconds = [s.numpy() for s in shards], time.monotonic() - sequence.started
            sequence.kv_payload = KVPayload(first, arrays, sequence.cached, seconds)

    def _collect(self) -> list[Output]:
        flight, self._flight = self._flight, None
        if flight is None:
            return []
        tokens, scores, outputs = iter(flight.tokens()), flight.scoring.collect(), []
        for chunk in (chunk for chunk in flight.chunks if chunk.samples):
            token, *after_guesses = itertools.islice(tokens, 1 + len(chunk.draft))
            if self._wanted(chunk):
                outputs.append(self._settle(chunk.sequence, token, scores.get(chunk.sequence)))
            if chunk.draft:
                outputs += self._verify(chunk, after_guesses, scores)
        return outputs

    def _verify(
        self, chunk: Chunk, drawn: list[int], scores: dict[Drawing, Logprobs]
    ) -> list[Output]:
        """Each right guess stands for a whole step of its own."""
        sequence, outputs = chunk.sequence, []
        for guess, token in zip(chunk.draft, drawn, strict=True):
            sound = self._wanted(chunk) and not (guess.matcher and guess.matcher.error)
            if not sound or sequence.tokens[-1] != guess.token:
                break
            self._advance(chunk, 0)
            outputs.append(self._settle(sequence, token, scores.get(guess)))
        self.guesses += len(chunk.draft)
        self.right_guesses += len(outputs)
        return outputs

    def _settle(self, sequence: Sequence, token: int, score: Logprobs | None) -> Output:
        sampling, matcher = sequence.sampling, sequence.matcher
        if matcher and matcher.error:
            return self._finish(sequence, [], "error", matcher.error)._replace(
                error_type=RequestError
            )
        if token < 0:
            return self._finish(sequence, [], "error", "the model's logits are not finite")
        sequence.tokens[-1] = token
        sequence.prefill_seconds = sequence.prefill_seconds or time.monotonic() - sequence.started
        if not sampling.max_tokens:
            output = self._finish(sequence, [], "length")._replace(kv_payload=sequence.kv_payload)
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
        prompt_logprobs, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), []
        return output._replace(
            logprobs=(score,) * len(output.tokens), prompt_logprobs=prompt_logprobs
        )

    def _wanted(self, chunk: Chunk) -> bool:
        return self._sequences.get(chunk.sequence.id) is chunk.sequence

    def _full(self, sequence: Sequence) -> bool:
        """A full sequence left the scheduler when its last token was launched."""
        return sequence.generated >= max(sequence.max_tokens, 1)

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
