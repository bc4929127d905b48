"""Budgets memory for the weights and the KV cache, and says what to change if it is too little."""

import contextlib
import re
from collections.abc import Iterator

import torch

from octavo import machine
from octavo.engine.config import EngineConfig
from octavo.errors import StartupError, one_line

_HOST_SHARE = 0.5  # of free memory, for the KV caches of all replicas on one CPU machine


def free_memory(config: EngineConfig) -> int:
    """The bytes that are free on the device. On a GPU, only within `gpu_memory_utilization`."""
    if config.device == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - int(total * (1 - config.gpu_memory_utilization)))


def require_for_weights(config: EngineConfig, needed: int) -> None:
    """Fails before any weight is loaded if so many bytes of them would not fit."""
    free = free_memory(config)
    if needed > free:
        raise StartupError(
            f"the weights need {_gib(needed)}, but only {_gib(free)} is free: "
            + _advice(config, weights_fit=False)
        )


def count_blocks(config: EngineConfig, free_bytes: int, block_bytes: int, max_useful: int) -> int:
    """Returns `num_blocks` if it is set, and else as many blocks as fit and can be used."""
    fitting = int(free_bytes * _share(config)) // block_bytes
    blocks = config.num_blocks or min(max_useful, fitting)
    if not blocks:
        raise StartupError(f"no memory is left for the KV cache: {_advice(config, True)}")
    if blocks * block_bytes > free_bytes:
        raise StartupError(
            f"num_blocks = {blocks} needs {_gib(blocks * block_bytes)} for the KV cache, "
            f"but only {_gib(free_bytes)} is free"
        )
    return blocks


def count_slots(config: EngineConfig, slot_bytes: int, max_useful: int) -> int:
    """Returns how many sequences get a recurrent state, in up to half of the KV cache's budget."""
    slots = min(max_useful, int(free_memory(config) * _share(config) / 2) // slot_bytes)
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
    if config.device == "cuda":
        if config.backend in ("auto", "native"):
            changes.append("raise tensor_parallel_size")
        changes.append("stop other programs on the GPU")
        if config.gpu_memory_utilization < 0.95:
            changes.append(f"raise gpu_memory_utilization (now {config.gpu_memory_utilization})")
    return ", ".join([*changes, "take a smaller model"]) + " or add memory"


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
