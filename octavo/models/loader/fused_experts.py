"""Reads experts that a checkpoint fuses into 3-D tensors as if each had tensors of its own."""

from torch import Tensor

from octavo.errors import StartupError
from octavo.models.loader.tensors import Tensors
from octavo.models.tensor_names import ExpertNames

# What follows a fused tensor's name, by what would follow a linear layer's.
_SUFFIXES = {"weight": "", "bias": "_bias", "weight_scale_inv": "_scale_inv"}
_SUFFIXES |= {"weight_packed": "_blocks", "weight_scale": "_scales"}  # MXFP4


class FusedExperts:
    """The `Tensors` of one MoE's experts, under names such as "`module`.3.up_proj.weight".

    In the checkpoint, `module` has "gate_up_proj" (or "up_proj", with no gate) and "down_proj".
    Each is [experts, outputs, inputs], or with the last two swapped, which their shapes reveal. In
    MXFP4 they are [experts, outputs, groups, bytes].
    """

    def __init__(
        self, tensors: Tensors, module: str, names: ExpertNames, down_shape: tuple[int, int, int]
    ) -> None:
        self.dtype, self._tensors, self._module, self._names = tensors.dtype, tensors, module, names
        self._read: dict[str, Tensor] = {}
        experts, hidden, inner = down_shape
        up_shape = experts, inner * (2 if names.each.gate else 1), hidden
        up, down = map(self._fused_name, (names.each.up, names.each.down))
        shapes = {up: up_shape, down: down_shape}
        is_packed = f"{down}_blocks" in tensors
        found = shapes if is_packed else {name: tuple(self._fused(name).shape) for name in shapes}
        self._is_transposed = found != shapes
        for name, (_, outputs, inputs) in shapes.items():
            if self._is_transposed and found[name] != (experts, inputs, outputs):
                raise StartupError(
                    f"the checkpoint's experts in {module} are {list(map(list, found.values()))}, "
                    f"but config.json calls for {list(map(list, shapes.values()))}"
                )

    def __contains__(self, name: str) -> bool:
        *_, projection, kind = name.split(".")
        return kind in _SUFFIXES and self._fused_name(projection, kind) in self._tensors

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        *_, expert, projection, kind = name.split(".")
        if kind not in _SUFFIXES:
            raise StartupError(f"the checkpoint lacks the scales of the experts in {self._module}")
        tensor = self._fused(self._fused_name(projection, kind))[int(expert)]
        if tensor.ndim == 3:
            tensor = tensor.flatten(1)
        if self._is_transposed and tensor.ndim == 2:
            tensor = tensor.T
        if self._names.each.gate and projection != self._names.each.down:
            half = 0 if projection == self._names.each.gate else 1
            tensor = tensor[half::2] if self._names.interleaved else tensor.chunk(2)[half]
        if shape and tensor.shape != shape:
            raise StartupError(
                f"the checkpoint's {self._fused_name(projection, kind)} has a wrong shape"
            )
        return tensor.contiguous()

    def close(self) -> list[str]:
        return []

    def _fused_name(self, projection: str, kind: str = "weight") -> str:
        each = self._names.each
        stem = (
            "down_proj" if projection == each.down else "gate_up_proj" if each.gate else "up_proj"
        )
        return f"{self._module}.{stem}{_SUFFIXES[kind]}"

    def _fused(self, name: str) -> Tensor:
        if name not in self._read:
            self._read[name] = self._tensors.read(name)
        return self._read[name]
