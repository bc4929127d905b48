"""Builds an engine: picks the kernels, loads the model, and sizes the KV cache to what is left.

`load_engine` is the entry point. It hands models that have no native code to `fallback_backends`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from octavo import machine
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.distributed.collectives import TensorParallelGroup
from octavo.engine.distributed.tensor_parallel_runner import TensorParallelRunner
from octavo.engine.live_weights import LiveWeights
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduler import Scheduler
from octavo.engine.spec_decode.draft_model import DraftModel
from octavo.engine.spec_decode.mtp_proposer import MtpProposer
from octavo.engine.spec_decode.speculator import Speculator
from octavo.engine.startup import fallback_backends, memory_budget, resolution
from octavo.engine.startup.backend_selection import choose_backend
from octavo.engine.startup.memory_estimate import weight_bytes_each
from octavo.engine.step import Limits
from octavo.engine.types import Request, RuntimeInfo
from octavo.errors import StartupError
from octavo.models.config import ModelConfig, read_config
from octavo.models.decoder import DecoderModel
from octavo.models.gguf.tensors import GgufTensors
from octavo.models.kv_cache_spec import KVCacheAllocator
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.quantizer import Quantizer
from octavo.models.loader.sharding import Shard
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tensors import Progress, TensorFiles, Tensors
from octavo.models.lora.adapters import Adapters
from octavo.models.lora.config import warn_of_other_base
from octavo_kernels.ops import FP8, Ops

# How many tokens a step can compute in the time that it takes to read the weights. Speculative
# decoding treats that many as free. In an MoE, each token brings weights of its own to read.
_FREE_ROWS, _FREE_ROWS_WITH_EXPERTS = {"cpu": 5, "cuda": 64}, 1
# Slots for snapshots and draft tokens: at least so many if memory allows, else this share of all.
_MIN_SPARE_SLOTS, _SPARE_SLOT_SHARE = 256, 0.25


class _LoadedModel(NamedTuple):
    """A model whose weights are on the device, and whose KV cache is not yet allocated."""

    model: DecoderModel
    kv_cache: KVCacheAllocator
    weight_bytes: int
    dtype: torch.dtype
    weights: LiveWeights


class _LoadedRank(NamedTuple):
    """One rank's models, with the limits and the number of KV blocks that its memory allows."""

    target: _LoadedModel
    draft: _LoadedModel | None
    limits: Limits
    runtime: RuntimeInfo


def load_engine(
    config: EngineConfig, progress: Progress | None = None, ranks: TensorParallelGroup | None = None
) -> Engine:
    """Loads a model on the backend that suits it, and returns an engine that is ready to step.

    Under tensor parallelism every rank calls this, and if one fails to load, all raise its error.
    """
    if not ranks and (plan := choose_backend(config)).backend != "native":
        config = replace(resolution.resolve_device(config), backend=plan.backend)
        if plan.backend == "onnx":
            return fallback_backends.load_onnx(config, plan)
        return fallback_backends.load_transformers(config, plan, progress)
    try:
        loaded = load_shard(config, ranks.shard if ranks else Shard(), progress)
    except StartupError as error:
        if ranks:
            ranks.all_gather_object(error)
        raise
    if ranks:
        loaded = loaded._replace(runtime=_merge_ranks(ranks.all_gather_object(loaded.runtime)))
    return _assemble(config, loaded, ranks)


def load_shard(config: EngineConfig, shard: Shard, progress: Progress | None = None) -> _LoadedRank:
    """Loads one rank's part of a native model from its checkpoint."""
    model_config = read_config(config.source.folder(), config.hf_overrides, config.max_model_len)
    config.context_length(model_config.max_model_len)  # before a download that it would waste
    return load_weights(config, model_config, _open(config.source, progress), shard)


def _open(source: ModelSource, progress: Progress | None = None) -> Tensors:
    return (GgufTensors if source.is_gguf else TensorFiles)(source.weight_files(), progress)


def build_engine(config: EngineConfig, model_config: ModelConfig, tensors: Tensors) -> Engine:
    """Builds a native engine from tensors that need not come from files, as in benchmarks."""
    return _assemble(config, load_weights(config, model_config, tensors, Shard()), None)


@resolution.reporting_kernel_failures()
def load_weights(
    config: EngineConfig, model_config: ModelConfig, tensors: Tensors, shard: Shard
) -> _LoadedRank:
    """Loads the weights and any draft model, and budgets the memory that is left."""
    context_length = config.context_length(model_config.max_model_len)
    config = resolution.resolve_device(config)
    ops = resolution.choose_ops(config, graphs=not config.enforce_eager)
    # Speculative decoding must leave the answer as it is, and the reference ops are not batch
    # invariant.
    speculates = ops.batch_invariant and not config.disable_speculation
    window = model_config.freed_window(context_length)
    with_mtp = speculates and not config.draft_model
    target, draft = _load_model(config, model_config, tensors, ops, shard, window, with_mtp), None
    if source := config.draft_model:
        stored = read_config(source.folder(), {}, None), _open(source)
        draft = _load_model(config.for_draft_model(), *stored, ops, Shard())

    width = 2 * model_config.heads * model_config.head_dim  # attention's multiply-adds for each key
    costly_context = model_config.active_layer_parameters // width
    limits = replace(
        resolution.choose_limits(config, context_length, costly_context),
        window=window,
        max_bidirectional=target.model.spans.max_bidirectional if target.model.spans else 0,
    )
    proposer = "model" if draft else "mtp" if target.model.mtp else "lookup"
    runtime = replace(
        resolution.runtime_info(config, ops, target.weight_bytes, target.dtype),
        backend="native",
        quantization=model_config.weight_type(config.quantization),
        optimized=ops.optimized,
        kv_cache_dtype=target.kv_cache.dtype,
        checkpoint_format=model_config.stored.name if model_config.stored else None,
        adapters=tuple(config.lora_modules),
        speculation=proposer if speculates else None,
    )
    if slot_bytes := target.kv_cache.slot_bytes:
        spare = max(limits.max_sequences, _MIN_SPARE_SLOTS) if _has_spare_slots(runtime) else 0
        slots = memory_budget.count_state_slots(config, limits.max_sequences + spare, slot_bytes)
        runtime = replace(runtime, state_slots=slots)
    blocks, window_blocks = _count_blocks(config, target, draft, _with_pools(limits, runtime))
    runtime = replace(runtime, num_blocks=blocks, window_blocks=window_blocks)
    return _LoadedRank(target, draft, limits, runtime)


def _has_spare_slots(runtime: RuntimeInfo) -> bool:
    return runtime.prefix_caching or bool(runtime.speculation)


def _with_pools(limits: Limits, runtime: RuntimeInfo) -> Limits:
    """Adds the size of a hybrid model's second pool. Each running sequence needs a slot of it."""
    if slots := runtime.state_slots:
        spare = int(slots * _SPARE_SLOT_SHARE) if _has_spare_slots(runtime) else 0
        limits = replace(limits, max_sequences=min(limits.max_sequences, slots - spare))
    return replace(limits, state_slots=slots, window_blocks=runtime.window_blocks)


def _count_blocks(
    config: EngineConfig, target: _LoadedModel, draft: _LoadedModel | None, limits: Limits
) -> tuple[int, int]:
    """Returns how many KV blocks, and window blocks, fit beside everything else."""
    left = memory_budget.profile_free_memory(config, target.model, target.kv_cache, limits)
    left -= target.kv_cache.slot_bytes * limits.state_slots
    block_bytes = target.kv_cache.block_bytes
    if config.tensor_parallel_size > 1:
        # Rank 0 holds all float32 logits twice: in pieces, and joined.
        left -= 2 * torch.float32.itemsize * limits.max_sequences * target.model.vocab_size
    if draft:
        before, own = memory_budget.free_memory(config), _for_draft_model(limits)
        after = memory_budget.profile_free_memory(config, draft.model, draft.kv_cache, own)
        left -= before - after  # what the draft model's buffers take
        block_bytes += draft.kv_cache.block_bytes
    sizes = config, limits, max(left, 0), block_bytes
    if limits.window:
        return memory_budget.count_blocks_with_window(*sizes, target.kv_cache.window_block_bytes)
    return memory_budget.count_blocks(*sizes), 0


def _for_draft_model(limits: Limits) -> Limits:
    """A draft model's whole cache has the block numbers of the first pool."""
    return replace(limits, window=0, window_blocks=0, state_slots=0, max_bidirectional=0)


def _load_model(
    config: EngineConfig,
    described: ModelConfig,
    tensors: Tensors,
    ops: Ops[Any, Any],
    shard: Shard,
    window: int = 0,
    with_mtp: bool = False,
) -> _LoadedModel:
    dtype, own = resolution.choose_dtype(config, ops, tensors.dtype), shard.narrow(described)
    adapters = Adapters(config.lora_modules, config.max_loras, config.max_lora_rank)
    for name, source in config.lora_modules.items():
        warn_of_other_base(name, source, config.source.model)
    each = weight_bytes_each(config, described.stored)
    memory_budget.require_for_weights(config, int(own.parameters * each))
    quantizer = cache = None
    if config.quantization != "none":
        if config.node_cache_gib and not described.stored:
            from octavo.engine.startup.cached_start import open_weight_cache

            cache = open_weight_cache(config, ops.name, described.parameters)
        quantizer = Quantizer(ops, config.quantization, len(described.layers), cache)
    checkpoint = Checkpoint(tensors, described.stored, ops, dtype, quantizer, adapters)
    with memory_budget.allocating(config, "weights"):
        model = DecoderModel(described, checkpoint, ops, shard, with_mtp)
    if config.enable_embedding_spans:
        model.spans = described.spans
    machine.return_freed_memory()
    cache_dtype = FP8 if config.kv_cache_dtype == "fp8" else dtype
    kv_cache = KVCacheAllocator(ops, model.cache_specs, config.block_size, cache_dtype, window)
    weights = LiveWeights(config, model, checkpoint)
    return _LoadedModel(model, kv_cache, checkpoint.weight_bytes, dtype, weights)


def _merge_ranks(reports: list[Any]) -> RuntimeInfo:
    """Merges the ranks' `RuntimeInfo`s into one that all support. Raises if one sent an error."""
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
        window_blocks=min(report.window_blocks for report in reports),
        state_slots=min(report.state_slots for report in reports),
        speculation=first.speculation if all(report.speculation for report in reports) else None,
    )


def _assemble(config: EngineConfig, rank: _LoadedRank, ranks: TensorParallelGroup | None) -> Engine:
    """Allocates the KV cache, and wires the runner, the scheduler and speculative decoding."""
    (model, kv_cache, weight_bytes, _, weights), draft, limits, runtime = rank
    limits = _with_pools(limits, runtime)
    drafter: DraftModel | MtpProposer | None = None
    with memory_budget.allocating(replace(config, device=runtime.device), "KV cache"):
        hybrid_blocks = runtime.state_slots or runtime.window_blocks
        parts = model, kv_cache.allocate(runtime.num_blocks, hybrid_blocks), limits
        runner = TensorParallelRunner(*parts, ranks) if ranks else ModelRunner(*parts)
        if draft:
            small = ModelRunner(
                draft.model, draft.kv_cache.allocate(runtime.num_blocks), _for_draft_model(limits)
            )
            cost = draft.weight_bytes / weight_bytes  # of its step, against the main model's
            drafter = DraftModel(small, draft.model.config.max_model_len, cost)
    if model.mtp:  # its pass reads one layer and the output layer
        layers = model.config.active_parameters
        head = model.config.vocab_size * model.config.hidden_size
        drafter = MtpProposer(runner, (layers / len(model.layers) + head) / (layers + head))
    # On a CPU, preparing a step early would only take a core from the kernels.
    overlap = runtime.device == "cuda" if config.overlap is None else config.overlap
    scheduler = Scheduler(limits, runtime.num_blocks)
    speculation = None
    if runtime.speculation:
        free_rows = _FREE_ROWS_WITH_EXPERTS if model.config.experts else _FREE_ROWS[runtime.device]
        speculation = Speculator(scheduler, free_rows, model.vocab_size, drafter)
    return Engine(runner, scheduler, runtime, overlap, speculation, weights)


def warm_up(engine: Engine, batch_sizes: Iterable[int]) -> None:
    """Runs a step at each size. One token fills no block, so nothing stays in the prefix cache."""
    for size in batch_sizes:
        for index in range(size):
            engine.add(Request(f"warm-up-{index}", [0], SamplingParams(max_tokens=1, top_p=0.9)))
        while engine.busy:
            for output in engine.step():
                if output.error:
                    raise StartupError(f"the model failed its warm-up: {output.error}")
