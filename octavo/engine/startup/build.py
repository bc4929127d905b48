"""Builds an engine: picks the kernels, loads the model, and sizes the KV pool to what is left."""

import importlib.metadata
import platform
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

import octavo
import octavo_kernels
from octavo import machine
from octavo.engine.block_pool import BlockPool
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.distributed.collectives import TensorParallelGroup
from octavo.engine.distributed.tensor_parallel_runner import TensorParallelRunner
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduler import Scheduler
from octavo.engine.spec_decode.draft_model import DraftModel
from octavo.engine.spec_decode.speculator import Speculation
from octavo.engine.startup import fallback_backends, memory_budget, resolution
from octavo.engine.startup.backend_selection import BITSANDBYTES, choose_backend
from octavo.engine.startup.profiling import room_after_profiling
from octavo.engine.step import Limits
from octavo.engine.types import Request, RuntimeInfo
from octavo.errors import StartupError
from octavo.models.config import ModelConfig, read_config
from octavo.models.decoder import DecoderModel
from octavo.models.hf_config.overrides import read_config_json
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.sharding import Shard
from octavo.models.loader.tensors import Progress, Tensors, open_tensors
from octavo.models.lora.adapters import Adapters
from octavo.models.lora.config import adapter_weights, read_adapter_config, warn_of_other_base
from octavo_kernels.ops import FP8, CacheShape, Ops

# How many rows of a step cost as much as reading the weights does. Under experts, each row brings
# weights of its own to read.
_FREE_ROWS, _FREE_ROWS_WITH_EXPERTS = {"cpu": 5, "cuda": 64}, 1


class _Weights(NamedTuple):
    model: DecoderModel
    shape: CacheShape
    size: int  # bytes
    dtype: torch.dtype


class _Loaded(NamedTuple):
    """A rank's weights, and the KV pool that it has room for."""

    weights: _Weights
    draft: _Weights | None
    limits: Limits
    runtime: RuntimeInfo
    context_length: int


def load_engine(
    config: EngineConfig, progress: Progress | None = None, ranks: TensorParallelGroup | None = None
) -> Engine:
    """With `ranks`, all of them call this, and all get the error of any."""
    if not ranks and (plan := choose_backend(config)).backend != "native":
        config = replace(resolution.on_device(config), backend=plan.backend)
        if plan.backend == "onnx":
            return fallback_backends.load_onnx(config, plan)
        return fallback_backends.load_transformers(config, plan, progress)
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
    config.context_length(model_config.max_model_len)  # before a download that it would waste
    return load_weights(
        config, model_config, open_tensors(config.source.weight_files(), progress), shard
    )


def build_engine(config: EngineConfig, model_config: ModelConfig, tensors: Tensors) -> Engine:
    return _assemble(config, load_weights(config, model_config, tensors, Shard()), None)


@resolution.reporting_kernel_failures()
def load_weights(
    config: EngineConfig, model_config: ModelConfig, tensors: Tensors, shard: Shard
) -> _Loaded:
    context_length = config.context_length(model_config.max_model_len)
    config = resolution.on_device(config)
    ops = resolution.choose_ops(config, graphs=not config.enforce_eager)
    model, shape, weight_bytes, dtype = weights = _read(config, model_config, tensors, ops, shard)
    draft = None
    if source := config.draft_model:
        stored = read_config(source.folder(), {}, None), open_tensors(source.weight_files())
        draft = _read(config.of_draft_model(), *stored, ops, Shard())

    width = 2 * model_config.heads * model_config.head_dim
    limits = resolution.choose_limits(config, model_config.active_layer_parameters // width)
    if slot_bytes := 4 * sum(layer.slot_floats for layer in model.recurrences):
        # A cached block would need the state at its end too, which is far larger.
        slots = memory_budget.count_slots(config, slot_bytes, limits.max_sequences)
        limits = replace(limits, max_sequences=slots, prefix_caching=False)
    caches, free = partial(ops.cache, shape), partial(memory_budget.free_memory, config)
    with memory_budget.allocating(config, "buffers"):
        room = room_after_profiling(model, caches, limits, context_length, free)
    if config.device == "cpu":  # where memory counts only once it is written
        room -= slot_bytes * limits.max_sequences
    if shard.ranks > 1:  # rank 0 gathers all logits in pieces, and then joins them
        room = max(0, room - 2 * 4 * limits.max_sequences * model_config.vocab_size)
    block_bytes = ops.block_bytes(shape)
    if draft:  # its buffers take what they do from what is free
        before, caches = free(), partial(ops.cache, draft.shape)
        with memory_budget.allocating(config, "buffers"):
            room -= before - room_after_profiling(draft.model, caches, limits, context_length, free)
        block_bytes += ops.block_bytes(draft.shape)
    blocks = resolution.choose_blocks(config, limits, context_length, max(room, 0), block_bytes)
    # A recurrent state cannot forget a wrong guess, and the reference's sums follow the batch.
    exact = ops.batch_invariant and not slot_bytes
    guesser = "model" if draft else "lookup"
    runtime = RuntimeInfo(
        device=config.device,
        backend="native",
        kernels=ops.name,
        quantization=config.quantization,
        weight_bytes=weight_bytes,
        kv_cache_dtype=ops.cache_dtype(shape),
        threads=resolution.threads_of(config),
        block_size=config.block_size,
        num_blocks=blocks,
        dtype=str(dtype).removeprefix("torch."),
        checkpoint_format=model_config.stored.name if model_config.stored else None,
        cuda_graphs=ops.graphs,
        prefix_caching=limits.prefix_caching,
        state_slots=limits.max_sequences if slot_bytes else 0,
        adapters=model.adapters,
        speculation=guesser if exact and not config.disable_speculation else None,
    )
    return _Loaded(weights, draft, limits, runtime, context_length)


def _read(
    config: EngineConfig, described: ModelConfig, tensors: Tensors, ops: Ops[Any, Any], shard: Shard
) -> _Weights:
    dtype, own = resolution.choose_dtype(config, ops, tensors.dtype), shard.narrow(described)
    quantize = resolution.WEIGHT_BYTES.get(config.quantization)
    adapters = Adapters(config.lora_modules)
    for name, source in config.lora_modules.items():
        warn_of_other_base(name, source, config.source.model)
    checkpoint = Checkpoint(tensors, described.stored, ops, dtype, quantize, adapters)
    memory_budget.require_for_weights(config, own.parameters * (quantize or dtype).itemsize)
    with memory_budget.allocating(config, "weights"):
        model = DecoderModel(described, checkpoint, ops, shard)
    machine.return_freed_memory()
    shape = CacheShape(
        len(model.cache_scales),
        own.kv_heads,
        described.head_dim,
        config.block_size,
        FP8 if config.kv_cache_dtype == "fp8" else dtype,
        model.cache_scales,
    )
    return _Weights(model, shape, checkpoint.weight_bytes, dtype)


def _in_common(reports: list[Any]) -> RuntimeInfo:
    for rank, report in enumerate(reports):
        if isinstance(report, StartupError):
            raise StartupError(f"rank {rank}: {report}")
    if len(kernels := {report.kernels for report in reports}) > 1:
        raise StartupError(f"the ranks run different kernels: {', '.join(sorted(kernels))}")
    first: RuntimeInfo = reports[0]
    return replace(
        first,
        ranks=len(reports),
        weight_bytes=sum(report.weight_bytes for report in reports),
        num_blocks=min(report.num_blocks for report in reports),
        speculation=first.speculation if all(report.speculation for report in reports) else None,
    )


def _assemble(config: EngineConfig, loaded: _Loaded, ranks: TensorParallelGroup | None) -> Engine:
    (model, shape, size, _), draft, limits, runtime, context_length = loaded
    drafter = None
    with memory_budget.allocating(replace(config, device=runtime.device), "KV cache"):
        parts = model, model.ops.cache(shape, runtime.num_blocks), limits, context_length
        runner = TensorParallelRunner(*parts, ranks) if ranks else ModelRunner(*parts)
        if draft:
            caches = model.ops.cache(draft.shape, runtime.num_blocks)
            small = ModelRunner(draft.model, caches, limits, context_length)
            drafter = DraftModel(small, limits, draft.model.config.max_model_len, draft.size / size)
    # On a CPU, preparing a step early would only take a core from the kernels.
    overlap = runtime.device == "cuda" if config.overlap is None else config.overlap
    scheduler = Scheduler(limits, BlockPool(runtime.num_blocks))
    speculation = None
    if runtime.speculation:
        free_rows = _FREE_ROWS_WITH_EXPERTS if model.config.experts else _FREE_ROWS[runtime.device]
        speculation = Speculation(scheduler, free_rows, model.vocabulary, drafter)
    return Engine(runner, scheduler, runtime, context_length, overlap, speculation)


def fingerprint_of(config: EngineConfig, runtime: RuntimeInfo) -> str:
    """Of all that decides the logits."""
    from octavo import fingerprint  # the GPU tests run without xxhash

    def adapter(name: str) -> object:
        source = config.lora_modules[name]
        files = fingerprint.of_files([adapter_weights(name, source)])
        return name, read_adapter_config(name, source), files

    weights = fingerprint.of_files(config.source.weight_files())
    chosen = runtime.kernels, runtime.quantization, runtime.dtype, runtime.kv_cache_dtype
    card = torch.cuda.get_device_name() if runtime.device == "cuda" else platform.machine()
    triton = importlib.metadata.version("triton") if chosen[0] in octavo_kernels.TRITON else None
    versions = octavo.__version__, torch.__version__, triton
    model = choose_backend(config).native or _guest(config, runtime)
    if config.lora_modules:
        weights = fingerprint.digest(weights, *map(adapter, config.lora_modules))
    return fingerprint.digest(weights, model, chosen, runtime.ranks, card, versions)


def _guest(config: EngineConfig, runtime: RuntimeInfo) -> object:
    folder = config.source.folder()
    code = [file.read_bytes() for file in sorted(folder.glob("*.py"))]
    libraries = [runtime.backend] + ["bitsandbytes"] * (runtime.quantization in BITSANDBYTES)
    versions = [sys.modules[name.replace("onnx", "onnxruntime")].__version__ for name in libraries]
    raw = read_config_json(folder, config.hf_overrides)
    return raw, code * config.source.trust_remote_code, versions, runtime.cache


def warm_up(engine: Engine, batch_sizes: Iterable[int]) -> None:
    """Runs a step at each size. One token fills no block, so nothing stays in the prefix cache."""
    for size in batch_sizes:
        for index in range(size):
            engine.add(Request(f"warm-up-{index}", [0], SamplingParams(max_tokens=1, top_p=0.9)))
        while engine.busy:
            for output in engine.step():
                if output.error:
                    raise StartupError(f"the model failed its warm-up: {output.error}")
