"""Turns each sequence's logits into its next token."""

from typing import Any

import torch

from octavo.engine.sequence import Sequence
from octavo_kernels.ops import Ops, Rows, Sampling

_MASK = 2**64 - 1
_GREEDY_BELOW = 1e-5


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
        sampling = Sampling(
            temperature=torch.zeros(rows),
            top_p=torch.zeros(rows),
            top_k=torch.zeros(rows, dtype=torch.int32),
            keys=torch.zeros(rows, dtype=torch.int64),
        )
        tokens = torch.zeros(rows, dtype=torch.int32)
        self._run = ops.record(lambda: ops.sample(tokens, logits, sampling))
        self._vocabulary = logits.width
        self._temperature, self._top_p = sampling.temperature.numpy(), sampling.top_p.numpy()
        self._top_k, self._keys = sampling.top_k.numpy(), sampling.keys.numpy().view("uint64")
        self._tokens = tokens.numpy()

    def __call__(self, sequences: list[Sequence]) -> list[int]:
        """One id for each row of logits, or -1 where they are not finite."""
        for row, sequence in enumerate(sequences):
            params = sequence.sampling
            self._temperature[row] = 0 if params.temperature < _GREEDY_BELOW else params.temperature
            self._top_p[row] = params.top_p
            self._top_k[row] = min(params.top_k, self._vocabulary)
            self._keys[row] = draw_key(params.seed, len(sequence.tokens))
        self._run()
        tokens: list[int] = self._tokens[: len(sequences)].tolist()
        return tokens
