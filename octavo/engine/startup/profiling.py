"""The trial before a GPU's KV pool is sized: each kernel is checked, and memory is measured."""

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

_CONTEXT = 600  # more than two of attention's spans
_STREAMS = 12
_GRAPH_BYTES = 256 << 20  # an allowance, since the graphs are captured on the final pool


def room_after_profiling(
    model: PagedModel,
    caches_of: Callable[[int], list[Any]],
    limits: Limits,
    context_length: int,
    free: Callable[[], int],
) -> int:
    """The bytes that stay free during the largest step. `caches_of` takes a number of blocks."""
    ops, length = model.ops, min(_CONTEXT, context_length)
    if ops.device.type == "cpu" and not ops.compiles_at_runtime:
        return free()
    with ops.checking():
        caches = caches_of(ceil_div(length, limits.block_size))
        room = _try_out(ModelRunner(model, caches, limits, context_length), limits, length, free)
    gc.collect()
    return max(room, 0)


def _try_out(runner: ModelRunner, limits: Limits, length: int, free: Callable[[], int]) -> int:
    ids = random.Random(0).choices(range(runner.logits.width), k=length)
    blocks = array("i", range(ceil_div(length, limits.block_size)))

    def step(*spans: tuple[int, int]) -> None:
        """Each span is a request of its own, for a stretch of the one text."""
        chunks = []
        for seed, (start, end) in enumerate(spans):
            sampling = SamplingParams(1, seed % 3 / 2, (0.9, 1)[seed % 2], seed % 4 * 20, seed)
            sequence = Sequence(Request("profile", ids[:end], sampling))
            sequence.blocks, sequence.computed, sequence.slot = blocks, start, seed
            chunks.append(Chunk(sequence, end - start, True))
        runner.forward(chunks)
        runner.sample([chunk.sequence for chunk in chunks])()

    def mixed(start: int, end: int) -> None:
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
    passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return free() - passing - _GRAPH_BYTES
