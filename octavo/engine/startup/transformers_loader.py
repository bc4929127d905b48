"""Decides a transformers model's types and quantisation, loads it, and moves it to the device."""

from dataclasses import dataclass
from typing import Any

import torch

from octavo.engine.config import EngineConfig
from octavo.engine.startup import memory_budget, resolution
from octavo.engine.startup.backend_selection import BITSANDBYTES, BackendPlan
from octavo.engine.step import Limits
from octavo.errors import StartupError
from octavo.models.backends.transformers import loading
from octavo.models.backends.transformers.layers import Swapper, floats_of
from octavo.models.backends.transformers.linear_ops import Products
from octavo.models.loader.tensors import Progress, survey
from octavo_kernels.ops import Ops

_BYTES = {"fp8": 1, "int8": 1, "bnb-int8": 1, "nf4": 0.5, "fp4": 0.5}  # of a weight, at the least


@dataclass(frozen=True)
class Hosted:
    model: Any
    products: Products
    dtype: torch.dtype  # of activations
    kv: torch.dtype  # that a paged cache has as many bits as
    quantization: str
    stored: str | None  # the method, of a checkpoint that is quantised already
    weight_bytes: int
    layer_parameters: int
    report: Any


def host(
    config: EngineConfig,
    plan: BackendPlan,
    ops: Ops[Any, Any],
    limits: Limits,
    progress: Progress | None,
) -> Hosted:
    folder = config.source.folder()
    described = loading.read_pretrained_config(folder, config.hf_overrides, plan.remote_code)
    stored, quantization = loading.stored_method(described), plan.quantization
    bitsandbytes = quantization in BITSANDBYTES
    if stored and bitsandbytes and stored != "bitsandbytes":
        raise StartupError(
            f"the checkpoint is quantised already ({stored}): leave quantization out"
        )
    numbers, main = survey(config.source.weight_files())
    dtype = resolution.choose_dtype(config, ops, _stated(described) or main)
    each = 1 if stored else _BYTES.get(quantization, dtype.itemsize)
    memory_budget.require_for_weights(config, int(numbers * each))

    torch.set_num_threads(resolution.threads_of(config))
    making = quantization if bitsandbytes and not stored else None
    model = loading.load_pretrained(
        folder, described, plan.remote_code, dtype, config.device, making
    )
    parameters = sum(p.numel() for name, p in model.named_parameters() if _in_layer(name))
    products, report = Products(ops, limits.max_tokens, limits.max_sequences), None
    own = loading.has_own_runtime(model)
    if own and making:
        raise StartupError("the model brings its own FP8 runtime: leave quantization out")
    # A CPU is fastest in float32, as it is under the native back end.
    on_cpu = config.device == "cpu" and ops.compute_dtype is None
    untouched = own or bool(stored and not bitsandbytes)
    activations = torch.float32 if on_cpu and not untouched else dtype
    if untouched:
        quantization = "own" if own else str(stored)
    else:
        swapper = Swapper(
            products, activations, narrow := resolution.WEIGHT_BYTES.get(quantization)
        )
        if narrow or ops.optimized:
            swapper.swap_tables(model)
        if narrow or (on_cpu and ops.optimized):
            swapper.swap_layers(model, progress)
        loading.require_finite(model)
    if on_cpu and not untouched:
        _widen(config, floats_of(model))
        if ops.optimized and not bitsandbytes:
            torch.set_num_threads(1)  # its threads would spin on the cores that our kernels need
    if bitsandbytes:
        loading.prepare_bitsandbytes(model, activations)
    elif not stored:
        model.to(ops.device)
    if own:
        report = loading.start_own_runtime(model)
    size = products.weight_bytes + _bytes_of(model)
    # Beside rounded weights, a float32 cache is worth nothing.
    kv = torch.float16 if config.dtype == "auto" and quantization != "none" else dtype
    kv = kv if dtype == torch.float32 else dtype
    return Hosted(model, products, activations, kv, quantization, stored, size, parameters, report)


def _widen(config: EngineConfig, tensors: list[torch.Tensor]) -> None:
    """Copies even those in float32, since any one would keep the checkpoint's whole file mapped."""
    memory_budget.require_for_weights(config, 4 * sum(tensor.numel() for tensor in tensors))
    for tensor in tensors:
        tensor.data = tensor.data.to(torch.float32, copy=True)


def _stated(described: Any) -> torch.dtype | None:
    dtype = getattr(described, "dtype", None)
    return dtype if dtype in (torch.float32, torch.float16, torch.bfloat16) else None


def _in_layer(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _bytes_of(model: Any) -> int:
    """With the scales that quantised layers keep beside their parameters."""
    tensors = (t for t in model.state_dict(keep_vars=True).values() if isinstance(t, torch.Tensor))
    return sum(_stored_bytes(tensor) for tensor in {id(t): t for t in tensors}.values())


def _stored_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # torchao's kinds hold their codes inside
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.nbytes)
