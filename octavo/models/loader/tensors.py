"""Reads a checkpoint's tensors by name, one at a time, from safetensors files or torch pickles."""

import collections
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.errors import StartupError, as_startup_error, one_line

Progress = Callable[[int, int], None]  # is given the number of tensors read, and their total

# A memory map keeps every page that was read through it resident, so a file is mapped anew after
# this many bytes. Mapping it for each tensor would parse its whole header each time.
_MAPPED_BYTES = 32 << 20
FLOAT_TYPES = torch.float32, torch.float16, torch.bfloat16  # of weights that are not quantised
_SAFETENSORS_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Tensors(Protocol):
    """A source of named tensors that keeps track of which ones were read."""

    dtype: torch.dtype  # the 16-bit type that suits its unquantised weights

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns a tensor. Raises `StartupError` if it is missing or does not have `shape`.

        A stack of matrices, [experts, outputs, inputs], is flattened if `shape` is [experts *
        outputs, inputs].
        """

    def close(self) -> list[str]:
        """Releases open files, and returns the names of the tensors that were never read."""


class TensorFiles:
    """The `Tensors` of a checkpoint's files. Opening it names any file that is damaged.

    `names` lists all tensors. `numel_by_dtype` counts their elements for each of `FLOAT_TYPES`, and
    those of other types under other keys.
    """

    def __init__(
        self,
        files: list[Path],
        progress: Progress | None = None,
        in_memory: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._progress = progress
        self._sources: dict[str, Path | Tensor] = {}  # a safetensors file, or an unpickled tensor
        self.numel_by_dtype: collections.Counter[torch.dtype | None] = collections.Counter()
        self.dtype = torch.bfloat16
        for path in files:
            if path.suffix == ".safetensors":
                self._index_safetensors(path)
            else:
                self._index_tensors(_unpickle(path))
        self._index_tensors(in_memory or {})
        self.names = sorted(self._sources)
        self._unread = set(self._sources)
        self._mapped: tuple[Path, Any] | None = None
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._sources:
            raise StartupError(f"the checkpoint lacks {name}")
        source = self._sources[name]
        tensor = (
            self._read_mapped(source, name)
            if isinstance(source, Path)
            else source.detach().cpu().contiguous()
        )
        self._unread.discard(name)
        if self._progress:
            self._progress(len(self._sources) - len(self._unread), len(self._sources))
        if shape is None or tensor.shape == shape:
            return tensor
        if tensor.ndim == 3 and (len(tensor) * tensor.shape[1], tensor.shape[2]) == shape:
            return tensor.flatten(0, 1)
        found, wanted = list(tensor.shape), list(shape)
        raise StartupError(
            f"the checkpoint's {name} is {found}, but config.json calls for {wanted}"
        )

    def close(self) -> list[str]:
        self._mapped = None
        return sorted(self._unread)

    def _index_safetensors(self, path: Path) -> None:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                self._sources[name], header = path, file.get_slice(name)
                dtype = _SAFETENSORS_FLOATS.get(header.get_dtype())
                self.numel_by_dtype[dtype] += math.prod(header.get_shape())
                if name.endswith(".weight") and dtype == torch.float16:
                    self.dtype = torch.float16

    def _index_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._sources[name] = tensor
            self.numel_by_dtype[tensor.dtype] += tensor.numel()
            if tensor.dtype == torch.float16:
                self.dtype = torch.float16

    def _read_mapped(self, path: Path, name: str) -> Tensor:
        if not self._mapped or self._mapped[0] != path or self._mapped_bytes > _MAPPED_BYTES:
            self._mapped, self._mapped_bytes = (path, _open(path)), 0
        tensor: Tensor = self._mapped[1].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        return tensor


class FiniteTensors(TensorFiles):
    """`TensorFiles` that refuse a float tensor with NaN or infinity."""

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = super().read(name, shape)
        is_float = tensor.dtype in FLOAT_TYPES and tensor.numel()
        if is_float and not all(end.isfinite() for end in torch.aminmax(tensor)):
            raise StartupError(f"the checkpoint's {name} holds NaN or infinity")
        return tensor


def _unpickle(path: Path) -> dict[str, Tensor]:
    """Loads a torch pickle with `weights_only`, so that it can run no code."""
    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise StartupError(
            f"cannot read {path}: it is damaged, or holds more than tensors and could run code"
        ) from error
    except Exception as error:  # what a damaged pickle raises depends on where it breaks
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if not (isinstance(found, dict) and all(isinstance(t, Tensor) for t in found.values())):
        raise StartupError(f"{path} does not hold tensors by name")
    return found


def _open(path: Path) -> Any:
    with as_startup_error(f"cannot read {path}", OSError, SafetensorError):
        return safe_open(path, framework="pt")
