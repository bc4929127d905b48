"""Loads GPTQ checkpoints: integer codes in groups, each with a scale and a zero point."""

from dataclasses import dataclass

from octavo.errors import NotNativeError, StartupError
from octavo.models.quantization.packed_integers import bits_of, grouped_rows, unpack
from octavo.models.quantization.weight_format import (
    QuantConfig,
    StoredRows,
    Tensors,
    bits_with_scales,
    refuse,
)


@dataclass(frozen=True)
class GptqFormat:
    """Reads `qweight`, which packs along the inputs, with `qzeros`, `scales` and `g_idx`.

    Each layer's own width and group size are read from its tensors' shapes.
    """

    code_bits: int
    group: int
    zeros_less_one: bool  # as in the first version of the format

    name = "gptq"
    unused_suffixes = (".bias",)  # some exporters add a bias of zeros to every layer

    @property
    def weight_type(self) -> str:
        return f"int{self.code_bits}"

    @property
    def bits(self) -> float:
        return bits_with_scales(self.code_bits, self.group, 2)

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """See `WeightFormat.read`."""
        if (name := f"{layer}.qweight") not in tensors:
            return tensors.read(f"{layer}.weight", shape)[rows], None
        (outputs, inputs), words = shape, tensors.read(name)
        if words.shape[1:] != (outputs,):
            raise StartupError(f"the checkpoint's {name} does not have {outputs} outputs")
        bits = bits_of(words, len(words), inputs, name)
        zeros = tensors.read(f"{layer}.qzeros")
        if self.zeros_less_one:  # one was taken from every code of a word at once
            zeros = zeros + (2**32 - 1) // (2**bits - 1)
        index = tensors.read(f"{layer}.g_idx") if f"{layer}.g_idx" in tensors else None
        codes, scales = unpack(words.T[rows], bits, inputs), tensors.read(f"{layer}.scales").T[rows]
        zeros = unpack(zeros, bits, outputs).T[rows]
        return grouped_rows(layer, codes, bits, scales, zeros, (self.group,), index)


def claims(method: str, config: QuantConfig) -> bool:
    return method == "gptq"


def parse(method: str, config: QuantConfig) -> GptqFormat:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if config.get("is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2") or config["bits"] not in (2, 4, 8):
        refuse(f"gptq with {config['bits']} bits in the format {layout}", NotNativeError)
    return GptqFormat(config["bits"], config.get("group_size", 128), layout == "gptq")
