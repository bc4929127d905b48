"""The weight format of a quantised GGUF file. `octavo/models/gguf/` reads the file itself."""

from dataclasses import dataclass

from octavo.models.quantization.weight_format import QuantConfig, StoredRows, Tensors


@dataclass(frozen=True)
class GgufFormat:
    """Its `tensors` are always `GgufTensors`, which know each one's own type."""

    weight_type: str  # that of most of the weights, such as "q4_k"
    bits: float

    name = "gguf"
    unused_suffixes = ()

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """See `WeightFormat.read`."""
        stored: StoredRows = tensors.read_rows(f"{layer}.weight", shape, rows)
        return stored


def claims(method: str, config: QuantConfig) -> bool:
    return method == "gguf"


def parse(method: str, config: QuantConfig) -> GgufFormat:
    return GgufFormat(config["weight_type"], config["bits"])
