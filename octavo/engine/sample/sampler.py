"""The sampler, which picks a token from each row of logits by temperature, top-k and top-p.

A token's randomness is a function of the request's seed and the token's position alone. So it is
the same in any batch, after a preemption, and on another replica.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from octavo.engine.runner.input_buffers import InputBuffers, download, fill
from octavo.engine.sampling_params import GREEDY_BELOW
from octavo.engine.sequence import SampleRow
from octavo_kernels.ops import Ops, Rows, Sampling

_UINT64_MASK = 2**64 - 1
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
_MIN_ROWS_FOR_NUMPY = 16  # for fewer, plain integers make the keys faster
_Bits = Any  # an int, or a numpy array of uint64


def sample_key(seed: _Bits, position: _Bits) -> _Bits:
    """Returns all the randomness behind one token: SplitMix64's output at that position."""
    return _mix((_mix(seed & _UINT64_MASK) + (position + 1) * _SPLITMIX_INCREMENT) & _UINT64_MASK)


def _mix(x: _Bits) -> _Bits:
    """Scrambles 64 bits with SplitMix64's finaliser."""
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _UINT64_MASK
    return x ^ (x >> 31)


class Sampler:
    """Runs the sampling kernel on a runner's logits. The tokens stay in `sampled_ids` too."""

    def __init__(self, ops: Ops[Any, Any], logits: Rows) -> None:
        rows = len(logits.data)
        self._inputs = inputs = InputBuffers(
            ops.device,
            count=("i", 1),
            temperature=("f", rows),
            top_p=("f", rows),
            top_k=("i", rows),
            keys=("Q", rows),
        )
        sampling = inputs.as_record(Sampling)
        self.sampled_ids = ids = torch.zeros(rows, dtype=torch.int32, device=ops.device)
        first_rows = replace(logits, count=inputs["count"])  # later ones are for prompt logprobs
        self._run = ops.record(lambda: ops.sample(ids, first_rows, sampling), rows)
        self._first_ids = functools.cache(lambda count: ids[:count])  # torch is slow to slice
        self._vocab_size = logits.width

    def __call__(self, rows: Sequence[SampleRow]) -> Callable[[], list[int]]:
        """Queues the kernel, and returns a function that waits for each row's token.

        The token is -1 where the logits are not finite.
        """
        host = self._inputs.host_views()
        host["count"][0] = len(rows)
        params, size = [row.sampling for row in rows], self._vocab_size
        temperatures = [p.temperature if p.temperature >= GREEDY_BELOW else 0 for p in params]
        fill(host["temperature"], temperatures)
        fill(host["top_p"], [p.top_p for p in params])
        fill(host["top_k"], [p.top_k if 0 < p.top_k < size else 0 for p in params])
        seeds, positions = [p.seed & _UINT64_MASK for p in params], [row.position for row in rows]
        if len(rows) < _MIN_ROWS_FOR_NUMPY:
            fill(host["keys"], list(map(sample_key, seeds, positions)))
        else:
            keys = sample_key(np.array(seeds, np.uint64), np.array(positions, np.uint64))
            np.asarray(host["keys"])[: len(rows)] = keys
        self._inputs.copy_to_device()
        self._run(len(rows))
        return download(self._first_ids(len(rows)))
