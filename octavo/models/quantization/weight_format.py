"""The interface of a weight format.

A format is a module of this package with two functions (`FormatModule`). `claims` says which
checkpoints are its own, and `parse` turns their `quantization_config` into a `WeightFormat`, which
reads their layers. `fp8.py` is a complete example.

The front end parses config.json too, in processes that have no torch. So a format's module imports
none of the kernels, and torch only within the functions that read tensors.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Protocol

from octavo.errors import StartupError

GROUP = 128  # inputs of a linear layer that share a scale, as in octavo_kernels.ops

QuantConfig = Mapping[str, Any]  # the `quantization_config` of config.json
# Importing these two would import torch.
Tensor = Any  # torch.Tensor
Tensors = Any  # octavo.models.loader.tensors.Tensors


class LowBitRows(NamedTuple):
    """Rows of signed codes in groups. A weight is code * scale + offset."""

    codes: Tensor  # int8, [rows, inputs]
    scales: Tensor  # float32, [rows, groups]
    bits: int  # the codes are from -2^(bits - 1) to 2^(bits - 1) - 1
    group: int  # consecutive columns that share a scale
    offsets: Tensor | None = None  # like `scales`
    table: tuple[float, ...] | None = None  # what codes -8 to 7 stand for, if not themselves
    order: Tensor | None = None  # the input that each column multiplies, if not its own
    super_scales: Tensor | None = None  # of a GGUF K-quant; see `Matrix`


StoredRows = tuple[Tensor, Tensor | None] | LowBitRows


class WeightFormat(Protocol):
    """Reads the layers of one checkpoint into one of the kernels' weight types.

    Make it a frozen dataclass: it is a field of the model's config, whose `repr` goes into the
    fingerprint.
    """

    @property
    def name(self) -> str:
        """What /health reports as `runtime.checkpoint_format`."""

    @property
    def weight_type(self) -> str:
        """What /health reports as `runtime.quantization`, such as "fp8" or "int4"."""

    @property
    def bits(self) -> float:
        """About how many bits a quantised weight takes in memory, with its share of the scales."""

    @property
    def unused_suffixes(self) -> tuple[str, ...]:
        """The endings of the tensors that may stay unread. Any other unread one is an error."""

    def read(self, tensors: Tensors, layer: str, shape: tuple[int, int], rows: slice) -> StoredRows:
        """Returns the values and the scales of some `rows` of a layer's weight.

        It is called for every linear layer and embedding table, quantised or not. `layer` is a name
        such as "model.layers.0.mlp.up_proj", and `shape` is the whole weight's (outputs, inputs).
        The values are [rows, inputs], in one of the kernels' weight types:

        - bfloat16, float16 or float32, with no scales;
        - FP8 (E4M3), with float32 scales of [rows], or of [rows, groups] for each `GROUP` inputs;
        - int8, with float32 scales of [rows].

        A weight is its value times its scale. Integer and 4-bit weights are `LowBitRows` instead.
        The loader does the rest: it picks the kernels' type, shards the inputs, fuses layers, and
        dequantises under `quantization: none`.
        """


class FormatModule(Protocol):
    """The functions of a format's module. `method` is the checkpoint's `quant_method`."""

    def claims(self, method: str, config: QuantConfig) -> bool:
        """Whether the checkpoint is in this format."""

    def parse(self, method: str, config: QuantConfig) -> WeightFormat | None:
        """Returns the checkpoint's reader, or None if its weights are not quantised after all.

        Calls `refuse` for a variant that it cannot read. This runs before weights are downloaded.
        """


def bits_with_scales(bits: int, group: int, halves: int = 1) -> float:
    """Returns `WeightFormat.bits` for groups with so many float16s each. A group of 0 is a row."""
    return max(bits, 4) + 16 * halves / (min(group, GROUP) if group > 0 else GROUP)


def refuse(what: str, error: type[StartupError] = StartupError) -> NoReturn:
    """Rejects a checkpoint. With `NotNativeError`, the transformers backend may still load it."""
    raise error(
        f"the checkpoint is quantised as {what}, which has no native code: serve the "
        "unquantised one, which is quantised at load, or one in FP8, GPTQ, AWQ or GGUF"
    )
