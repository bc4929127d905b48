"""Keeps the weights that a start has quantised, so that the next start on the node reads them.

A matrix is one file: a line of JSON that describes it, its scales, its values (a byte each), and a
checksum of all that. A file that is missing or damaged is computed again.
"""

import json
import logging
import math
import mmap
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash

from octavo import fingerprint
from octavo.node_cache import write_whole
from octavo_kernels.ops import FP8, Coding, Matrix

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 8
_HEADER_BYTES = 1024


class WeightCache:
    """The quantised matrices of one checkpoint, as one kind of kernels made them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._can_write = folder, True

    def matrix(self, key: object, device: torch.device, quantize: Callable[[], Matrix]) -> Matrix:
        """Returns the matrix for a key, from its file or else from `quantize`."""
        path = self._folder / fingerprint.digest(key)
        if found := _read(path, device):
            return found
        matrix = quantize()
        try:
            if self._can_write:
                _write(path, matrix)
        except OSError as error:
            logger.warning("keeping no more weights in %s: %s", self._folder, error.strerror)
            self._can_write = False
        return matrix


def _read(path: Path, device: torch.device) -> Matrix | None:
    try:
        with path.open("rb") as file:  # mapped, which spares a copy into fresh pages
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):  # the second is for an empty file
        return None
    if mapped[-_CHECKSUM_BYTES:] != xxhash.xxh3_64_digest(memoryview(mapped)[:-_CHECKSUM_BYTES]):
        return None
    shape, scales_shape, is_fp8, coding = json.loads(mapped[:_HEADER_BYTES])
    data = torch.frombuffer(mapped, dtype=torch.uint8)[_HEADER_BYTES:-_CHECKSUM_BYTES].to(device)
    scales, values = data.split([4 * math.prod(scales_shape), math.prod(shape)])
    return Matrix(
        values.view(FP8 if is_fp8 else torch.int8).view(shape),
        scales.view(torch.float32).view(scales_shape),
        coding and Coding(coding[0], coding[1], coding[2] and tuple(coding[2])),
    )


def _write(path: Path, matrix: Matrix) -> None:
    values, scales = matrix.values, matrix.scales
    assert scales is not None and matrix.offsets is None and matrix.order is None
    header = json.dumps([values.shape, scales.shape, values.dtype == FP8, matrix.coding])
    tensors = (each.cpu().contiguous().view(torch.uint8).numpy().data for each in (scales, values))
    parts: list[bytes | memoryview] = [header.encode().ljust(_HEADER_BYTES), *tensors]
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    write_whole(path, *parts, checksum.digest())
