"""Reads safetensors files into the ops' own weights, one tensor at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.errors import StartupError, one_line
from octavo_kernels.ops import FP8, Matrix, Ops

Progress = Callable[[int, int], None]  # tensors read, and in all

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Checkpoint:
    def __init__(
        self,
        files: list[Path],
        ops: Ops[Any, Any],
        dtype: str,
        quantize: bool,
        progress: Progress | None = None,
    ) -> None:
        self._ops, self._quantize, self._progress = ops, quantize, progress
        self._files: dict[str, Path] = {}
        stored = []
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    self._files[name] = path
                    if len((header := file.get_slice(name)).get_shape()) == 2:
                        stored.append(header.get_dtype())
        if unknown := set(stored) - _DTYPES.keys():
            raise StartupError(
                f"the checkpoint has {min(unknown)} weights, which are not supported"
            )
        self._unread = set(self._files)
        self.dtype: torch.dtype
        if dtype == "auto":
            self.dtype = torch.float16 if "F16" in stored else torch.bfloat16
        else:
            self.dtype = getattr(torch, dtype)
        self.weight_bytes = 0

    def vector(self, name: str, size: int) -> Tensor:
        self.weight_bytes += 4 * size
        return self._ops.vector(self._read(f"{name}.weight", (size,)))

    def linear(
        self, parts: Mapping[str, int], inputs: int, bias: bool = False, gated: bool = False
    ) -> Any:
        """The layers named, each with its number of outputs, fused into one."""
        matrices = [self._matrix(name, (size, inputs), FP8) for name, size in parts.items()]
        scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
        fused = Matrix(
            torch.cat([matrix.values for matrix in matrices]), torch.cat(scales) if scales else None
        )
        biases = [self._read(f"{name}.bias", (size,)) for name, size in parts.items() if bias]
        self.weight_bytes += 4 * sum(map(len, biases))
        return self._ops.weight(fused, torch.cat(biases) if biases else None, gated)

    def table(self, name: str, tokens: int, width: int) -> Any:
        """An embedding or an output layer. FP8's three mantissa bits are too few for logits."""
        return self._ops.weight(self._matrix(name, (tokens, width), torch.int8))

    def tie(self, first: str, second: str, *shape: int) -> tuple[str, str]:
        """The tables to read for two tied ones. As in transformers, two that differ stay apart."""
        stored = [name for name in (first, second) if f"{name}.weight" in self._files] or [first]
        if len(stored) == 2 and not torch.equal(
            *(self._read(f"{n}.weight", shape) for n in stored)
        ):
            return first, second
        return stored[0], stored[0]

    def finish(self, spare: tuple[str, ...]) -> None:
        """A tensor that nothing read means a model other than the one that we built."""
        if unread := sorted(name for name in self._unread if not name.endswith(spare)):
            raise StartupError(f"the checkpoint has {unread[0]}, which config.json has no use for")

    def _matrix(self, name: str, shape: tuple[int, int], narrow: torch.dtype) -> Matrix:
        values = self._read(f"{name}.weight", shape)
        matrix = (
            self._ops.quantize(values, narrow) if self._quantize else Matrix(values.to(self.dtype))
        )
        self.weight_bytes += matrix.values.nbytes
        if matrix.scales is not None:
            self.weight_bytes += matrix.scales.nbytes
            if matrix.scales.isnan().any():
                raise StartupError(f"the checkpoint's {name}.weight holds NaN or infinity")
        return matrix

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint lacks {name}")
        # Opened anew each time: a mapping that stayed would keep every page read so far resident.
        with _open(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"the checkpoint's {name} is {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        self._unread.discard(name)
        if self._progress:
            self._progress(len(self._files) - len(self._unread), len(self._files))
        return tensor


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
