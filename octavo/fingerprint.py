"""Names for all that decides an answer, by content: a moved or copied model keeps its own."""

import json
from collections.abc import Iterable
from pathlib import Path

import xxhash

_BLOCK = 1 << 20


def digest(*values: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=repr).encode())


def of_files(paths: Iterable[Path]) -> str:
    """Reads at several gigabytes a second, with the GIL released."""
    hashed, block = xxhash.xxh3_128(), memoryview(bytearray(_BLOCK))
    for path in sorted(paths):
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(block):
                hashed.update(block[:size])
    return hashed.hexdigest()


def public(text_side: str, generator_side: str) -> str:
    return f"fp_{digest(text_side, generator_side)[:12]}"
