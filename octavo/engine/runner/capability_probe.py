"""Tests at start which optimisations give correct logits on a transformers or ONNX model.

The reference is the model's own pass over a whole text with no cache. Paged attention, decoding on
the model's cache, chunked prefill and batched decoding must each reproduce those logits.
"""

import logging
import math
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor

from octavo.engine.runner.cache_layout import CacheLayout, CacheRow, PaddingSide
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.runner.own_cache_runner import OwnCacheExecutor
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.step import Limits, unscheduled_chunk
from octavo.errors import StartupError, one_line
from octavo.models.backends.own_cache_model import OwnCacheModel
from octavo_kernels.ops import ceil_div

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

PROBE_LENGTH = 32  # tokens in each of the two texts
_DECODE_STEPS = 4
_MAX_DECODE_ERROR = 0.25  # no rounding makes such an error, so the cache does not work
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 4e-2  # relative, by the type of activations
_MASKED_LOGIT = -1e4  # below this, the model has ruled a token out


class CapabilityProbe:
    """Compares a model's logits under each optimisation with its logits on two random texts.

    `exact` says that activations are float32, which sets the tolerance. That is raised to three
    times the error of plain decoding on the model's cache, if that is more. The constructor refuses
    a model whose logits are not finite or not causal.
    """

    def __init__(self, model: OwnCacheModel, exact: bool) -> None:
        self.executor = OwnCacheExecutor(model)
        self.may_pad = True  # the caller clears this if it knows that padding shifts positions
        self.vocabulary = self._logits([0]).shape[1]
        # Special tokens are at either end, and may ask for an image.
        ordinary = range(self.vocabulary // 8, self.vocabulary // 2 + 1)
        self._texts = [random.Random(seed).choices(ordinary, k=PROBE_LENGTH) for seed in range(2)]
        self._expected = [self._logits(text).float() for text in self._texts]
        if any(logits.isnan().any() for logits in self._expected):
            raise StartupError("the model's logits are not finite: its weights may be damaged")
        self._tolerance = _FLOAT32_TOLERANCE if exact else _HALF_TOLERANCE
        self._require_causal()
        self._decode_error = _attempt(self._single_decode_error, math.inf)
        if self._decode_error < _MAX_DECODE_ERROR:
            self._tolerance = max(self._tolerance, 3 * self._decode_error)

    def choose_executor(self) -> OwnCacheExecutor:
        """Returns an executor that uses the model's own cache in every way that works."""
        if not self._decode_error < _MAX_DECODE_ERROR:
            return self.executor
        executor = replace(self.executor, layout=self._layout())
        error = _attempt(lambda: self._chunked_prefill_error(executor), math.inf)
        executor = replace(executor, chunked_prefill=error < self._tolerance)
        for side in get_args(PaddingSide) if self.may_pad else ():
            padded = replace(executor, padding_side=side)
            if _attempt(partial(self._batched_decode_error, padded), math.inf) < self._tolerance:
                return padded
        return executor

    def paged_attention_works(
        self, model: Any, allocate: Callable[[int], list[Any]], limits: Limits
    ) -> bool:
        """Whether a `PagedAttentionModel` gives the model's own logits.

        The two texts' tokens alternate in each step, so a layer that mixes neighbouring tokens
        outside attention shows. `allocate` makes a KV cache of so many blocks.
        """
        blocks, found = ceil_div(PROBE_LENGTH, limits.block_size), []
        runner = ModelRunner(
            model, allocate(2 * blocks), replace(limits, context_length=PROBE_LENGTH)
        )
        tokens = [(text, at) for at in range(PROBE_LENGTH) for text in range(2)]
        for start in range(0, len(tokens), limits.max_sequences):
            chunks = []
            for text, at in tokens[start : start + limits.max_sequences]:
                ids, table = self._texts[text][: at + 1], range(text * blocks, (text + 1) * blocks)
                chunks.append(unscheduled_chunk(ids, at, table, SamplingParams(1)))
            runner.forward(chunks)
            found.append(runner.logits.live.clone())
        expected = torch.stack(self._expected, 1).flatten(0, 1)
        return _median_error(torch.cat(found), expected) < self._tolerance

    def _require_causal(self) -> None:
        """Refuses a model whose logits depend on later tokens.

        It joins one text's start to the other's end. Only the end's logits may change.
        """
        half, (first, second) = PROBE_LENGTH // 2, self._texts
        logits = self._logits(first[:half] + second[half:])
        backward = _median_error(logits[:half], self._expected[0][:half])
        forward = _median_error(logits[half:], self._expected[1][half:])
        if backward > max(self._tolerance, forward / 2):
            raise StartupError(
                "the model is not a causal language model: its logits depend on later tokens"
            )

    def _logits(self, ids: list[int]) -> Tensor:
        """Returns the logits at every position of a text, computed with no earlier cache."""
        return self.executor.prefill(ids, None, len(ids))[0]

    def _layout(self) -> CacheLayout:
        """Learns the cache's layout. If the model cannot run two rows, the layout is empty."""

        def cache(rows: int, length: int) -> object:
            ids = torch.tensor(self._texts, device=self.executor.model.device)[:rows, :length]
            positions = torch.arange(length).to(ids).repeat(rows, 1)
            return self.executor.model(ids, positions, torch.ones_like(ids), None, 1)[1]

        # Some graphs take one row only.
        return _attempt(lambda: CacheLayout(cache(1, 2), cache(2, 3)), CacheLayout(None, None))

    def _prefill(self, text: int, length: int) -> CacheRow:
        """Returns the cache of the first `length` tokens of a text."""
        return self.executor.prefill(self._texts[text][:length], None, 1)[1]

    def _single_decode_error(self) -> float:
        """Measures decoding of one sequence on the cache. Returns infinity if it does not work."""
        start, found = PROBE_LENGTH - _DECODE_STEPS, []
        if (cached := self._prefill(0, start)).cache is None:
            return math.inf
        # Another text overwrites any state that the model keeps outside its cache.
        self._prefill(1, 2)
        for token in self._texts[0][start:]:
            logits, (cached,) = self.executor.decode([token], [cached])
            found.append(logits)
        expected = self._expected[0][start:]
        # Where the context matters little, a cache that forgets it would look like rounding.
        without_context = self._logits(self._texts[0][start:])
        error = _median_error(torch.cat(found), expected)
        return error if error < _median_error(without_context, expected) / 2 else math.inf

    def _chunked_prefill_error(self, executor: OwnCacheExecutor) -> float:
        """Measures a prefill of several tokens that continues a cache."""
        start = PROBE_LENGTH - _DECODE_STEPS
        logits, _ = executor.prefill(self._texts[0][start:], self._prefill(0, start), _DECODE_STEPS)
        return _median_error(logits, self._expected[0][start:])

    def _batched_decode_error(self, executor: OwnCacheExecutor) -> float:
        """Measures decoding of sequences of different lengths in one padded batch.

        Two sequences start together, a third joins them, and then the longest leaves.
        """
        # Each sequence's text and prompt length, and the sequences in each step.
        members = {"long": (0, PROBE_LENGTH - _DECODE_STEPS), "short": (1, 2), "late": (0, 7)}
        steps = [("long", "short"), *[("long", "late", "short")] * 2, *[("late", "short")] * 2]
        cached = {name: self._prefill(*member) for name, member in members.items()}
        pairs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in members}
        for names in steps:
            places = [(members[name][0], cached[name].length) for name in names]
            ids = [self._texts[text][at] for text, at in places]
            logits, after = executor.decode(ids, [cached[name] for name in names])
            cached |= zip(names, after, strict=True)
            for name, row, (text, at) in zip(names, logits, places, strict=True):
                pairs[name].append((row, self._expected[text][at]))
        return max(_median_error(*map(torch.stack, zip(*p, strict=True))) for p in pairs.values())


def _attempt(test: Callable[[], _T], on_failure: _T) -> _T:
    """Returns what `test` returns, or `on_failure` if the model raises an error in it."""
    try:
        return test()
    except torch.OutOfMemoryError:
        raise
    except Exception as raised:  # a model that cannot do this may raise anything
        logger.debug("a capability probe failed: %s", one_line(raised))
        return on_failure


def _median_error(found: Tensor, expected: Tensor) -> float:
    """Returns the median of the rows' relative errors.

    The largest would not do, since rounding may send the odd token to another expert.
    """
    banned = expected < _MASKED_LOGIT
    found, expected = (x.float().masked_fill(banned, 0) for x in (found, expected))
    errors = ((found - expected).std(1) / expected.std(1)).nan_to_num(math.inf)
    return float(errors.sort().values[len(errors) // 2])
