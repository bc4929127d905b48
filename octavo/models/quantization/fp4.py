"""Loads 4-bit float (E2M1) checkpoints: MXFP4, as gpt-oss is published, and NVFP4.

This module handles the `quant_method` `mxfp4`. compressed-tensors and ModelOpt store such tensors
under their own configs, so their modules return an `Fp4Format` too.
"""

from dataclasses import dataclass

from octavo.errors import StartupError
from octavo.models.quantization.packed_integers import unpack
from octavo.models.quantization.weight_format import (
    LowBitRows,
    QuantConfig,
    StoredRows,
    Tensors,
    bits_with_scales,
)

_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
E2M1 = (*_MAGNITUDES, *(-each for each in _MAGNITUDES))
_GROUPS = {"mxfp4": 32, "nvfp4": 16}


@dataclass(frozen=True)
class Fp4Format:
    """Reads two codes from each byte, and a scale for each group.

    An MXFP4 scale is a power of two (E8M0). An NVFP4 scale is FP8, and the tensor has one more.
    """

    name: str
    weight_type: str  # "mxfp4" or "nvfp4"

    # Activations are never quantised to four bits here.
    unused_suffixes = ".input_scale", ".input_global_scale"

    @property
    def bits(self) -> float:
        return bits_with_scales(4, _GROUPS[self.weight_type])

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """See `WeightFormat.read`."""
        import torch

        if f"{layer}.weight_scale" not in tensors:
            return tensors.read(f"{layer}.weight", shape)[rows], None
        (outputs, inputs), group = shape, _GROUPS[self.weight_type]
        name = (
            f"{layer}.weight_packed" if f"{layer}.weight_packed" in tensors else f"{layer}.weight"
        )
        packed = tensors.read(name, (outputs, inputs // 2))[rows]
        if packed.dtype != torch.uint8:
            raise StartupError(f"the checkpoint's {name} is {packed.dtype}, not pairs of FP4 codes")
        stored = tensors.read(f"{layer}.weight_scale", (outputs, -(-inputs // group)))[rows]
        scales = torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()
        if (name := f"{layer}.weight_global_scale") in tensors:  # compressed-tensors
            scales = scales / tensors.read(name).float().reshape(-1, 1)
        elif (name := f"{layer}.weight_scale_2") in tensors:  # ModelOpt
            scales = scales * tensors.read(name).float().reshape(-1, 1)
        codes = unpack(packed, 4, inputs).view(torch.int8) - 8
        return LowBitRows(codes, scales, 4, group, table=E2M1)


def claims(method: str, config: QuantConfig) -> bool:
    return method == "mxfp4"


def parse(method: str, config: QuantConfig) -> Fp4Format:
    return Fp4Format(method, "mxfp4")
