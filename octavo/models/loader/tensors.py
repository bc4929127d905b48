"""A checkpoint's tensors by name, read one at a time."""

import collections
import math
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.errors import StartupError, one_line

Progress = Callable[[int, int], None]  # tensors read, and in all

# A mapping keeps every page read through it resident, and opening one parses the whole header.
_MAPPED_BYTES = 32 << 20
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Tensors(Protocol):
    dtype: torch.dtype  # the 16 bits that suit its unquantised weights

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Stacked matrices count as one, if `shape` asks for that."""

    def close(self) -> list[str]:
        """Gives the names that nothing read."""


class Safetensors:
    def __init__(self, files: list[Path], progress: Progress | None = None) -> None:
        self._progress = progress
        self._files: dict[str, Path] = {}
        self.dtype = torch.bfloat16
        for path in files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    self._files[name] = path
                    if name.endswith(".weight") and file.get_slice(name).get_dtype() == "F16":
                        self.dtype = torch.float16
        self._unread = set(self._files)
        self._mapped: tuple[Path, Any] | None = None
        self._mapped_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __len__(self) -> int:
        return len(self._files)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint lacks {name}")
        path = self._files[name]
        if not self._mapped or self._mapped[0] != path or self._mapped_bytes > _MAPPED_BYTES:
            self._mapped, self._mapped_bytes = (path, _open(path)), 0
        tensor: Tensor = self._mapped[1].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        self._unread.discard(name)
        if self._progress:
            self._progress(len(self._files) - len(self._unread), len(self._files))
        return _shaped(name, tensor, shape)

    def close(self) -> list[str]:
        self._mapped = None
        return sorted(self._unread)


class Pickles:
    def __init__(self, files: list[Path], progress: Progress | None = None) -> None:
        self._progress = progress
        self._tensors = {name: t for path in files for name, t in _unpickle(path).items()}
        self._unread = set(self._tensors)
        half = any(tensor.dtype == torch.float16 for tensor in self._tensors.values())
        self.dtype = torch.float16 if half else torch.bfloat16

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._tensors:
            raise StartupError(f"the checkpoint lacks {name}")
        self._unread.discard(name)
        if self._progress:
            self._progress(len(self._tensors) - len(self._unread), len(self._tensors))
        return _shaped(name, self._tensors[name].detach(), shape)

    def close(self) -> list[str]:
        return sorted(self._unread)


def open_tensors(files: list[Path], progress: Progress | None = None) -> Tensors:
    return (Safetensors if files[0].suffix == ".safetensors" else Pickles)(files, progress)


def survey(files: list[Path]) -> tuple[int, torch.dtype]:
    """How many numbers they hold, and the type of most floats. It names a file that is damaged."""
    counts: collections.Counter[torch.dtype | None] = collections.Counter()
    for path in files:
        if path.suffix != ".safetensors":
            for tensor in _unpickle(path).values():
                counts[tensor.dtype] += tensor.numel()
            continue
        with _open(path) as file:
            for part in map(file.get_slice, file.keys()):
                counts[_FLOATS.get(part.get_dtype())] += math.prod(part.get_shape())
    return counts.total(), max(_FLOATS.values(), key=counts.__getitem__)


def _shaped(name: str, tensor: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    if shape is None or tensor.shape == shape:
        return tensor
    if tensor.ndim == 3 and (len(tensor) * tensor.shape[1], tensor.shape[2]) == shape:
        return tensor.flatten(0, 1)
    raise StartupError(
        f"the checkpoint's {name} is {list(tensor.shape)}, but config.json calls for {list(shape)}"
    )


def _unpickle(path: Path) -> dict[str, Tensor]:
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
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
