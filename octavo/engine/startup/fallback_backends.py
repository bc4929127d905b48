"""Builds an engine around a model that transformers or ONNX Runtime runs."""

import functools
import gc
import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from octavo import machine
from octavo.engine.block_pool import BlockPool
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.runner.capability_probe import LENGTH, CapabilityProbe
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.runner.own_cache_runner import OwnCacheRunner
from octavo.engine.scheduler import Scheduler
from octavo.engine.startup import memory_budget, resolution
from octavo.engine.startup.backend_selection import BackendPlan
from octavo.engine.startup.profiling import room_after_profiling
from octavo.engine.step import Limits
from octavo.engine.types import RuntimeInfo
from octavo.errors import one_line
from octavo.models.backends.onnx import OnnxStepper
from octavo.models.hf_config.overrides import read_config_json
from octavo.models.loader.tensors import Progress
from octavo_kernels.ops import FP8, CacheShape, Ops, ceil_div

if TYPE_CHECKING:
    from octavo.models.backends.transformers.paged_attention import Paged

logger = logging.getLogger(__name__)

_COSTLY_CONTEXT = 4096
_COPIES = 4  # of an own cache during a step: the old one, the new one, and as much padding
_LEAST_TOKEN_BYTES = 4096  # so that a cache that does not grow gets no endless pool


def load_onnx(config: EngineConfig, plan: BackendPlan) -> Engine:
    ops, files = resolution.choose_ops(config, graphs=False), config.source.weight_files()
    size = sum(file.stat().st_size for file in files)
    memory_budget.require_for_weights(config, size)
    raw = read_config_json(config.source.folder(), config.hf_overrides)
    stepper = OnnxStepper(files, raw, config.device, resolution.threads_of(config))
    torch.set_num_threads(1)  # its threads would spin on the cores that ONNX Runtime needs
    with memory_budget.running(config):
        trial = CapabilityProbe(stepper, stepper.dtype == "float32")
    runtime = _runtime(config, plan, ops, stepper.weight_bytes, stepper.dtype)
    runtime = replace(runtime, kernels=stepper.provider)
    return _on_own_cache(config, plan, ops, runtime, trial)


@resolution.reporting_kernel_failures()
def load_transformers(config: EngineConfig, plan: BackendPlan, progress: Progress | None) -> Engine:
    # Here, because importing transformers' models takes seconds.
    from octavo.engine.startup.transformers_loader import host
    from octavo.models.backends.transformers.paged_attention import (
        CachePositionsError,
        NotPagedError,
        Paged,
    )
    from octavo.models.backends.transformers.stepper import Pretrained

    logger.info("transformers runs this model, since %s", plan.reason)
    ops, limits = resolution.choose_ops(config, graphs=False), _limits(config)
    with memory_budget.allocating(config, "weights"), ops.checking():  # it tries out the experts
        hosted = host(config, plan, ops, limits, progress)
    hosted.products.forget()
    gc.collect()
    machine.return_freed_memory()
    machine.reuse_freed_memory()
    with ops.checking(), memory_budget.running(config):
        pretrained = Pretrained(hosted.model, ops.device)
        trial = CapabilityProbe(pretrained, hosted.dtype == torch.float32)
        try:
            paged = Paged(pretrained, ops, trial.vocabulary, max(plan.context_length, LENGTH))
            if not _agrees(paged, trial, limits, hosted.dtype):
                raise NotPagedError("its logits were not its own when that was tried")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # its code meets a mask and a cache that it may not expect
            logger.warning("the model gets no paged attention: %s", one_line(error))
            paged, trial.may_pad = None, not isinstance(error, CachePositionsError)
    hosted.products.forget()
    runtime = replace(
        _runtime(config, plan, ops, hosted.weight_bytes, str(hosted.dtype).removeprefix("torch.")),
        quantization=hosted.quantization,
        checkpoint_format=hosted.stored,
        report=hosted.report,
    )
    if paged is None:
        return _on_own_cache(config, plan, ops, runtime, trial)

    shapes = paged.shapes(config.block_size, FP8 if config.kv_cache_dtype == "fp8" else hosted.kv)
    caches = functools.partial(_caches, ops, shapes)
    width = sum(2 * call.heads * call.head_dim for call in paged.calls)
    limits = resolution.choose_limits(config, hosted.layer_parameters // width)
    free = functools.partial(memory_budget.free_memory, config)
    with memory_budget.allocating(config, "buffers"):
        room = room_after_profiling(paged, caches, limits, plan.context_length, free)
    hosted.products.forget()
    block_bytes = sum(map(ops.block_bytes, shapes))
    blocks = resolution.choose_blocks(config, limits, plan.context_length, room, block_bytes)
    with memory_budget.allocating(config, "KV cache"):
        runner = ModelRunner(paged, caches(blocks), limits, plan.context_length)
    runtime = replace(runtime, kv_cache_dtype=ops.cache_dtype(shapes[0]))
    return _engine(runner, limits, blocks, runtime, plan)


def _agrees(paged: "Paged", trial: CapabilityProbe, limits: Limits, dtype: torch.dtype) -> bool:
    blocks = 2 * ceil_div(LENGTH, limits.block_size)
    caches = _caches(paged.ops, paged.shapes(limits.block_size, dtype), blocks)
    return trial.agrees(ModelRunner(paged, caches, limits, LENGTH), limits)


def _caches(ops: Ops[Any, Any], shapes: list[CacheShape], blocks: int) -> list[Any]:
    return [cache for shape in shapes for cache in ops.cache(shape, blocks)]


def _on_own_cache(
    config: EngineConfig,
    plan: BackendPlan,
    ops: Ops[Any, Any],
    runtime: RuntimeInfo,
    trial: CapabilityProbe,
) -> Engine:
    with memory_budget.running(config):
        driver = trial.own_cache()
    layout, limits = driver.layout, replace(_limits(config), prefix_caching=False)
    if config.kv_cache_dtype == "fp8":
        logger.warning("kv_cache_dtype is fp8, but the model keeps a cache of its own")
    if layout is None:
        logger.warning("the model's cache failed its trial, so each token reads the whole text")
    elif driver.padding is None:
        logger.warning("the model cannot decode texts of different lengths together")
    if state_bytes := _COPIES * layout.state_bytes if layout else 0:
        slots = memory_budget.count_slots(config, state_bytes, limits.max_sequences)
        limits = replace(limits, max_sequences=slots)
    room = memory_budget.free_memory(config) - state_bytes * limits.max_sequences
    token_bytes = max(_COPIES * layout.token_bytes if layout else 0, _LEAST_TOKEN_BYTES)
    block_bytes = token_bytes * config.block_size
    blocks = resolution.choose_blocks(config, limits, plan.context_length, room, block_bytes)
    runtime = replace(runtime, cache="own" if layout else "none", batched=bool(driver.padding))
    return _engine(
        OwnCacheRunner(driver, ops, limits, trial.vocabulary), limits, blocks, runtime, plan
    )


def _limits(config: EngineConfig) -> Limits:
    return resolution.choose_limits(config, _COSTLY_CONTEXT)


def _runtime(
    config: EngineConfig, plan: BackendPlan, ops: Ops[Any, Any], weight_bytes: int, dtype: str
) -> RuntimeInfo:
    return RuntimeInfo(
        device=config.device,
        backend=plan.backend,
        kernels=ops.name,
        quantization=plan.quantization,
        weight_bytes=weight_bytes,
        kv_cache_dtype=dtype,
        threads=resolution.threads_of(config),
        block_size=config.block_size,
        num_blocks=0,
        dtype=dtype,
    )


def _engine(
    runner: ModelRunner | OwnCacheRunner,
    limits: Limits,
    blocks: int,
    runtime: RuntimeInfo,
    plan: BackendPlan,
) -> Engine:
    runtime = replace(runtime, num_blocks=blocks, prefix_caching=limits.prefix_caching)
    return Engine(runner, Scheduler(limits, BlockPool(blocks)), runtime, plan.context_length)
