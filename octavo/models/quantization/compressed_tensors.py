"""Loads compressed-tensors checkpoints, as llm-compressor and `octavo quantize` write them.

Dense FP8, FP4 and integer weights are native. `fp8.py` and `fp4.py` read the first two.
"""

import math
from dataclasses import dataclass
from typing import Any

from octavo.errors import NotNativeError
from octavo.models.quantization.fp4 import Fp4Format
from octavo.models.quantization.fp8 import Fp8Format
from octavo.models.quantization.packed_integers import bits_of, grouped_rows, unpack
from octavo.models.quantization.weight_format import (
    QuantConfig,
    StoredRows,
    Tensor,
    Tensors,
    WeightFormat,
    bits_with_scales,
    refuse,
)


@dataclass(frozen=True)
class IntegerFormat:
    """Reads `weight_packed` (as in W4A16 and W8A16), or an int8 `weight` (as in W8A8).

    Each layer's own width and group size are read from its tensors' shapes.
    """

    name: str
    code_bits: int  # of the narrowest layers
    groups: tuple[int, ...]

    # The kernels scale activations themselves, for each token.
    unused_suffixes = ".input_scale", ".input_zero_point", ".weight_shape"

    @property
    def weight_type(self) -> str:
        return f"int{self.code_bits}"

    @property
    def bits(self) -> float:
        return bits_with_scales(self.code_bits, max(self.groups, default=0))

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """See `WeightFormat.read`."""
        import torch

        if f"{layer}.weight_scale" not in tensors:
            return tensors.read(f"{layer}.weight", shape)[rows], None
        (outputs, inputs), name = shape, f"{layer}.weight_packed"
        zeros, index = (
            tensors.read(f"{layer}.{kind}") if f"{layer}.{kind}" in tensors else None
            for kind in ("weight_zero_point", "weight_g_idx")
        )
        if name in tensors:
            words = tensors.read(name)
            bits = bits_of(words, words.shape[-1], inputs, name)
            words = tensors.read(name, (outputs, math.ceil(inputs * bits / 32)))
            codes = unpack(words[rows], bits, inputs)
        else:
            bits, signed = 8, tensors.read(f"{layer}.weight", shape)[rows]
            if signed.dtype != torch.int8:
                return signed, None
            codes = signed.view(torch.uint8) + 128
        if zeros is not None:
            is_packed = zeros.dtype == torch.int32  # along the outputs
            zeros = unpack(zeros.T, bits, outputs).T if is_packed else zeros.int() + 2 ** (bits - 1)
            zeros = _by_output(zeros, outputs)[rows]
        scales = _by_output(tensors.read(f"{layer}.weight_scale"), outputs)[rows]
        return grouped_rows(layer, codes, bits, scales, zeros, self.groups, index)


def _by_output(values: Tensor, outputs: int) -> Tensor:
    """Repeats a whole tensor's one scale or zero point for each output. Others are so already."""
    return values.expand(outputs, 1) if values.numel() == 1 else values


def claims(method: str, config: QuantConfig) -> bool:
    return method in ("compressed-tensors", "compressed_tensors")


def parse(method: str, config: QuantConfig) -> WeightFormat | None:
    """Returns the format that all config groups have, or None if only the KV cache has scales."""
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors {sparsity}")
    if config.get("transform_config"):
        refuse("compressed-tensors with a transform_config")
    groups = (config.get("config_groups") or {}).values()
    if not (schemes := [group["weights"] for group in groups if group.get("weights")]):
        return None
    kinds = set(map(_kind, schemes))
    sizes = tuple(sorted({max(each.get("group_size") or 0, 0) for each in schemes} - {0}))
    is_plain = not any(each.get("block_structure") for each in schemes)
    if kinds == {"float8"}:
        return Fp8Format(method, tuple(filter(None, map(_block, schemes))))
    if kinds == {"float4"} and sizes in ((16,), (32,)):
        return Fp4Format(method, "nvfp4" if sizes == (16,) else "mxfp4")
    are_integers = kinds <= {"int2", "int4", "int8"} and "marlin" not in str(config.get("format"))
    if not (are_integers and is_plain):
        named = " and ".join(sorted(kinds))
        refuse(f"compressed-tensors with {named} weights ({config.get('format')})", NotNativeError)
    return IntegerFormat(method, min(each.get("num_bits", 8) for each in schemes), sizes)


def _kind(scheme: dict[str, Any]) -> str:
    kind = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
    return kind if scheme.get("symmetric", True) or kind.startswith("int") else f"asymmetric {kind}"


def _block(scheme: dict[str, Any]) -> tuple[int, int] | None:
    """Returns the outputs and inputs that share an FP8 scale, unless those are whole rows."""
    if block := scheme.get("block_structure"):  # [128, 128], or "128x128"
        outputs, inputs = map(int, block.split("x")) if isinstance(block, str) else block
        return outputs, inputs
    return (1, scheme["group_size"]) if (scheme.get("group_size") or 0) > 0 else None
