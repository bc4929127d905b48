"""Reads the header of a GGUF file, and checks every size in it against the file's own.

The `gguf` package's reader takes seconds over a large vocabulary, and trusts the sizes.
"""

import functools
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from octavo.errors import StartupError, as_startup_error

MAX_VALUES = 4_000_000  # in the metadata. A large vocabulary with its merges has under a third
MAX_HEADER_BYTES, MAX_TENSORS = 128 << 20, 100_000
SPLIT_NAME = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # struct's code, by type
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    30: TensorType("BF16", 1, 2),
}
_OTHER_TYPES = {
    **{9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS"},
    **{19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}


class TensorInfo(NamedTuple):
    """Where a tensor lies. Its shape is in torch's order, with a row's weights last."""

    file: Path
    start: int
    shape: tuple[int, ...]
    type: TensorType

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.weights // self.type.block_weights * self.type.block_bytes


@dataclass(frozen=True)
class Header:
    """A model's metadata, and its tensors in all parts of a split file."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def part_names(name: str) -> list[str]:
    """Returns the names of all parts of a split file, given any. Any other has only its own."""
    if not (found := SPLIT_NAME.search(name)):
        return [name]
    parts = range(1, max(int(found[2]), 1) + 1)
    return [f"{name[: found.start()]}-{index:05}-of-{found[2]}.gguf" for index in parts]


def read_header(files: list[Path]) -> Header:
    """Reads a file, or the parts of a split one. Any fault is a `StartupError` that names it."""
    headers = []
    for file in files:
        with as_startup_error(f"cannot read {file}", OSError, ValueError):
            stat = file.stat()
            headers.append(_read_part(file, stat.st_size, stat.st_mtime_ns))
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(files):
        raise StartupError(
            f"{files[0]} is one of {count!r:.20} parts, which must keep their names, as in "
            "NAME-00001-of-00002.gguf"
        )
    return Header(metadata, {name: each for part in headers for name, each in part.tensors.items()})


@functools.lru_cache(maxsize=1)
def _read_part(file: Path, size: int, modified: int) -> Header:
    with file.open("rb") as opened:
        if opened.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(file, _Reader(data))


def _parse(file: Path, reader: "_Reader") -> Header:
    if (version := reader.numbers("I")[0]) not in (2, 3):
        raise ValueError(f"its version is {version}, and only 2 and 3 (little-endian) are read")
    tensor_count, key_count = reader.numbers("Q", 2)
    if max(tensor_count, key_count) > MAX_TENSORS:
        raise ValueError(f"it claims over {MAX_TENSORS:,} tensors or keys")
    metadata = {reader.strings()[0]: reader.value() for _ in range(key_count)}
    tensors = {}
    for _ in range(tensor_count):
        name, (dimensions,) = reader.strings()[0], reader.numbers("I")
        if not 1 <= dimensions <= 4:
            raise ValueError(f"its tensor {name!r:.80} has {dimensions} dimensions")
        shape, (number,) = reader.numbers("Q", dimensions)[::-1], reader.numbers("I")
        if number not in TYPES:
            raise ValueError(
                f"its tensor {name!r:.80} has the type {_OTHER_TYPES.get(number, number)}, and "
                f"only {', '.join(each.name for each in TYPES.values())} are supported"
            )
        if shape[-1] % TYPES[number].block_weights or not all(shape):
            raise ValueError(f"its tensor {name!r:.80} is not made of whole blocks")
        tensors[name] = TensorInfo(file, reader.numbers("Q")[0], shape, TYPES[number])
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 4 or alignment % 4:
        raise ValueError("its general.alignment is no multiple of 4")
    end = data_start = reader.at + -reader.at % alignment
    for name, each in sorted(tensors.items(), key=lambda item: item[1].start):
        if (start := data_start + each.start) < end or start % 4:
            raise ValueError(f"its tensor {name!r:.80} overlaps another, or is not aligned")
        tensors[name], end = each._replace(start=start), start + each.size
    if tensors and end > reader.size:
        raise ValueError(
            f"it is cut short: it has {reader.size:,} bytes, and its tensors need {end:,}"
        )
    return Header(metadata, tensors)


class _Reader:
    """Reads values one after another, within the limits on a header."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.size, self.at, self._values = data, len(data), 4, 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code)))

    def strings(self, count: int = 1) -> list[str]:
        take, length = self._take, _LENGTH.unpack
        return [take(*length(take(8))).decode(errors="replace") for _ in range(count)]

    def value(self) -> Any:
        (kind,), count = self.numbers("I"), None
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind != _STRING and kind not in _SCALARS:
            raise ValueError(f"its metadata has a value of type {kind}")
        size = 1 if count is None else count
        self._values += size
        if self._values > MAX_VALUES:
            raise ValueError(f"its metadata claims over {MAX_VALUES:,} values")
        values = self.strings(size) if kind == _STRING else self.numbers(_SCALARS[kind], size)
        return values[0] if count is None else list(values)

    def _take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > self.size:
            raise ValueError("it is cut short, within its header")
        if self.at > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims over {MAX_HEADER_BYTES >> 20} MiB")
        return self._data[start : self.at]
