"""How much memory there is for weights and for the KV pool, and what to change if too little."""

import contextlib
import re
from collections.abc import Iterator

import torch

from octavo import machine
from octavo.engine.config import EngineConfig
from octavo.errors import StartupError, one_line

_HOST_SHARE = 0.5  # of free memory, for the KV pools of one machine


def free_memory(config: EngineConfig) -> int:
    if config.device == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - int(total * (1 - config.gpu_memory_utilization)))


def require_for_weights(config: EngineConfig, needed: int) -> None:
    if needed > (free := free_memory(config)):
        raise StartupError(
            f"the weights need {_gib(needed)}, but only {_gib(free)} is free: "
            + _advice(config, weights_fit=False)
        )


def count_blocks(config: EngineConfig, room: int, block_bytes: int, most_useful: int) -> int:
    blocks = config.num_blocks or min(most_useful, int(room * _share(config)) // block_bytes)
    if not blocks:
        raise StartupError(f"no memory is left for the KV cache: {_advice(config, True)}")
    if blocks * block_bytes > room:
        raise StartupError(
            f"num_blocks = {blocks} needs {_gib(blocks * block_bytes)} for the KV cache, "
            f"but only {_gib(room)} is free"
        )
    return blocks


def count_slots(config: EngineConfig, slot_bytes: int, most_useful: int) -> int:
    """Recurrent states get up to half of what a KV pool would."""
    slots = min(most_useful, int(free_memory(config) * _share(config) / 2) // slot_bytes)
    if not slots:
        raise StartupError(f"no memory is left for recurrent states: {_advice(config, False)}")
    return slots


@contextlib.contextmanager
def allocating(config: EngineConfig, stage: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's own allocator raises OutOfMemoryError. The driver and cuBLAS say it in words.
        if not re.search("out of memory|ALLOC_FAILED|can't allocate memory", str(error)):
            raise
        raise out_of_memory(config, stage) from error


@contextlib.contextmanager
def running(config: EngineConfig) -> Iterator[None]:
    """Around the first steps of a model that we did not write."""
    try:
        with allocating(config, "buffers"):
            yield
    except StartupError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise StartupError(f"the model fails on its first tokens: {reason}") from error


def out_of_memory(config: EngineConfig, stage: str) -> StartupError:
    advice = {
        "weights": _advice(config, weights_fit=False),
        "buffers": "lower max_num_batched_tokens or max_num_seqs",
        "KV cache": f"lower gpu_memory_utilization (now {config.gpu_memory_utilization})",
    }[stage]
    place = "GPU" if config.device == "cuda" else "machine"
    return StartupError(f"the {place} ran out of memory for the {stage}: {advice}")


def _share(config: EngineConfig) -> float:
    return 1 if config.device == "cuda" else _HOST_SHARE / config.replicas_per_machine


def _advice(config: EngineConfig, weights_fit: bool) -> str:
    changes = ["lower max_num_batched_tokens or max_num_seqs"] if weights_fit else []
    if config.backend == "onnx":
        changes.append("choose a smaller onnx_file")
    elif config.quantization == "none":
        changes.append("set quantization to fp8")
    elif config.backend == "transformers" and config.quantization not in ("nf4", "fp4"):
        changes.append("set quantization to nf4")
    if config.device == "cuda":
        changes += ["raise tensor_parallel_size"] * (config.backend in ("auto", "native"))
        changes.append("stop other programs on the GPU")
        if config.gpu_memory_utilization < 0.95:
            changes.append(f"raise gpu_memory_utilization (now {config.gpu_memory_utilization})")
    return ", ".join([*changes, "take a smaller model"]) + " or add memory"


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
