"""Keeps the weights that a start has quantised, so that the next start on the node reads them.

A matrix is one file: its scales, its values and a checksum of both. A file that is missing or
damaged is computed again.
"""

import logging
import mmap
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from octavo import fingerprint
from octavo.node_cache import write_whole
from octavo_kernels.ops import Matrix

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 8


class WeightCache:
    """The quantised matrices of one checkpoint, as one kind of kernels made them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._can_write = folder, True

    def matrix(
        self, key: object, shape: torch.Size, dtype: torch.dtype, quantize: Callable[[], Matrix]
    ) -> Matrix:
        """Returns the matrix for a key, from its file or else from `quantize`."""
        path = self._folder / fingerprint.digest(key, list(shape), str(dtype))
        if found := _read(path, shape, dtype):
            return found
        matrix = quantize()
        try:
            if self._can_write:
                _write(path, matrix)
        except OSError as error:
            logger.warning("keeping no more weights in %s: %s", self._folder, error.strerror)
            self._can_write = False
        return matrix


def _read(path: Path, shape: torch.Size, dtype: torch.dtype) -> Matrix | None:
    scale_bytes = torch.float32.itemsize * shape[0]
    size = scale_bytes + shape.numel()
    try:
        with path.open("rb") as file:  # mapped, which spares a copy into fresh pages
            mapped = mmap.mmap(file.fileno(), size + _CHECKSUM_BYTES, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # the second is for a file that is too short
        return None
    if mapped[size:] != xxhash.xxh3_64_digest(memoryview(mapped)[:size]):
        return None
    data = torch.frombuffer(mapped, dtype=torch.uint8, count=size)
    values, scales = data[scale_bytes:], data[:scale_bytes]
    return Matrix(values.view(dtype).view(shape), scales.view(torch.float32))


def _write(path: Path, matrix: Matrix) -> None:
    assert matrix.scales is not None
    parts = [each.cpu().view(torch.uint8).numpy().data for each in (matrix.scales, matrix.values)]
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    write_whole(path, *parts, checksum.digest())
