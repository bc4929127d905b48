"""Finds by experiment what a model that we did not write gets right, before it serves anyone.

The truth is its own pass over a whole text with no cache. Each shortcut must give the same logits.
"""

import logging
import math
import random
from array import array
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from octavo.engine.runner.cache_layout import CacheLayout, Held, Side
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.runner.own_cache_runner import Driver
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk, Limits
from octavo.engine.types import Request
from octavo.errors import StartupError, one_line
from octavo.models.backends.stepper import Stepper
from octavo_kernels.ops import ceil_div

logger = logging.getLogger(__name__)

LENGTH = 32  # of each text
_STEPS = 4
_BROKEN = 0.25  # no rounding makes such an error
_ROUNDING = {True: 2e-3, False: 4e-2}  # by whether activations are float32
_SIDES: tuple[Side, ...] = "left", "right"


class CapabilityProbe:
    """A shortcut's error may be three times that of plain decoding on the model's cache."""

    def __init__(self, stepper: Stepper, exact: bool) -> None:
        self.driver = plain = Driver(stepper)
        self.may_pad = True
        self.vocabulary = plain.extend([0], None, 1)[0].shape[1]
        # Special tokens are at either end, and may ask for an image.
        ordinary = range(self.vocabulary // 8, self.vocabulary // 2 + 1)
        self._texts = [random.Random(seed).choices(ordinary, k=LENGTH) for seed in range(2)]
        self._truth = [plain.extend(text, None, LENGTH)[0].float() for text in self._texts]
        if any(logits.isnan().any() for logits in self._truth):
            raise StartupError("the model's logits are not finite: its weights may be damaged")
        self._tolerance = _ROUNDING[exact]
        self._require_causal()
        self._noise = _attempt(self._decode_alone)
        if self._noise < _BROKEN:
            self._tolerance = max(self._tolerance, 3 * self._noise)

    def own_cache(self) -> Driver:
        if not self._noise < _BROKEN:
            return self.driver
        driver = replace(self.driver, layout=self._layout())
        driver = replace(driver, continues=self._passes(lambda: self._continue(driver)))
        for side in _SIDES * self.may_pad:
            if self._decodes_together(padded := replace(driver, padding=side)):
                return padded
        return driver

    def agrees(self, runner: ModelRunner, limits: Limits) -> bool:
        """The runner's pool must hold two texts. Each token's neighbour in a step is a stranger."""
        blocks, found = ceil_div(LENGTH, limits.block_size), []
        tokens = [(text, at) for at in range(LENGTH) for text in range(2)]
        for start in range(0, len(tokens), limits.max_sequences):
            chunks = []
            for text, at in tokens[start : start + limits.max_sequences]:
                sequence = Sequence(Request("trial", self._texts[text], SamplingParams(1)))
                sequence.blocks = array("i", range(text * blocks, (text + 1) * blocks))
                sequence.computed = at
                chunks.append(Chunk(sequence, 1, True))
            runner.forward(chunks)
            found.append(runner.logits.live.clone())
        expected = torch.stack(self._truth, 1).flatten(0, 1)
        return _error(torch.cat(found), expected) < self._tolerance

    def _require_causal(self) -> None:
        """One text's start and the other's end: only the end's logits may feel the swap."""
        half, (first, second) = LENGTH // 2, self._texts
        logits = self.driver.extend(first[:half] + second[half:], None, LENGTH)[0]
        backward = _error(logits[:half], self._truth[0][:half])
        if backward > max(self._tolerance, _error(logits[half:], self._truth[1][half:]) / 2):
            raise StartupError(
                "the model is not a causal language model: its logits depend on later tokens"
            )

    def _passes(self, error: Callable[[], float]) -> bool:
        return _attempt(error) < self._tolerance

    def _layout(self) -> CacheLayout:
        def cache(rows: int, length: int) -> object:
            ids = torch.tensor(self._texts, device=self.driver.stepper.device)[:rows, :length]
            positions = torch.arange(length).to(ids).repeat(rows, 1)
            return self.driver.stepper(ids, positions, torch.ones_like(ids), None, 1)[1]

        try:
            return CacheLayout(cache(1, 2), cache(2, 3))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # some graphs take one row only
            logger.debug("the cache's layout is unknown: %s", one_line(error))
            return CacheLayout(None, None)

    def _start(self, text: int, length: int) -> Held:
        return self.driver.extend(self._texts[text][:length], None, 1)[1]

    def _decode_alone(self) -> float:
        start, found = LENGTH - _STEPS, []
        if (held := self._start(0, start)).cache is None:
            return math.inf
        self._start(1, 2)  # which spoils any state that the model keeps outside its cache
        for token in self._texts[0][start:]:
            logits, (held,) = self.driver.decode([token], [held])
            found.append(logits)
        expected = self._truth[0][start:]
        # Where the context matters little, a cache that forgets it would look like rounding.
        forgetful = self.driver.extend(self._texts[0][start:], None, _STEPS)[0]
        error = _error(torch.cat(found), expected)
        return error if error < _error(forgetful, expected) / 2 else math.inf

    def _continue(self, driver: Driver) -> float:
        start = LENGTH - _STEPS
        logits, _ = driver.extend(self._texts[0][start:], self._start(0, start), _STEPS)
        return _error(logits, self._truth[0][start:])

    def _decodes_together(self, driver: Driver) -> bool:
        """Two texts start together, a third joins them, and then the longest leaves."""
        members = {"long": (0, LENGTH - _STEPS), "short": (1, 2), "late": (0, 7)}
        steps = [("long", "short"), *[("long", "late", "short")] * 2, *[("late", "short")] * 2]

        def error() -> float:
            held = {name: self._start(*member) for name, member in members.items()}
            pairs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in members}
            for names in steps:
                places = [(members[name][0], held[name].length) for name in names]
                ids = [self._texts[text][at] for text, at in places]
                logits, after = driver.decode(ids, [held[name] for name in names])
                held |= zip(names, after, strict=True)
                for name, row, (text, at) in zip(names, logits, places, strict=True):
                    pairs[name].append((row, self._truth[text][at]))
            return max(_error(*map(torch.stack, zip(*p, strict=True))) for p in pairs.values())

        return self._passes(error)


def _attempt(error: Callable[[], float]) -> float:
    try:
        return error()
    except torch.OutOfMemoryError:
        raise
    except Exception as raised:  # what a model cannot do, it may say in any way
        logger.debug("a trial failed: %s", one_line(raised))
        return math.inf


def _error(found: Tensor, expected: Tensor) -> float:
    """Relative, of the middle row, since rounding may send the odd token to another expert."""
    banned = expected < -1e4
    found, expected = (x.float().masked_fill(banned, 0) for x in (found, expected))
    errors = ((found - expected).std(1) / expected.std(1)).nan_to_num(math.inf)
    return float(errors.sort().values[len(errors) // 2])
