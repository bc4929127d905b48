"""Turns each sequence's logits into its next token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from octavo.engine.runner.input_buffers import InputBuffers, fetch
from octavo.engine.sampling_params import GREEDY_BELOW
from octavo.engine.sequence import Drawing
from octavo_kernels.ops import Ops, Rows, Sampling

_MASK = 2**64 - 1


def draw_key(seed: int, position: int) -> int:
    """All the randomness behind one token: SplitMix64's output at that position."""
    return _mix(_mix(seed & _MASK) + (position + 1) * 0x9E3779B97F4A7C15 & _MASK)


def _mix(x: int) -> int:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


class Sampler:
    def __init__(self, ops: Ops[Any, Any], logits: Rows) -> None:
        rows = len(logits.data)
        self._inputs = staged = InputBuffers(
            ops.device,
            count=("i", 1),
            temperature=("f", rows),
            top_p=("f", rows),
            top_k=("i", rows),
            keys=("Q", rows),
        )
        sampling = Sampling(staged["temperature"], staged["top_p"], staged["top_k"], staged["keys"])
        self.drawn = drawn = torch.zeros(rows, dtype=torch.int32, device=ops.device)
        drawing = replace(logits, count=staged["count"])  # later rows only score prompts
        self._run = ops.record(lambda: ops.sample(drawn, drawing, sampling), rows)
        self._vocabulary = logits.width

    def __call__(self, sequences: Sequence[Drawing]) -> Callable[[], list[int]]:
        """The result waits for one id for each row of logits, or -1 where they are not finite."""
        host = self._inputs.open()
        host["count"][0] = len(sequences)
        for row, sequence in enumerate(sequences):
            params = sequence.sampling
            host["temperature"][row] = (
                0 if params.temperature < GREEDY_BELOW else params.temperature
            )
            host["top_p"][row] = params.top_p
            host["top_k"][row] = min(max(params.top_k, 0), self._vocabulary)
            host["keys"][row] = draw_key(params.seed, sequence.position)
        self._inputs.send()
        self._run(len(sequences))
        return fetch(self.drawn[: len(sequences)])
