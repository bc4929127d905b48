"""What every back end gets: a device, threads, kernels, limits and a number of blocks."""

import logging
from dataclasses import replace
from typing import Any

import torch

import octavo_kernels
from octavo import machine
from octavo.engine import capacity
from octavo.engine.config import KERNELS_NEED, EngineConfig
from octavo.engine.scheduler import Limits
from octavo.errors import StartupError
from octavo_kernels.ops import FP8, Ops, ceil_div

logger = logging.getLogger(__name__)

WEIGHT_BYTES = {"fp8": FP8, "int8": torch.int8}  # the quantisations of our own kernels
_STEP_TOKENS = {"cpu": 384, "cuda": 2048}


def on_device(config: EngineConfig) -> EngineConfig:
    if config.device == "auto":
        return replace(config, device="cuda" if torch.cuda.is_available() else "cpu")
    return config


def threads_of(config: EngineConfig) -> int:
    return config.threads or max(1, machine.usable_cores() // config.replicas_per_machine)


def choose_ops(config: EngineConfig, graphs: bool) -> Ops[Any, Any]:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("the generator is to run on a GPU, but this build of torch sees none")
    if config.device == "cuda" and config.quantization == "int8":
        raise StartupError("quantization int8 is for CPUs: on a GPU take fp8, or give --device cpu")
    wide = config.device == "cuda" and config.dtype == "float32"
    name = config.kernels or ("reference" if wide else None)
    try:
        ops = octavo_kernels.create(config.device, threads_of(config), name, graphs)
    except octavo_kernels.UnknownKernelsError as error:
        raise StartupError(str(error)) from error
    if ops.name == "reference":
        logger.warning("running on the slow reference ops. %s", KERNELS_NEED[config.device])
    return ops


def choose_dtype(config: EngineConfig, ops: Ops[Any, Any], stored: torch.dtype) -> torch.dtype:
    dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    if ops.name not in octavo_kernels.TRITON:
        return dtype
    if config.dtype not in ("auto", "bfloat16"):
        logger.warning("dtype is %s, but the Triton kernels compute in bfloat16", config.dtype)
    return torch.bfloat16


def choose_limits(config: EngineConfig, costly_context: int) -> Limits:
    tokens = config.max_num_batched_tokens or max(_STEP_TOKENS[config.device], config.max_num_seqs)
    return Limits(
        block_size=config.block_size,
        max_sequences=min(config.max_num_seqs, tokens),
        max_tokens=tokens,
        costly_context=max(1, costly_context),
        prefix_caching=not config.disable_prefix_caching,
    )


def choose_blocks(
    config: EngineConfig, limits: Limits, context_length: int, room: int, block_bytes: int
) -> int:
    most_useful = limits.max_sequences * ceil_div(context_length, config.block_size)
    blocks = capacity.count_blocks(config, room, block_bytes, most_useful)
    if blocks * config.block_size < context_length:
        logger.warning(
            "the KV cache holds %d tokens, fewer than the context length of %d",
            blocks * config.block_size,
            context_length,
        )
    return blocks
