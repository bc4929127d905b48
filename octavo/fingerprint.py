"""Hashes for `system_fingerprint`, which covers everything that decides an answer.

Files count by their content, so a model that is moved or copied keeps its fingerprint.
"""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

_READERS = 8


def digest(*values: object) -> str:
    """Hashes values as JSON. What JSON cannot hold counts by its `repr`."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=repr).encode())


def of_files(paths: Iterable[Path]) -> str:
    """Hashes the files' content. It reads several at once, with the GIL released."""
    with ThreadPoolExecutor(_READERS) as readers:
        return digest(*readers.map(_of_file, sorted(paths)))


def _of_file(path: Path) -> str:
    hashed: Any = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        hashlib.file_digest(file, lambda: hashed)
    return str(hashed.hexdigest())
