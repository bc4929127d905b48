"""The profile run before a GPU's KV cache is sized: it checks each kernel and measures memory."""

import gc
import random
from array import array
from collections.abc import Callable
from typing import Any

import torch

from octavo.engine.runner.model_runner import ModelRunner, PagedModel
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.sequence import Sequence
from octavo.engine.step import Chunk, Limits
from octavo.engine.types import Request
from octavo_kernels.ops import ceil_div

_CONTEXT = 600  # tokens; attention splits a context this long into more than two parts
_STREAMS = 12  # requests in a step that mixes prefill and decode
_GRAPH_BYTES = 256 << 20  # an allowance, since the graphs are captured on the final KV cache


def profile_free_memory(
    model: PagedModel,
    allocate_caches: Callable[[int], list[Any]],
    limits: Limits,
    context_length: int,
    free: Callable[[], int],
) -> int:
    """Returns the bytes that stay free during the largest step.

    `allocate_caches` takes a number of blocks, and `free` measures the free bytes. Kernels that are
    compiled at run time are compared with the reference ops on the way.
    """
    ops, length = model.ops, min(_CONTEXT, context_length)
    if ops.device.type == "cpu" and not ops.compiles_at_runtime:
        return free()
    with ops.checking():
        caches = allocate_caches(ceil_div(length, limits.block_size))
        left = _profile(ModelRunner(model, caches, limits, context_length), limits, length, free)
    gc.collect()
    return max(left, 0)


def _profile(runner: ModelRunner, limits: Limits, length: int, free: Callable[[], int]) -> int:
    """Runs steps of every size on a random text, and then the largest while memory is watched."""
    ids = random.Random(0).choices(range(runner.logits.width), k=length)
    blocks = array("i", range(ceil_div(length, limits.block_size)))

    def step(*spans: tuple[int, int]) -> None:
        """Runs one step, in which each (start, end) of the text is a request of its own."""
        chunks = []
        for seed, (start, end) in enumerate(spans):
            # Vary temperature, top_p and top_k, so that each path of the sampler runs.
            sampling = SamplingParams(1, seed % 3 / 2, (0.9, 1)[seed % 2], seed % 4 * 20, seed)
            sequence = Sequence(Request("profile", ids[:end], sampling))
            sequence.blocks, sequence.computed, sequence.slot = blocks, start, seed
            chunks.append(Chunk(sequence, end - start, True))
        runner.forward(chunks)
        runner.sample([chunk.sequence for chunk in chunks])()

    def mixed(start: int, end: int) -> None:
        """Runs these tokens as one prefill chunk followed by single decode tokens."""
        middle = max(start + 1, end + 1 - min(_STREAMS, limits.max_sequences))
        step((start, middle), *((at, at + 1) for at in range(middle, end)))

    size = min(length, limits.max_tokens)
    for start in range(0, length, size):
        mixed(start, min(start + size, length))
    for power in reversed(range((size - 1).bit_length())):
        mixed(length - 2**power, length)
    if runner.ops.device.type != "cuda":
        return free()

    torch.cuda.reset_peak_memory_stats()
    each = min(length, limits.max_tokens // limits.max_sequences)
    step(*[(length - each, length)] * limits.max_sequences)
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return free() - transient - _GRAPH_BYTES
