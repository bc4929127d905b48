"""Config resolution: turns settings that are left open into values for this machine.

Every backend gets its device, threads, kernels, dtype and batch limits from here.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import octavo_kernels
from octavo import machine
from octavo.engine.config import KERNEL_REQUIREMENTS, EngineConfig
from octavo.engine.step import Limits
from octavo.engine.types import RuntimeInfo
from octavo.errors import StartupError, one_line
from octavo_kernels.ops import FP8, KernelCheckError, Ops

logger = logging.getLogger(__name__)

QUANTIZED_DTYPES = {"fp8": FP8, "int8": torch.int8}  # those of the transformers backend's layers
_DEFAULT_BATCHED_TOKENS = {"cpu": 384, "cuda": 2048}
_COSTLY_CONTEXT = 4096  # for a model whose attention sizes are not known
_REFERENCE_OPT_IN = f"set {octavo_kernels.ENV_VAR}=reference to run on the slow reference ops"


def resolve_device(config: EngineConfig) -> EngineConfig:
    """Replaces a device of "auto" with a GPU if torch sees one, and else with the CPU."""
    if config.device == "auto":
        return replace(config, device="cuda" if torch.cuda.is_available() else "cpu")
    return config


def threads_of(config: EngineConfig) -> int:
    """The number of threads asked for, or else this replica's share of the cores."""
    return config.threads or max(1, machine.usable_cores() // config.replicas_per_machine)


def require_gpu() -> None:
    """Fails unless torch can run a kernel on the GPU. Listing a card does not prove that."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (AssertionError, RuntimeError) as error:  # the first is from a build without CUDA
        cause = one_line(str(error).strip().partition("\n")[0])
        raise StartupError(
            f"this replica is to run on a GPU, but torch {torch.__version__} cannot use one "
            f"({cause}): install a build of torch that suits the GPU and its driver, "
            "or give --device cpu"
        ) from error


def choose_ops(config: EngineConfig, graphs: bool) -> Ops[Any, Any]:
    """Creates the kernels asked for, or else the fastest that this machine can run.

    A GPU never falls back to the reference ops: it runs them only when asked to.
    """
    if config.device == "cuda":
        require_gpu()
        _check_gpu_settings(config)
    try:
        ops = octavo_kernels.create(config.device, threads_of(config), config.kernels, graphs)
    except octavo_kernels.UnknownKernelsError as error:
        raise StartupError(str(error)) from error
    if not ops.optimized:
        logger.warning("running on the slow reference ops. %s", KERNEL_REQUIREMENTS[config.device])
    return ops


def _check_gpu_settings(config: EngineConfig) -> None:
    if config.quantization in ("int8", "w8a8"):
        raise StartupError(
            f"quantization {config.quantization} is for CPUs: on a GPU take fp8, "
            "or give --device cpu"
        )
    if octavo_kernels.requested(config.kernels) == "reference":
        return
    if obstacle := octavo_kernels.why_triton_cannot_run():
        raise StartupError(
            f"the Triton kernels cannot run, since {obstacle}: "
            f"give --device cpu, or {_REFERENCE_OPT_IN}"
        )
    if config.dtype == "float32":
        raise StartupError(
            "dtype is float32, but the Triton kernels compute in bfloat16: "
            f"leave dtype out, or {_REFERENCE_OPT_IN}"
        )


@contextlib.contextmanager
def reporting_kernel_failures() -> Iterator[None]:
    """Turns a kernel's failed check into a `StartupError`."""
    try:
        yield
    except KernelCheckError as error:
        raise StartupError(
            f"{one_line(error)}: give --device cpu, or {_REFERENCE_OPT_IN}"
        ) from error


def choose_dtype(config: EngineConfig, ops: Ops[Any, Any], stored: torch.dtype) -> torch.dtype:
    """The dtype of unquantised weights: the kernels' only one, the setting, or `stored`."""
    dtype = stored if config.dtype == "auto" else getattr(torch, config.dtype)
    if ops.compute_dtype is None:
        return dtype
    if config.dtype not in ("auto", "bfloat16"):
        logger.warning("dtype is %s, but the Triton kernels compute in bfloat16", config.dtype)
    return ops.compute_dtype


def choose_limits(
    config: EngineConfig, context_length: int, costly_context: int = _COSTLY_CONTEXT
) -> Limits:
    """Returns the scheduler's limits on one step.

    `costly_context` is the context length at which a token's attention costs as much as the rest.
    """
    default = max(_DEFAULT_BATCHED_TOKENS[config.device], config.max_num_seqs)
    tokens = config.max_num_batched_tokens or default
    return Limits(
        block_size=config.block_size,
        max_sequences=min(config.max_num_seqs, tokens),
        max_tokens=tokens,
        costly_context=max(1, costly_context),
        context_length=context_length,
        prefix_caching=not config.disable_prefix_caching,
    )


def runtime_info(
    config: EngineConfig, ops: Ops[Any, Any], weight_bytes: int, dtype: str | torch.dtype
) -> RuntimeInfo:
    """Returns what every backend reports in /health. Each then fills in the facts of its cache."""
    name = str(dtype).removeprefix("torch.")
    return RuntimeInfo(
        device=config.device,
        backend=config.backend,
        kernels=ops.name,
        quantization=config.quantization,
        weight_bytes=weight_bytes,
        kv_cache_dtype=name,
        threads=threads_of(config),
        block_size=config.block_size,
        num_blocks=0,
        dtype=name,
        cuda_graphs=ops.graphs,
        prefix_caching=not config.disable_prefix_caching,
    )
