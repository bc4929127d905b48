"""Loads FP8 checkpoints: E4M3 weights with a scale for each tensor, row or block.

This module handles the `quant_method` values `fp8` (DeepSeek's and Qwen's) and `fbgemm_fp8`.
compressed-tensors and ModelOpt store the same tensors under other configs, so their modules return
an `Fp8Format` too.
"""

import math
from dataclasses import dataclass

from octavo.errors import StartupError
from octavo.models.quantization.weight_format import (
    GROUP,
    QuantConfig,
    Tensor,
    Tensors,
    refuse,
)


@dataclass(frozen=True)
class Fp8Format:
    """Reads layers that are stored as an E4M3 `weight` and a scale.

    Which layers were left unquantised is read from the tensors' types, not from the config's lists.
    """

    name: str
    # The block sizes (outputs, inputs) of block-wise scales. Per-row and per-tensor scales are
    # always accepted too.
    blocks: tuple[tuple[int, int], ...] = ()

    weight_type, bits = "fp8", 8
    # These tensors are not read: activations get dynamic scales for each token, and formats that
    # need zero points are refused.
    unused_suffixes = ".input_scale", ".input_scale_ub", ".activation_scale", "_zero_point"

    def __post_init__(self) -> None:
        for outputs, inputs in self.blocks:
            if outputs < 1 or inputs < 1 or inputs % GROUP:
                refuse(f"{self.name} with blocks of {outputs}x{inputs}")

    def read(
        self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice
    ) -> tuple[Tensor, Tensor | None]:
        """See `WeightFormat.read`."""
        values = tensors.read(f"{layer}.weight", shape)[rows]
        if str(values.dtype) != "torch.float8_e4m3fn":
            return values, None
        return values, self._read_scales(tensors, layer, *shape)[rows]

    def _read_scales(self, tensors: Tensors, layer: str, outputs: int, inputs: int) -> Tensor:
        """Returns a layer's scales in the kernels' shape: [outputs], or [outputs, groups]."""
        name = f"{layer}.weight_scale_inv"  # a multiplier like weight_scale, despite its name
        if name not in tensors:
            name = f"{layer}.weight_scale"
        stored = tensors.read(name)
        scales = stored.float()
        if not (stored.is_floating_point() and (scales.isfinite() & (scales >= 0)).all()):
            raise StartupError(f"the checkpoint's {name} is negative, or not a finite float")
        if scales.ndim == 3:  # stacked experts
            scales = scales.flatten(0, 1)
        # Libraries disagree on whether to keep dimensions of size 1.
        sizes = [size for size in scales.shape if size > 1]
        for height, width in *self.blocks, (outputs, inputs), (1, inputs):
            grid = math.ceil(outputs / height), math.ceil(inputs / width)
            if sizes == [size for size in grid if size > 1]:
                by_row = scales.view(grid).repeat_interleave(height, 0)[:outputs]
                if grid[1] == 1:
                    return by_row[:, 0]
                return by_row.repeat_interleave(width // GROUP, 1)[:, : math.ceil(inputs / GROUP)]
        raise StartupError(
            f"the checkpoint's {name} is {list(scales.shape)}, which fits neither the weight's "
            f"{[outputs, inputs]} nor the blocks in its quantization_config"
        )


def claims(method: str, config: QuantConfig) -> bool:
    return method in ("fp8", "fbgemm_fp8")


def parse(method: str, config: QuantConfig) -> Fp8Format:
    if config.get("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        refuse(f"{method} with fmt {config['fmt']}")
    block = config.get("weight_block_size")
    return Fp8Format(method, (tuple(block),) if block else ())
