"""Budgets memory for the weights and the KV cache, and says what to change if it is too little.

A profile run measures what a step needs, and the KV cache gets what is left.
"""

import contextlib
import gc
import logging
import random
import re
from collections.abc import Iterator

import torch

from octavo import machine
from octavo.engine.config import EngineConfig
from octavo.engine.runner.model_runner import ModelRunner, PagedModel
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.startup.memory_estimate import gib
from octavo.engine.step import Limits, unscheduled_chunk
from octavo.errors import StartupError, one_line
from octavo.models.kv_cache_spec import KVCacheAllocator
from octavo_kernels.ops import ceil_div

logger = logging.getLogger(__name__)

_HOST_SHARE = 0.5  # of free memory, for the KV caches of all replicas on one CPU machine
_WINDOW_SHARE = 0.75
_PROFILE_CONTEXT = 600  # tokens; attention splits a context this long into more than two parts
_PROFILE_STREAMS = 12  # requests in a step that mixes prefill and decode
_CONTEXT_BYTES = 600 << 20  # an allowance for a process's CUDA context, which torch does not count
_GRAPH_BYTES = 256 << 20  # an allowance, since the graphs are captured on the final KV cache


def free_memory(config: EngineConfig) -> int:
    """The bytes that are free on the device. On a GPU, only within `gpu_memory_utilization`.

    With a `gpu_fraction` they are also within that share, whichever model starts first.
    """
    if config.device == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    free -= int(total * (1 - config.gpu_memory_utilization))
    if config.gpu_fraction < 1:
        share = int(total * config.gpu_memory_share)
        free = min(free, share - torch.cuda.memory_reserved() - _CONTEXT_BYTES)
    return max(0, free)


def require_for_weights(config: EngineConfig, needed: int) -> None:
    """Fails before any weight is loaded if so many bytes of them would not fit."""
    free = free_memory(config)
    if needed > free:
        raise StartupError(
            f"the weights need {gib(needed)}, but only {gib(free)} is free: "
            + _advice(config, weights_fit=False)
        )


def profile_free_memory(
    config: EngineConfig, model: PagedModel, kv_cache: KVCacheAllocator, limits: Limits
) -> int:
    """Does the profile run, and returns the bytes that stay free during the largest step.

    Kernels that are compiled at run time are compared with the reference ops on the way.
    """
    ops, length = model.ops, min(_PROFILE_CONTEXT, limits.context_length)
    if ops.device.type == "cpu" and not ops.compiles_at_runtime:
        return free_memory(config)
    with allocating(config, "buffers"), ops.checking():
        blocks = ceil_div(length, limits.block_size)
        slots = min(_PROFILE_STREAMS, limits.state_slots)
        left = _profile(
            config, ModelRunner(model, kv_cache.allocate(blocks, slots or blocks), limits), length
        )
    gc.collect()
    return max(left, 0)


def _profile(config: EngineConfig, runner: ModelRunner, length: int) -> int:
    """Runs steps of every size on a random text, and then the largest while memory is watched."""
    limits = runner.limits
    ids = random.Random(0).choices(range(runner.logits.width), k=length)
    blocks = range(ceil_div(length, limits.block_size))

    def step(*spans: tuple[int, int]) -> None:
        """Runs one step, in which each (start, end) of the text is a request of its own."""
        chunks = []
        for seed, (start, end) in enumerate(spans):
            # Vary temperature, top_p and top_k, so that each path of the sampler runs.
            sampling = SamplingParams(1, seed % 3 / 2, (0.9, 1)[seed % 2], seed % 4 * 20, seed)
            chunks.append(unscheduled_chunk(ids[:end], start, blocks, sampling))
            sequence = chunks[-1].sequence
            sequence.state_slot = sequence.state_source = seed % _PROFILE_STREAMS
        runner.forward(chunks)
        runner.sample([chunk.sequence for chunk in chunks])()
        runner.write_draft_cache()
        if runner.has_mtp and (before_last := [c for c in chunks if c.sequence.computed]):
            for chunk in before_last:
                chunk.sequence.computed -= 1
            runner.draft([c._replace(length=1) for c in before_last], [0] * len(before_last))

    def mixed(start: int, end: int) -> None:
        """Runs these tokens as one prefill chunk followed by single decode tokens."""
        middle = max(start + 1, end + 1 - min(_PROFILE_STREAMS, limits.max_sequences))
        step((start, middle), *((at, at + 1) for at in range(middle, end)))

    size = min(length, limits.max_tokens)
    for start in range(0, length, size):
        mixed(start, min(start + size, length))
    for power in reversed(range((size - 1).bit_length())):
        mixed(length - 2**power, length)
    if runner.ops.device.type != "cuda":
        return free_memory(config)

    torch.cuda.reset_peak_memory_stats()
    each = min(length, limits.max_tokens // limits.max_sequences)
    step(*[(length - each, length)] * limits.max_sequences)
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return free_memory(config) - transient - _GRAPH_BYTES


def count_blocks(config: EngineConfig, limits: Limits, free_bytes: int, block_bytes: int) -> int:
    """Returns `num_blocks` if it is set, and else as many KV blocks as fit and can be used."""
    fitting = int(free_bytes * _share(config)) // block_bytes
    blocks = config.num_blocks or min(_max_useful_blocks(limits), fitting)
    _check_blocks(config, limits, blocks, blocks * block_bytes, free_bytes)
    return blocks


def count_blocks_with_window(
    config: EngineConfig, limits: Limits, free_bytes: int, block_bytes: int, window_bytes: int
) -> tuple[int, int]:
    """Returns the sizes of the two pools of a model with a sliding window, in blocks.

    The window's pool is for a window of each sequence, as much again for the prefix cache, and a
    chunk. If memory is short it gets `_WINDOW_SHARE` of what it would have with as many blocks as
    the first pool. So many short requests lose a little room, and long ones gain much.
    """
    budget, most = int(free_bytes * _share(config)), _max_useful_blocks(limits)
    windows = 2 * limits.max_sequences * (ceil_div(limits.window, limits.block_size) + 2)
    window_blocks = min(windows + ceil_div(limits.buffer_tokens, limits.block_size), most)
    if blocks := config.num_blocks:
        window_blocks = min(window_blocks, blocks)
    else:
        equal = budget // (block_bytes + window_bytes)
        least = max(int(equal * _WINDOW_SHARE), min(limits.max_window_blocks, equal))
        window_blocks = min(
            window_blocks, max(least, (budget - most * block_bytes) // window_bytes)
        )
        # If every layer has the window, the first pool has no memory and only counts tokens.
        blocks = window_blocks * ceil_div(limits.context_length, limits.window)
        if block_bytes:
            blocks = (budget - window_blocks * window_bytes) // block_bytes
        blocks = min(blocks, most if window_blocks >= limits.max_window_blocks else window_blocks)
    needed = blocks * block_bytes + window_blocks * window_bytes
    _check_blocks(config, limits, blocks, needed, free_bytes)
    return blocks, window_blocks


def _max_useful_blocks(limits: Limits) -> int:
    return limits.max_sequences * ceil_div(limits.context_length, limits.block_size)


def _check_blocks(
    config: EngineConfig, limits: Limits, blocks: int, needed: int, free_bytes: int
) -> None:
    if not blocks:
        raise StartupError(f"no memory is left for the KV cache: {_advice(config, True)}")
    if needed > free_bytes:
        raise StartupError(
            f"num_blocks = {blocks} needs {gib(needed)} for the KV cache, "
            f"but only {gib(free_bytes)} is free"
        )
    if blocks * limits.block_size < limits.context_length:
        logger.warning(
            "the KV cache holds %d tokens, fewer than the context length of %d",
            blocks * limits.block_size,
            limits.context_length,
        )


def count_state_slots(config: EngineConfig, wanted: int, slot_bytes: int) -> int:
    """Returns how many of the wanted recurrent states fit in half of the KV cache's budget."""
    slots = min(wanted, int(free_memory(config) * _share(config) / 2) // slot_bytes)
    if not slots:
        raise StartupError(f"no memory is left for recurrent states: {_advice(config, False)}")
    return slots


@contextlib.contextmanager
def allocating(config: EngineConfig, stage: str) -> Iterator[None]:
    """Turns running out of memory into advice. `stage` is "weights", "buffers" or "KV cache"."""
    try:
        yield
    except RuntimeError as error:
        # Only torch's own allocator raises OutOfMemoryError. The driver and cuBLAS say it in words.
        if not re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error)):
            raise
        advice = {
            "weights": _advice(config, weights_fit=False),
            "buffers": "lower max_num_batched_tokens or max_num_seqs",
            "KV cache": f"lower gpu_memory_utilization (now {config.gpu_memory_utilization})",
        }[stage]
        place = "GPU" if config.device == "cuda" else "machine"
        raise StartupError(f"the {place} ran out of memory for the {stage}: {advice}") from error


@contextlib.contextmanager
def running(config: EngineConfig) -> Iterator[None]:
    """Turns any error in the first steps of a transformers or ONNX model into a `StartupError`."""
    try:
        with allocating(config, "buffers"):
            yield
    except StartupError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise StartupError(f"the model fails on its first tokens: {reason}") from error


def _share(config: EngineConfig) -> float:
    """The share of free memory that this replica's KV cache may take."""
    return 1 if config.device == "cuda" else _HOST_SHARE / config.replicas_per_machine


def _advice(config: EngineConfig, weights_fit: bool) -> str:
    """Lists the changes of settings that would free memory."""
    changes = ["lower max_num_batched_tokens or max_num_seqs"] if weights_fit else []
    if config.backend == "onnx":
        changes.append("choose a smaller onnx_file")
    elif config.quantization == "none":
        changes.append("set quantization to fp8")
    elif config.backend == "transformers" and config.quantization not in ("nf4", "fp4"):
        changes.append("set quantization to nf4")
    elif config.backend != "transformers" and config.quantization in ("fp8", "int8", "w8a8"):
        changes.append("use 4 bits (a 4-bit checkpoint, or quantization int4 on a 16-bit one)")
    if config.device == "cuda":
        if config.gpu_fraction < 1:
            changes.append(f"raise gpu_fraction (now {config.gpu_fraction})")
        elif config.backend in ("auto", "native"):
            changes.append("raise tensor_parallel_size")
        changes.append("stop other programs on the GPU")
        if config.gpu_memory_utilization < 0.95:
            changes.append(f"raise gpu_memory_utilization (now {config.gpu_memory_utilization})")
    return ", ".join([*changes, "take a smaller model"]) + " or add memory"
