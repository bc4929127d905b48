"""Builds an engine: picks the kernels, loads the model, and sizes the KV pool to what is left."""

import logging
from collections.abc import Iterable
from dataclasses import replace

import torch

import octavo_kernels
from octavo import machine
from octavo.engine.block_pool import BlockPool
from octavo.engine.config import EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.messages import Request, Runtime, SamplingParams
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Limits, Scheduler
from octavo.errors import StartupError
from octavo.models.checkpoint import Checkpoint, Progress
from octavo.models.config import read_config
from octavo.models.llama import Llama
from octavo_kernels.ops import CacheShape

logger = logging.getLogger(__name__)

_HOST_SHARE = 0.5  # of free memory, for the KV pools of one machine
_STEP_TOKENS = {"cpu": 384, "cuda": 2048}


def load_engine(config: EngineConfig, progress: Progress | None = None) -> Engine:
    model_config = read_config(config.source.folder(), config.hf_overrides)
    context_length = config.context_length(model_config)
    if config.device == "auto":
        config = replace(config, device="cuda" if torch.cuda.is_available() else "cpu")
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("the generator is to run on a GPU, but this build of torch sees none")
    threads = config.threads or max(1, machine.usable_cores() // config.replicas_per_machine)
    try:
        ops = octavo_kernels.create(config.device, threads, config.kernels)
    except octavo_kernels.UnknownKernelsError as error:
        raise StartupError(str(error)) from error

    if (config.device, ops.name) == ("cpu", "reference"):
        logger.warning("running on the slow reference ops, not on the native kernels")

    quantize = config.quantization == "fp8"
    checkpoint = Checkpoint(config.source.weight_files(), ops, config.dtype, quantize, progress)
    needed = model_config.parameters * (1 if quantize else checkpoint.dtype.itemsize)
    if needed > (free := _free_memory(config)):
        raise StartupError(f"the weights need {_gib(needed)}, but only {_gib(free)} is free")
    model = Llama(model_config, checkpoint, ops)
    machine.return_freed_memory()

    step_tokens = config.max_num_batched_tokens or max(
        _STEP_TOKENS[config.device], config.max_num_seqs
    )
    limits = Limits(
        block_size=config.block_size,
        max_sequences=min(config.max_num_seqs, step_tokens),
        max_tokens=step_tokens,
        costly_context=model_config.layer_parameters
        // (2 * model_config.heads * model_config.head_dim),
        prefix_caching=not config.disable_prefix_caching,
    )
    shape = CacheShape(
        len(model_config.layers),
        model_config.kv_heads,
        model_config.head_dim,
        config.block_size,
        checkpoint.dtype,
    )
    most_useful = limits.max_sequences * -(-context_length // config.block_size)
    blocks = _count_blocks(config, ops.block_bytes(shape), most_useful)
    if blocks * config.block_size < context_length:
        logger.warning(
            "the KV cache holds %d tokens, fewer than the context length of %d",
            blocks * config.block_size,
            context_length,
        )
    runtime = Runtime(
        device=config.device,
        backend="native",
        kernels=ops.name,
        quantization=config.quantization,
        weight_bytes=checkpoint.weight_bytes,
        kv_cache_dtype=ops.cache_dtype(shape),
        threads=threads,
        block_size=config.block_size,
        num_blocks=blocks,
    )
    runner = Runner(model, ops.cache(shape, blocks), limits, context_length)
    return Engine(runner, Scheduler(limits, BlockPool(blocks)), runtime, context_length)


def warm_up(engine: Engine, batch_sizes: Iterable[int]) -> None:
    """Runs a step at each size. One token fills no block, so nothing stays in the prefix cache."""
    for size in batch_sizes:
        for index in range(size):
            engine.add(Request(f"warm-up-{index}", [0], SamplingParams(max_tokens=1, top_p=0.9)))
        while engine.busy:
            for output in engine.step():
                if output.error:
                    raise StartupError(f"the model failed its warm-up: {output.error}")


def _count_blocks(config: EngineConfig, block_bytes: int, most_useful: int) -> int:
    free = _free_memory(config)
    share = 1 if config.device == "cuda" else _HOST_SHARE / config.replicas_per_machine
    blocks = config.num_blocks or max(1, min(most_useful, int(free * share) // block_bytes))
    if blocks * block_bytes > free:
        raise StartupError(
            f"num_blocks = {blocks} needs {_gib(blocks * block_bytes)} for the KV cache, "
            f"but only {_gib(free)} is free"
        )
    return blocks


def _free_memory(config: EngineConfig) -> int:
    if config.device == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return max(0, free - int(total * (1 - config.gpu_memory_utilization)))


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
