"""The sampler, which picks a token from each row of logits by temperature, top-k and top-p.

A token's randomness is a function of the request's seed and the token's position alone. So it is
the same in any batch, after a preemption, and on another replica.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from octavo.engine.runner.input_buffers import InputBuffers, download
from octavo.engine.sampling_params import GREEDY_BELOW
from octavo.engine.sequence import SampleRow
from octavo_kernels.ops import Ops, Rows, Sampling

_UINT64_MASK = 2**64 - 1
_SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15


def sample_key(seed: int, position: int) -> int:
    """Returns all the randomness behind one token: SplitMix64's output at that position."""
    return _mix((_mix(seed & _UINT64_MASK) + (position + 1) * _SPLITMIX_INCREMENT) & _UINT64_MASK)


def _mix(x: int) -> int:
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
        self._vocab_size = logits.width

    def __call__(self, rows: Sequence[SampleRow]) -> Callable[[], list[int]]:
        """Queues the kernel, and returns a function that waits for each row's token.

        The token is -1 where the logits are not finite.
        """
        host = self._inputs.host_views()
        host["count"][0] = len(rows)
        for i, row in enumerate(rows):
            params = row.sampling
            host["temperature"][i] = 0 if params.temperature < GREEDY_BELOW else params.temperature
            host["top_p"][i] = params.top_p
            host["top_k"][i] = min(max(params.top_k, 0), self._vocab_size)
            host["keys"][i] = sample_key(params.seed, row.position)
        self._inputs.copy_to_device()
        self._run(len(rows))
        return download(self.sampled_ids[: len(rows)])
