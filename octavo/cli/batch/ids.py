"""The `id` of an output line, which says which row and which request the line answers.

It is `batch_req_ROWKEY_REQUESTHASH`. Output files outlive a release: a change to either hash would
make every answer in them look outdated.
"""

import hashlib
import json
from typing import Any

from octavo.cli.batch.jsonl import Json

ID_PREFIX = "batch_req_"
_DELIVERY_FIELDS = "priority", "stream", "stream_options"  # they do not change the answer


def row_key(identity: Any) -> str:
    """Hashes what a row is known by: its custom_id if it has one."""
    return _hash(json.dumps(identity))


def request_hash(path: str, body: Json) -> str:
    """Hashes a request, whatever its order of keys or its spelling of text and numbers."""
    fields = {k: v for k, v in body.items() if v is not None and k not in _DELIVERY_FIELDS}
    normalized = json.loads(json.dumps(fields), parse_float=_whole_as_int)
    return _hash(json.dumps([path, normalized], sort_keys=True))


def join_id(key: str, request: str | None) -> str:
    """Returns the `id` for a row key and a request hash. An invalid row has no request hash."""
    return f"{ID_PREFIX}{key}_{request}" if request else ID_PREFIX + key


def split_id(line_id: str) -> tuple[str, str | None]:
    """Returns the row key and, if the `id` has one, the request hash."""
    key, _, request = line_id.removeprefix(ID_PREFIX).partition("_")
    return key, request or None


def _whole_as_int(literal: str) -> float | int:
    number = float(literal)
    return int(number) if number.is_integer() else number


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
