"""The engine core, which runs one step at a time: schedule, forward, sample.

A step is first launched and later collected. In between, the host does not know the sampled tokens,
so each sequence holds the placeholder `-1 - row`, where `row` is its row of logits. The next
forward pass replaces such an id on the device, from the sampler's last output. So with `overlap`
(async scheduling), the next step is scheduled and launched while the device still works on this
one. If a sequence turns out to have stopped, one token was computed for nothing.

Two things limit the overlap. Logits processors that need the last token, such as penalties and
grammars, wait for it between `forward` and `sample`. A step with draft tokens overlaps no other.
"""

import logging
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from octavo.engine.live_weights import LiveWeights
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.runner.own_cache_runner import OwnCacheRunner
from octavo.engine.sample.logits_processors import apply_logits_processors, needs_last_token
from octavo.engine.sample.logprobs import StepLogprobs
from octavo.engine.scheduler import ReceivedKV, Scheduler
from octavo.engine.sequence import SampleRow, Sequence
from octavo.engine.spec_decode.speculator import Speculator
from octavo.engine.step import Chunk
from octavo.engine.types import FinishReason, KVPayload, Logprobs, Output, Request, RuntimeInfo
from octavo.errors import RequestError, UnavailableError, context_exceeded, one_line

logger = logging.getLogger(__name__)
# A KV payload lies in read-only shared memory, and the engine only reads it.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module="octavo")


class _PendingStep(NamedTuple):
    """A step that has been launched, and whose results the host has not yet read."""

    chunks: list[Chunk]
    tokens: Callable[[], list[int]]  # waits for the device, then gives a token for each sample row
    logprobs: StepLogprobs


class Engine:
    """Generates tokens for many requests at once: `add` them, then call `step` while it is `busy`.

    Not thread-safe. Only `check` and `adapters_in_use` may be called from a second thread.
    """

    def __init__(
        self,
        runner: ModelRunner | OwnCacheRunner,
        scheduler: Scheduler,
        runtime: RuntimeInfo,
        overlap: bool = False,
        speculator: Speculator | None = None,
        weights: LiveWeights | None = None,
    ) -> None:
        self.runner, self.scheduler, self.runtime = runner, scheduler, runtime
        self.weights = weights  # of a native model
        self.context_length = scheduler.limits.context_length
        # One more than the KV pool holds, since the last token is sampled but never cached.
        self._max_length = min(self.context_length, runtime.num_blocks * runtime.block_size + 1)
        self._sequences: dict[str, Sequence] = {}  # those whose last output is yet to come, by id
        self._overlap, self._speculator = overlap, speculator
        self._is_paced = runtime.backend == "native" and runtime.optimized
        self._pending: _PendingStep | None = None
        # Totals since the start.
        self.prefilled_tokens = self.received_blocks = self.draft_tokens = self.accepted_tokens = 0

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        return bool(self._sequences)

    def adapters_in_use(self) -> set[str | None]:
        """Returns the adapters of the unfinished requests."""
        return {sequence.adapter for sequence in list(self._sequences.values())}

    def check(self, request: Request) -> None:
        """Raises a `RequestError` if this engine could never run the request."""
        prompt, vocab_size = request.prompt, self.runner.logits.width
        if not prompt:
            raise RequestError("the prompt has no tokens", "prompt")
        adapters = self.weights.adapters.slots if self.weights else []
        if request.adapter is not None and request.adapter not in adapters:
            message = f"No generator with the adapter {request.adapter!r} is up."
            raise UnavailableError(message, code="replica_lost")
        for field, ids in [
            ("prompt", prompt),
            ("logit_bias", request.sampling.logit_bias),
            ("stop_token_ids", request.sampling.stop_token_ids),
        ]:
            if ids and (min(ids) < 0 or max(ids) >= vocab_size):
                raise RequestError(f"{field} has a token id outside 0 to {vocab_size - 1}", field)
        if request.spans:
            if not isinstance(self.runner, ModelRunner):
                raise RequestError("this engine takes no embedding spans", "prompt")
            self.runner.spans.check(request.spans, len(prompt), request.sampling.prompt_logprobs)
        if len(request.sampling.stop_token_ids) == vocab_size and request.sampling.min_tokens:
            raise RequestError("min_tokens cannot be met, since every token stops", "min_tokens")
        if request.output_tokens and len(prompt) + len(request.output_tokens) >= self._max_length:
            message = "No generator with room to go on with this answer is left."
            raise UnavailableError(message, code="replica_lost")
        if len(prompt) >= self._max_length:
            cause = ", given the KV cache"
            raise context_exceeded("prompt", len(prompt), self._max_length, cause=cause)

    def add(self, request: Request) -> None:
        """Queues a request that has passed `check`."""
        self._sequences[request.id] = sequence = Sequence(request)
        sequence.max_tokens = min(sequence.max_tokens, self._max_length - sequence.prompt_length)
        sequence.needs_last_token = needs_last_token(sequence)
        self.scheduler.add(sequence)

    def abort(self, request_id: str) -> list[Output]:
        """Stops a request and returns its last output, or nothing if it has already finished."""
        sequence = self._sequences.get(request_id)
        return [] if sequence is None else [self._finish(sequence, [], "abort")]

    def step(self) -> list[Output]:
        """Runs one step and returns the new outputs. With overlap, those of the previous step."""
        speculator, outputs = self._speculator, []
        if self._pending and speculator and speculator.is_worth_waiting():
            outputs = self._collect()
        chunks = self.scheduler.schedule()
        while self.scheduler.received_kv:
            self._receive(self.scheduler.received_kv.pop(0))
        if not chunks:
            return outputs + self._collect()
        has_drafts = False
        if speculator and not self._pending:
            chunks = speculator.add_drafts(chunks, self._overlap)
            has_drafts = any(chunk.draft for chunk in chunks)
        began = time.monotonic()
        outputs += self._run(chunks, self._overlap and not has_drafts)
        # With overlap, that was the time of another step. Without batch invariance, the size of a
        # chunk changes the answer, which must not depend on the clock.
        if not self._overlap and self._is_paced:
            self.scheduler.pacer.record(chunks, time.monotonic() - began)
        return outputs

    def _receive(self, received: ReceivedKV) -> None:
        """Copies a KV payload into the blocks that the scheduler has given its sequence."""
        payload, blocks, hybrid_blocks = received
        if blocks:
            shards = [torch.as_tensor(shard)[:, -len(blocks) :] for shard in payload.shards]
            self.runner.write_blocks(blocks, shards)
            self.received_blocks += len(blocks)
        if hybrid_blocks:
            assert payload.hybrid_shards
            shards = list(map(torch.as_tensor, payload.hybrid_shards))
            self.runner.write_blocks(hybrid_blocks, shards, hybrid=True)

    def _run(self, chunks: list[Chunk], overlap: bool, is_retry: bool = False) -> list[Output]:
        """Launches a step and collects the one before. Without `overlap`, it collects both.

        If the step raises, each chunk is retried alone, so that only the request at fault fails.
        """
        outputs: list[Output] = []
        rows: list[SampleRow] = []
        needs_tokens = False
        for sequence, _, samples, _, draft in chunks:
            if samples:
                rows.append(sequence)
                rows += draft
                needs_tokens |= sequence.needs_last_token
        try:
            if is_retry and self.runtime.state_slots:
                self._rebuild_recurrent_state(chunks[0].sequence)
            self.runner.forward(chunks)
            if needs_tokens:
                outputs += self._collect()
            launched = self._sample(chunks, rows)
        except Exception as error:
            # This raises if the device has had a fault, after which it can run nothing.
            torch.get_device_module(self.runner.ops.device).synchronize()
            outputs += self._collect()
            for chunk in (chunk for chunk in chunks if not chunk.sequence.is_closed):
                if len(chunks) > 1 or chunk.draft:
                    outputs += self._run([chunk._replace(draft=())], overlap=False, is_retry=True)
                    continue
                logger.exception("request %s failed", chunk.sequence.id)
                outputs.append(self._finish(chunk.sequence, [], "error", one_line(error)))
            return outputs
        outputs += self._collect()
        self._mark_launched(launched)
        return outputs if overlap else outputs + self._collect()

    def _rebuild_recurrent_state(self, sequence: Sequence) -> None:
        """Computes a sequence again from its start, up to the chunk that is being retried.

        Running a chunk twice changes no KV block, but a recurrent state may have absorbed it.
        """
        if sequence.state_source != sequence.state_slot:  # the chunk only read from there
            return
        end, chunk_size = sequence.computed, self.scheduler.limits.max_tokens
        try:
            for start in range(0, end, chunk_size):
                sequence.computed = start
                self.runner.forward([Chunk(sequence, min(chunk_size, end - start), False)])
        finally:
            sequence.computed = end

    def _sample(self, chunks: list[Chunk], rows: list[SampleRow]) -> _PendingStep:
        """Queues the logits processors, the sampler and the logprobs on the device."""
        logits = self.runner.logits
        logprobs = StepLogprobs(logits, chunks, rows)
        apply_logits_processors(logits, rows, after_logprobs=False)
        logprobs.before_temperature()
        apply_logits_processors(logits, rows, after_logprobs=True)
        tokens = self.runner.sample(rows)
        logprobs.gather(self.runner.sampled_ids)
        if isinstance(self.runner, ModelRunner):
            self.runner.write_draft_cache()
        return _PendingStep(chunks, tokens, logprobs)

    def _mark_launched(self, step: _PendingStep) -> None:
        """Advances the step's sequences, though the device may still be working on it.

        The device runs steps in order, so later steps may already share or reuse the blocks.
        """
        self._pending, row = step, 0
        for chunk in step.chunks:
            sequence, _, samples, _, draft = chunk
            if not sequence.is_closed:
                self._advance(chunk, row)
            if samples:
                row += 1 + len(draft)

    def _advance(self, chunk: Chunk, row: int) -> None:
        """Counts a chunk as computed, and appends a placeholder for the token that it samples."""
        sequence, length, samples, _, _ = chunk
        self.scheduler.complete(chunk)
        self.prefilled_tokens += length - 1 if samples else length
        if samples:
            if sequence.export_from is not None:
                self._export(sequence)
            sequence.tokens.append(-1 - row)
            if sequence.reached_max_tokens:
                self.scheduler.remove(sequence)

    def _export(self, sequence: Sequence) -> None:
        """Queues the copies for a KV payload, before any step that could reuse the blocks."""
        blocks = sequence.blocks[sequence.export_from :].tolist()
        sequence.exported_kv = [self.runner.read_blocks(blocks)]
        if hybrid := self.scheduler.hybrid:
            blocks = hybrid.transferred(sequence, sequence.computed)
            sequence.exported_kv.append(self.runner.read_blocks(blocks, hybrid=True))

    def _collect(self) -> list[Output]:
        """Waits for the pending step, if there is one, and turns its tokens into outputs."""
        step, self._pending = self._pending, None
        if step is None:
            return []
        tokens, logprobs, outputs = iter(step.tokens()), step.logprobs.collect(), []
        for chunk in step.chunks:
            sequence, _, samples, _, draft = chunk
            if not samples:
                continue
            token = next(tokens)
            if draft:  # before any output, which may be the sequence's last
                sequence.count_drafts(draft[0].proposer, proposed=len(draft))
            if not sequence.is_closed:
                outputs.append(self._emit(sequence, token, logprobs.get(sequence)))
            if draft:
                outputs += self._verify_drafts(chunk, [next(tokens) for _ in draft], logprobs)
        return outputs

    def _verify_drafts(
        self, chunk: Chunk, sampled: list[int], logprobs: dict[SampleRow, Logprobs]
    ) -> list[Output]:
        """Accepts draft tokens for as long as each equals the token that was sampled in its place.

        `sampled` has the token that follows each draft token. An accepted draft token advances the
        sequence just as a whole decode step would.
        """
        sequence, outputs = chunk.sequence, []
        for draft, token in zip(chunk.draft, sampled, strict=True):
            grammar_failed = draft.matcher and draft.matcher.error
            if grammar_failed or sequence.is_closed or sequence.tokens[-1] != draft.token:
                break
            self._advance(chunk, 0)
            sequence.count_drafts(draft.proposer, accepted=1)
            outputs.append(self._emit(sequence, token, logprobs.get(draft)))
        self.draft_tokens += len(chunk.draft)
        self.accepted_tokens += len(outputs)
        return outputs

    def _emit(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> Output:
        """Puts a sampled token in place of its placeholder, and checks the stop conditions."""
        sampling, matcher = sequence.sampling, sequence.matcher
        if matcher and matcher.error:
            output = self._finish(sequence, [], "error", matcher.error)
            return output._replace(error_type=RequestError)
        if token < 0:
            return self._finish(sequence, [], "error", "the model's logits are not finite")
        sequence.tokens[-1] = token
        sequence.prefill_seconds = sequence.prefill_seconds or time.monotonic() - sequence.started
        if not sampling.max_tokens:
            output = self._finish(sequence, [], "length")._replace(kv_payload=_payload_of(sequence))
        elif token in sampling.stop_token_ids:
            output = self._finish(sequence, [token], "stop")
        elif sequence.reached_max_tokens:
            output = self._finish(sequence, [token], "length")
        else:
            output = sequence.output([token])
            if matcher:
                matcher.advance(token)
            if sequence.penalties:
                sequence.penalties.count(token)
        if logprobs is None:
            return output
        prompt_logprobs, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), []
        token_logprobs = (logprobs,) if output.tokens else ()
        return output._replace(logprobs=token_logprobs, prompt_logprobs=prompt_logprobs)

    def _finish(
        self, sequence: Sequence, tokens: list[int], reason: FinishReason, error: str | None = None
    ) -> Output:
        """Frees a sequence and returns its last output."""
        self.scheduler.remove(sequence)
        del self._sequences[sequence.id]
        sequence.is_closed = True
        return sequence.output(tokens, reason, error)


def _payload_of(sequence: Sequence) -> KVPayload | None:
    """Waits for the copy of a prompt's blocks, if a decode replica has asked for them."""
    if sequence.export_from is None or not sequence.exported_kv:
        return None
    shards, *hybrid = ([shard.numpy() for shard in wait()] for wait in sequence.exported_kv)
    seconds = time.monotonic() - sequence.started
    return KVPayload(sequence.export_from, shards, sequence.cached, seconds, *hybrid)
