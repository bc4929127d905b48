"""Loads bitsandbytes' 4-bit weights, `nf4` and `fp4`, and has that library quantise to them."""

import json
import math
from dataclasses import dataclass

from octavo.errors import NotNativeError, StartupError, as_startup_error
from octavo.models.quantization.weight_format import (
    LowBitRows,
    QuantConfig,
    StoredRows,
    Tensor,
    Tensors,
    bits_with_scales,
    refuse,
)

BLOCK = 64  # weights that share a scale, as transformers has bitsandbytes quantise them


@dataclass(frozen=True)
class BitsAndBytesFormat:
    """Reads a layer's packed codes, their table, and an `absmax` for each block.

    With double quantisation, each `absmax` is itself a code of a second table.
    """

    weight_type: str

    name, bits = "bitsandbytes", bits_with_scales(4, BLOCK)
    unused_suffixes = ()

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """See `WeightFormat.read`."""
        name = f"{layer}.weight"
        if f"{name}.absmax" not in tensors:
            return tensors.read(name, shape)[rows], None
        problems = ValueError, KeyError, RuntimeError, TypeError, ArithmeticError
        with as_startup_error(f"the checkpoint's {name} is damaged", *problems):
            stored = tensors.read(f"{name}.quant_state.bitsandbytes__{self.weight_type}")
            state, scales = json.loads(bytes(stored.tolist())), tensors.read(f"{name}.absmax")
            if tuple(state["shape"]) != shape:
                raise StartupError(
                    f"the checkpoint's {name} is {state['shape']}, but config.json calls for "
                    f"{list(shape)}"
                )
            if "nested_blocksize" in state:
                outer = tensors.read(f"{name}.nested_absmax")
                outer = outer.repeat_interleave(state["nested_blocksize"])[: len(scales)]
                levels = tensors.read(f"{name}.nested_quant_map")[scales.long()]
                scales = levels * outer + state["nested_offset"]
            table = tensors.read(f"{name}.quant_map", (16,))
            return _rows(tensors.read(name), scales, table, state["blocksize"], shape, rows)


def quantize(values: Tensor, weight_type: str) -> LowBitRows:
    """Has bitsandbytes quantise a weight."""
    from bitsandbytes import functional

    library: Tensor = functional  # its functions have no types
    packed, state = library.quantize_4bit(values, blocksize=BLOCK, quant_type=weight_type)
    return _rows(packed, state.absmax, state.code, BLOCK, values.shape, slice(None))


def _rows(
    packed: Tensor, scales: Tensor, table: Tensor, block: int, shape: tuple[int, int], rows: slice
) -> LowBitRows:
    """A block runs on from one row into the next, so a group is a part that does not."""
    import torch

    pairs, group = packed.flatten().view(torch.uint8), math.gcd(block, shape[1])
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(shape)].view(shape)
    scales = scales.float().repeat_interleave(block // group)[: math.prod(shape) // group]
    scales, levels = scales.view(shape[0], -1)[rows], tuple(table.tolist())
    return LowBitRows(codes[rows].view(torch.int8) - 8, scales, 4, group, table=levels)


def claims(method: str, config: QuantConfig) -> bool:
    return method == "bitsandbytes"


def parse(method: str, config: QuantConfig) -> BitsAndBytesFormat:
    if not config.get("load_in_4bit"):
        refuse("bitsandbytes' int8", NotNativeError)
    return BitsAndBytesFormat(config.get("bnb_4bit_quant_type", "fp4"))
