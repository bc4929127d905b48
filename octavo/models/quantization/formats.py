"""The published kinds of FP8 checkpoint, as their configs describe them.

All store a layer as E4M3 `weight` times a scale, so they differ only in the shapes that a scale
covers. Which layers were left alone is read from the tensors, not from the configs' lists.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from octavo.errors import NotNativeError, StartupError

MODELOPT_FILE = "hf_quant_config.json"
GROUP = 128
_MODELOPT_BLOCKS = {"FP8": (), "FP8_PER_CHANNEL_PER_TOKEN": (), "FP8_PB_WO": ((128, 128),)}


@dataclass(frozen=True)
class Fp8Format:
    name: str
    blocks: tuple[tuple[int, int], ...] = ()  # outputs and inputs; a row or a tensor always may


def read_format(config: Mapping[str, Any], modelopt: Mapping[str, Any]) -> Fp8Format | None:
    """From config.json, or from the file that ModelOpt writes beside it."""
    given: Any = config.get("quantization_config") or config.get("compression_config")
    if not given:
        if not modelopt:
            return None
        given = {"quant_method": "modelopt"} | dict(modelopt)
    method = (
        given.get("quant_method")
        or given.get("quant_library")
        or given.get("producer", {}).get("name")
    )
    blocks: list[Any]
    if method in ("fp8", "fbgemm_fp8"):
        if given.get("fmt", "e4m3") != "e4m3":
            _refuse(f"{method} with fmt {given['fmt']}")
        blocks = [given["weight_block_size"]] if given.get("weight_block_size") else []
    elif method in ("compressed-tensors", "compressed_tensors"):
        blocks = _compressed_blocks(given)
        if not any(group.get("weights") for group in (given.get("config_groups") or {}).values()):
            return None  # it has only scales for the KV cache
    elif method == "modelopt":
        algorithm = given.get("quantization", given).get("quant_algo")
        if algorithm is None:
            return None
        if str(algorithm).upper() not in _MODELOPT_BLOCKS:
            _refuse(f"modelopt {algorithm}")
        blocks = list(_MODELOPT_BLOCKS[algorithm.upper()])
    elif method:
        _refuse(method, NotNativeError)
    else:
        _refuse(f"a quantization_config of {', '.join(given)}")
    for outputs, inputs in blocks:
        if outputs < 1 or inputs < 1 or inputs % GROUP:
            _refuse(f"{method} with blocks of {outputs}x{inputs}")
    return Fp8Format(method, tuple((outputs, inputs) for outputs, inputs in blocks))


def _compressed_blocks(given: Mapping[str, Any]) -> list[Any]:
    if (sparse := (given.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors {sparse}")
    if given.get("transform_config"):
        _refuse("compressed-tensors with a transform_config")
    blocks = []
    for group in (given.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if kind != "float8" or not weights.get("symmetric", True):
            skew = "" if weights.get("symmetric", True) else "asymmetric "
            _refuse(f"compressed-tensors with {skew}{kind} weights ({given.get('format')})")
        if block := weights.get("block_structure"):
            blocks.append(list(map(int, block.split("x"))) if isinstance(block, str) else block)
        elif (weights.get("group_size") or 0) > 0:
            blocks.append((1, weights["group_size"]))
    return blocks


def _refuse(what: str, error: type[StartupError] = StartupError) -> NoReturn:
    raise error(
        f"the checkpoint is quantised as {what}, which has no native code: serve one in FP8 "
        "(E4M3), or the unquantised one, which is quantised at load"
    )
