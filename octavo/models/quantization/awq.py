"""Loads AWQ checkpoints: 4-bit integer codes in groups, each with a scale and a zero point."""

from dataclasses import dataclass

from octavo.errors import NotNativeError
from octavo.models.quantization.packed_integers import grouped_rows, unpack
from octavo.models.quantization.weight_format import (
    QuantConfig,
    StoredRows,
    Tensor,
    Tensors,
    bits_with_scales,
    refuse,
)

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


@dataclass(frozen=True)
class AwqFormat:
    """Reads `qweight` and `qzeros`, which pack along the outputs, and `scales`."""

    group: int

    name, weight_type = "awq", "int4"
    unused_suffixes = ()

    @property
    def bits(self) -> float:
        return bits_with_scales(4, self.group, 2)

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """See `WeightFormat.read`."""
        if f"{layer}.qweight" not in tensors:
            return tensors.read(f"{layer}.weight", shape)[rows], None
        outputs, inputs = shape
        codes = _by_output(tensors.read(f"{layer}.qweight", (inputs, outputs // 8)))[rows]
        zeros = _by_output(tensors.read(f"{layer}.qzeros"))[rows]
        scales = tensors.read(f"{layer}.scales").T[rows]
        return grouped_rows(layer, codes.contiguous(), 4, scales, zeros, (self.group,))


def _by_output(words: Tensor) -> Tensor:
    """Unpacks [n, outputs / 8] words to [outputs, n] codes."""
    return unpack(words[..., None], 4, 8)[..., _NIBBLES].flatten(1).T


def claims(method: str, config: QuantConfig) -> bool:
    return method == "awq"


def parse(method: str, config: QuantConfig) -> AwqFormat:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    bits = config.get("bits", config.get("w_bit", 4))
    if (version, bits) != ("gemm", 4) or not config.get("zero_point", True):
        refuse(f"awq with {bits} bits in the version {version}", NotNativeError)
    return AwqFormat(config.get("group_size", config.get("q_group_size", 128)))
