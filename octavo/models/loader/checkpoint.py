"""The weight loader: turns a checkpoint's tensors into the kernels' weights, a layer at a time.

It shards, fuses and quantises them. A quantised checkpoint's tensors are read by its weight format,
in `octavo/models/quantization/`.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.layers.linear import Linear
from octavo.models.loader import matrices
from octavo.models.loader.quantizer import Quantizer
from octavo.models.loader.sharding import Parts, Span
from octavo.models.loader.tensors import FLOAT_TYPES, Tensors
from octavo.models.loader.weight_tensors import map_tensors
from octavo.models.lora.adapters import Adapters
from octavo.models.quantization.registry import DEFAULT_FORMAT
from octavo.models.quantization.weight_format import LowBitRows, WeightFormat
from octavo.models.tensor_names import ModelNames
from octavo_kernels.ops import FP8, Gate, Matrix, Ops, Precision

# What a matrix is to a `Quantizer`, or None for one that is not quantised at load.
_Role = Literal["layer", "table"] | None

# What libraries call an FP8 KV cache's scale, after the attention layer's name. {0} is k or v.
_CACHE_SCALES = (
    "{0}_scale",
    "{0}_proj.{0}_scale",
    "attn.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
)
# Tensors that any checkpoint may have and nothing reads. A weight format adds its own.
_UNUSED_SUFFIXES = (
    *("rotary_emb.inv_freq", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)
# Modules outside the language model: towers for images and audio, and unloaded draft layers.
_UNUSED_MODULES = (
    *("vision_tower.", "multi_modal_projector.", "visual.", "embed_vision."),
    *("vision_model.", "connector."),
    *("audio_tower.", "embed_audio.", "mtp."),
)
# The decoder and the output layer, as transformers has named them within multimodal models.
_WRAPPED_NAMES = {
    "model.language_model": "lm_head",
    "model.text_model": "lm_head",
    "language_model.model": "language_model.lm_head",
}


@dataclass
class Checkpoint:
    """What a model's layers read their weights from, by name.

    With a `quantizer`, a quantised checkpoint is kept as it is and any other is quantised. With
    none, a quantised checkpoint is dequantised.
    """

    tensors: Tensors
    stored: WeightFormat | None  # the format of a checkpoint that is quantised already
    ops: Ops[Any, Any]
    dtype: torch.dtype  # of the weights that are not quantised
    quantizer: Quantizer | None
    adapters: Adapters
    weight_bytes: int = 0  # of what has been loaded
    on_host: bool = False  # whether to move each weight off the device, to be copied in later

    def __post_init__(self) -> None:
        self._format = self.stored or DEFAULT_FORMAT
        self._has_fp8 = self._has_block_scales = False
        self._skipped: list[str] = []
        # All that the model has taken from the tensors, in order, but for the adapters' slots.
        self.loaded: list[Any] = []

    @property
    def operand(self) -> Precision:
        """The kind of buffer that suits the weights loaded so far, as a linear layer's input."""
        if not self._has_fp8:
            return Precision.HALF
        return Precision.BLOCK_GEMM_INPUT if self._has_block_scales else Precision.GEMM_INPUT

    def text_names(self, names: ModelNames) -> tuple[str, str]:
        """Returns the names of the decoder and of the output layer."""
        for body, head in (_WRAPPED_NAMES | {"model": "lm_head"}).items():
            if f"{body}.{names.norm}.weight" in self.tensors:
                return body, head
        return names.body, "lm_head"

    @contextlib.contextmanager
    def reading(
        self, tensors: Tensors | None = None, adapters: Adapters | None = None
    ) -> Iterator[None]:
        """Returns a context in which weights come from other tensors, or have other adapters."""
        own = self.tensors, self.adapters
        self.tensors, self.adapters = tensors or self.tensors, adapters or self.adapters
        try:
            yield
        finally:
            self.tensors, self.adapters = own

    def skip(self, module: str) -> None:
        """Lets the tensors of a module stay unread."""
        self._skipped.append(f"{module}.")

    def floats(self, name: str, *shape: int) -> Tensor:
        """Reads a whole tensor as float32, on the host."""
        return self.tensors.read(name, shape).float()

    def vector(self, values: Tensor) -> Tensor:
        """Hands a float32 vector to the kernels, and counts its bytes."""
        self.weight_bytes += 4 * len(values)
        vector: Tensor = self._keep(self.ops.vector(values))
        return vector

    def constant(self, value: float) -> float:
        """Notes a number that the recorded ops will hold, which new weights cannot change."""
        self.loaded.append(value)
        return value

    def norm(self, name: str, size: int, stored_less_one: bool = False) -> Tensor:
        """Reads an RMSNorm's weight. Gemma stores the weight minus one."""
        return self.vector(self.floats(f"{name}.weight", size) + (1 if stored_less_one else 0))

    def linear(
        self,
        parts: Parts,
        inputs: Span,
        bias: bool,
        gate: Gate,
        order: Tensor | None = None,
        quantize: bool = True,
    ) -> Linear:
        """Reads one linear layer that fuses all `parts`, with its LoRA factors if it has any.

        `inputs` are this rank's share of the inputs. `order` picks the outputs to keep, by their
        index in the fused layer. With `gate`, the first half of the outputs gates the second half.
        """
        kept = slice(None) if order is None else order
        fused_bias = self._read_bias(parts, inputs)[kept] if bias else None
        (fused,) = self._read_fused([parts], inputs, "layer" if quantize else None)
        base = [fused if order is None else matrices.take_rows(fused, order)]
        width = len(base[0].values) // (2 if gate else 1)
        if not (low_rank := self.adapters.low_rank(parts, inputs, order, self.pack_adapters)):
            return Linear(self.pack(base, fused_bias, gate), width, gate)
        return Linear(self.pack(base, fused_bias), width, gate, low_rank)

    def experts(
        self, each: Sequence[Parts], inputs: Span, bias: bool, gate: Gate = Gate.NONE
    ) -> Any:
        """Reads an MoE layer's weight, given the parts of each expert."""
        biases = torch.stack([self._read_bias(parts, inputs) for parts in each]) if bias else None
        return self.pack(self._read_fused(each, inputs, "layer"), biases, gate)

    def router(self, parts: Parts, inputs: Span, bias: bool) -> Any:
        """Reads an MoE router's weight.

        It is never quantised at load: it is small, and a near tie decides which experts run.
        """
        fused_bias = self._read_bias(parts, inputs) if bias else None
        return self.pack(self._read_fused([parts], inputs, None), fused_bias)

    def matrix(self, name: str, outputs: Span, inputs: int) -> Tensor:
        """Reads some outputs of a layer's weight as floats, for a block that rearranges them."""
        return matrices.dequantized(self._read_rows(name, outputs, inputs, None), self.dtype)

    def pack(self, each: list[Matrix], bias: Tensor | None = None, gate: Gate = Gate.NONE) -> Any:
        """Hands one matrix, or one for each expert, to the kernels, and counts the bytes."""
        if each[0].values.dtype == FP8 and each[0].scales is not None:
            self._has_fp8 = True
            self._has_block_scales |= each[0].scales.ndim > 1
        if self.quantizer and self.quantizer.quantization == "w8a8":
            each = [replace(matrix, int8_inputs=True) for matrix in each]
        self.weight_bytes += sum(map(self.ops.packed_bytes, each))
        self.weight_bytes += 0 if bias is None else 4 * bias.numel()
        return self._keep(self.ops.weight(each, bias, gate))

    def pack_adapters(self, stacked: Tensor) -> Any:
        """Hands one LoRA matrix for each slot to the kernels, and counts the bytes."""
        self.weight_bytes += stacked.numel() * self.dtype.itemsize
        return self.ops.weight(list(map(Matrix, stacked.to(self.dtype).contiguous())))

    def table(self, name: str, tokens: Span, width: int) -> Any:
        """Reads this rank's `tokens` of an embedding table or an output layer."""
        parts = [self._read_shard(name, tokens, Span.whole(width), "table")]
        if tokens.partial:  # a last row of zeros stands for the tokens that other ranks hold
            row = matrices.take_rows(parts[0], torch.arange(1))
            if row.scales is None:
                parts.append(Matrix(torch.zeros_like(row.values)))
            else:
                parts.append(replace(row, scales=torch.zeros_like(row.scales), offsets=None))
        return self.pack(matrices.join([parts], self.dtype))

    def cache_scales(self, attention: str) -> tuple[float, float]:
        """Returns the scales of keys and of values in an FP8 KV cache, or 1 where none is stored.

        If each head has a scale, the largest is used for all.
        """

        def scale(kind: str) -> float:
            names = (f"{attention}.{pattern.format(kind)}" for pattern in _CACHE_SCALES)
            name = next((name for name in names if name in self.tensors), None)
            found = 1.0 if name is None else float(self.tensors.read(name).float().max())
            return found if 0 < found < math.inf else 1.0  # a failed calibration leaves 0 or NaN

        return self.constant(scale("k")), self.constant(scale("v"))

    def tie(self, first: str, second: str, *shape: int) -> tuple[str, str]:
        """Returns the names to read for two tied tables: one name twice, if they can be shared.

        As in transformers, two stored tables that differ stay apart.
        """
        stored = [name for name in (first, second) if f"{name}.weight" in self.tensors] or [first]
        if len(stored) == 2:
            one, other = (self.tensors.read(f"{name}.weight", shape) for name in stored)
            if one.itemsize == 1 or other.itemsize == 1 or not torch.equal(one, other):
                return first, second
        return stored[0], stored[0]

    def finish(self) -> None:
        """Closes the checkpoint, and refuses it if it has a tensor that no layer read.

        Such a tensor means that the checkpoint is for another model than the one that was built.
        """
        self.adapters.finish()
        for name in self.tensors.close():
            unused = name.endswith(_UNUSED_SUFFIXES + self._format.unused_suffixes)
            unused |= name.startswith(tuple(self._skipped))
            if not (unused or name.removeprefix("model.").startswith(_UNUSED_MODULES)):
                raise StartupError(f"the checkpoint has {name}, which config.json has no use for")

    def _keep(self, weight: Any) -> Any:
        self.loaded.append(map_tensors(weight, Tensor.cpu) if self.on_host else weight)
        return self.loaded[-1]

    def _read_bias(self, parts: Parts, inputs: Span) -> Tensor:
        """Reads a fused layer's bias. In a row-parallel layer only the first rank adds it."""
        read = self.tensors.read
        bias = torch.cat([read(f"{name}.bias", (s.total,))[s.slice] for name, s in parts])
        return bias if inputs.start == 0 else torch.zeros_like(bias)

    def _read_fused(self, each: Sequence[Parts], inputs: Span, role: _Role) -> list[Matrix]:
        """Reads one fused matrix for each set of parts."""
        read = [[self._read_shard(*part, inputs, role) for part in parts] for parts in each]
        return matrices.join(read, self.dtype)

    def _read_shard(self, name: str, outputs: Span, inputs: Span, role: _Role) -> Matrix:
        """Reads some outputs and some inputs of a layer's weight.

        A row is quantised before it is cut, so its codes are the same at any number of ranks.
        """
        matrix = self._read_rows(name, outputs, inputs.total, role)
        if not inputs.partial:
            return matrix
        return matrices.take_inputs(name, matrix, inputs.start, inputs.stop)

    def _read_rows(self, name: str, outputs: Span, inputs: int, role: _Role) -> Matrix:
        """Reads whole rows through the weight format, then quantises or dequantises as asked."""
        stored = self._format.read(self.tensors, name, (outputs.total, inputs), outputs.slice)
        if isinstance(stored, LowBitRows):
            matrix = matrices.from_low_bit_rows(name, stored, self.dtype)
        else:
            matrix = Matrix(*stored)
        values = matrix.values
        if matrix.scales is not None:
            if values.dtype == FP8 and _has_fp8_nan(values):
                raise StartupError(f"the checkpoint's {name}.weight holds NaN")
            return matrix if self.quantizer else Matrix(matrices.dequantized(matrix, self.dtype))
        if values.dtype not in FLOAT_TYPES:
            kind = str(values.dtype).removeprefix("torch.")
            raise StartupError(f"the checkpoint's {name}.weight is {kind}, which is not supported")
        if role and self.quantizer and not self.stored:
            return self.quantizer(name, outputs, values, is_table=role == "table")
        return Matrix(values.to(self.dtype))


def _has_fp8_nan(values: Tensor) -> bool:
    """Looks for E4M3's two NaNs, 0x7F and 0xFF, which are the largest int8 and uint8."""
    return bool(values.view(torch.int8).max() == 0x7F or values.view(torch.uint8).max() == 0xFF)
