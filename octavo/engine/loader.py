"""Builds an engine: picks the kernels, loads the model, and sizes the KV pool to what is left."""

import contextlib
import importlib.metadata
import logging
import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import octavo
import octavo_kernels
from octavo import machine
from octavo.engine import capacity
from octavo.engine.block_pool import BlockPool
from octavo.engine.config import KERNELS_NEED, EngineConfig
from octavo.engine.engine import Engine
from octavo.engine.gang import GangRunner
from octavo.engine.messages import Request, Runtime, SamplingParams
from octavo.engine.profile import room_after_profiling
from octavo.engine.ranks import Ranks
from octavo.engine.runner import Runner
from octavo.engine.scheduler import Limits, Scheduler
from octavo.errors import StartupError
from octavo.models.adapters import Adapters
from octavo.models.checkpoint import Checkpoint
from octavo.models.config import ModelConfig, read_config
from octavo.models.llama import Llama
from octavo.models.shards import Shard
from octavo.models.tensors import Progress, Tensors, open_tensors
from octavo_kernels.ops import FP8, CacheShape, Ops, ceil_div

logger = logging.getLogger(__name__)

_STEP_TOKENS = {"cpu": 384, "cuda": 2048}


class _Loaded(NamedTuple):
    """A rank's weights, and the KV pool that it has room for."""

    model: Llama
    shape: CacheShape
    limits: Limits
    runtime: Runtime
    context_length: int


def load_engine(
    config: EngineConfig, progress: Progress | None = None, ranks: Ranks | None = None
) -> Engine:
    """With `ranks`, all of them call this, and all get the error of any."""
    try:
        loaded = load_shard(config, ranks.shard if ranks else Shard(), progress)
    except StartupError as error:
        if ranks:
            ranks.exchange(error)
        raise
    if ranks:
        loaded = loaded._replace(runtime=_in_common(ranks.exchange(loaded.runtime)))
    return _assemble(config, loaded, ranks)


def load_shard(config: EngineConfig, shard: Shard, progress: Progress | None = None) -> _Loaded:
    model_config = read_config(config.source.folder(), config.hf_overrides, config.max_model_len)
    config.context_length(model_config.reach)  # before a download that it would waste
    return _load(config, model_config, open_tensors(config.source.weight_files(), progress), shard)


def build_engine(config: EngineConfig, model_config: ModelConfig, tensors: Tensors) -> Engine:
    return _assemble(config, _load(config, model_config, tensors, Shard()), None)


def _load(
    config: EngineConfig, model_config: ModelConfig, tensors: Tensors, shard: Shard
) -> _Loaded:
    context_length, own = config.context_length(model_config.reach), shard.narrow(model_config)
    if config.device == "auto":
        config = replace(config, device="cuda" if torch.cuda.is_available() else "cpu")
    threads = config.threads or max(1, machine.usable_cores() // config.replicas_per_machine)
    ops = _choose_ops(config, threads)
    triton = ops.name in octavo_kernels.TRITON

    dtype = tensors.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
    if triton and dtype != torch.bfloat16:
        if config.dtype != "auto":
            logger.warning("dtype is %s, but the Triton kernels compute in bfloat16", config.dtype)
        dtype = torch.bfloat16
    quantize = config.quantization == "fp8"
    checkpoint = Checkpoint(
        tensors, model_config.stored, ops, dtype, quantize, Adapters(config.lora_modules)
    )
    capacity.require_for_weights(config, own.parameters * (1 if quantize else dtype.itemsize))
    with _allocating(config, "weights"):
        model = Llama(model_config, checkpoint, ops, shard)
    machine.return_freed_memory()

    limits = _limits(config, model_config)
    if slot_bytes := 4 * sum(layer.slot_floats for layer in model.recurrences):
        # A cached block would need the state at its end too, which is far larger.
        slots = capacity.count_slots(config, slot_bytes, limits.max_sequences)
        limits = replace(limits, max_sequences=slots, prefix_caching=False)
    shape = CacheShape(
        len(model.cache_scales),
        own.kv_heads,
        model_config.head_dim,
        config.block_size,
        FP8 if config.kv_cache_dtype == "fp8" else dtype,
        model.cache_scales,
    )
    if triton or config.device == "cuda":
        with _allocating(config, "buffers"):
            room = room_after_profiling(
                model, shape, limits, context_length, lambda: capacity.free_memory(config)
            )
    else:
        room = capacity.free_memory(config) - slot_bytes * limits.max_sequences
    if shard.ranks > 1:  # rank 0 gathers all logits in pieces, and then joins them
        room = max(0, room - 2 * 4 * limits.max_sequences * model_config.vocab_size)
    most_useful = limits.max_sequences * ceil_div(context_length, config.block_size)
    blocks = capacity.count_blocks(config, room, ops.block_bytes(shape), most_useful)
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
        dtype=str(dtype).removeprefix("torch."),
        checkpoint_format=model_config.stored.name if model_config.stored else None,
        cuda_graphs=getattr(ops, "graphs", False),
        failed_kernels=dict(getattr(ops, "failures", {})),
        prefix_caching=limits.prefix_caching,
        state_slots=limits.max_sequences if slot_bytes else 0,
        adapters=model.adapters,
    )
    return _Loaded(model, shape, limits, runtime, context_length)


def _in_common(reports: list[Any]) -> Runtime:
    for rank, report in enumerate(reports):
        if isinstance(report, StartupError):
            raise StartupError(f"rank {rank}: {report}")
    if len(kernels := {report.kernels for report in reports}) > 1:
        raise StartupError(f"the ranks run different kernels: {', '.join(sorted(kernels))}")
    first: Runtime = reports[0]
    return replace(
        first,
        ranks=len(reports),
        weight_bytes=sum(report.weight_bytes for report in reports),
        num_blocks=min(report.num_blocks for report in reports),
        failed_kernels={op: why for report in reports for op, why in report.failed_kernels.items()},
    )


def _assemble(config: EngineConfig, loaded: _Loaded, ranks: Ranks | None) -> Engine:
    model, shape, limits, runtime, context_length = loaded
    with _allocating(replace(config, device=runtime.device), "KV cache"):
        parts = model, model.ops.cache(shape, runtime.num_blocks), limits, context_length
        runner = GangRunner(*parts, ranks) if ranks else Runner(*parts)
    # On a CPU, preparing a step early would only take a core from the kernels.
    overlap = runtime.device == "cuda" if config.overlap is None else config.overlap
    scheduler = Scheduler(limits, BlockPool(runtime.num_blocks))
    return Engine(runner, scheduler, runtime, context_length, overlap)


def fingerprint_of(config: EngineConfig, runtime: Runtime) -> str:
    """Of all that decides the logits."""
    from octavo import fingerprint  # the GPU tests run without xxhash

    weights = fingerprint.of_files(config.source.weight_files())
    chosen = runtime.kernels, runtime.quantization, runtime.dtype, runtime.kv_cache_dtype
    card = torch.cuda.get_device_name() if runtime.device == "cuda" else platform.machine()
    triton = importlib.metadata.version("triton") if chosen[0] in octavo_kernels.TRITON else None
    versions = octavo.__version__, torch.__version__, triton
    model = read_config(config.source.folder(), config.hf_overrides, config.max_model_len)
    return fingerprint.digest(
        weights, model, chosen, sorted(runtime.failed_kernels), runtime.ranks, card, versions
    )


def warm_up(engine: Engine, batch_sizes: Iterable[int]) -> None:
    """Runs a step at each size. One token fills no block, so nothing stays in the prefix cache."""
    for size in batch_sizes:
        for index in range(size):
            engine.add(Request(f"warm-up-{index}", [0], SamplingParams(max_tokens=1, top_p=0.9)))
        while engine.busy:
            for output in engine.step():
                if output.error:
                    raise StartupError(f"the model failed its warm-up: {output.error}")


def _choose_ops(config: EngineConfig, threads: int) -> Ops[Any, Any]:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("the generator is to run on a GPU, but this build of torch sees none")
    wide = config.device == "cuda" and config.dtype == "float32"
    name = config.kernels or ("reference" if wide else None)
    try:
        ops = octavo_kernels.create(config.device, threads, name, not config.enforce_eager)
    except octavo_kernels.UnknownKernelsError as error:
        raise StartupError(str(error)) from error
    if ops.name == "reference":
        logger.warning("running on the slow reference ops. %s", KERNELS_NEED[config.device])
    return ops


def _limits(config: EngineConfig, model: ModelConfig) -> Limits:
    tokens = config.max_num_batched_tokens or max(_STEP_TOKENS[config.device], config.max_num_seqs)
    return Limits(
        block_size=config.block_size,
        max_sequences=min(config.max_num_seqs, tokens),
        max_tokens=tokens,
        costly_context=max(1, model.active_layer_parameters // (2 * model.heads * model.head_dim)),
        prefix_caching=not config.disable_prefix_caching,
    )


@contextlib.contextmanager
def _allocating(config: EngineConfig, stage: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's own allocator raises OutOfMemoryError. The driver and cuBLAS say it in words.
        if not re.search("out of memory|ALLOC_FAILED", str(error)):
            raise
        raise capacity.out_of_memory(config, stage) from error
