"""Text that stands in for the parts of a history that a text model cannot take as they are.

A client sends its whole history with every turn, so refusing one part would refuse all later turns.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from pydantic import BaseModel, ConfigDict

# Only the server that wrote these has a use for them.
_BOOKKEEPING = frozenset(
    {"id", "call_id", "tool_use_id", "status", "cache_control", "caller", "signature"}
    | {"encrypted_content", "encrypted_index", "encrypted_stdout", "fingerprint"}
    | {"internal_chat_message_metadata_passthrough"}
)
_ENCODED = re.compile(r"data:[^\s,]*;base64,.*|[A-Za-z0-9+/_=-]{200,}", re.DOTALL)


class Unknown(BaseModel):
    # An item or block of a type that has no schema here, such as a hosted tool's call.
    model_config = ConfigDict(extra="allow")

    type: str

    def field(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)

    def note(self) -> str:
        """Its type, and its fields but for ids and encoded data."""
        readable = _readable(self.model_extra)
        details = f": {json.dumps(readable, ensure_ascii=False)}" if readable else ""
        return f"[{self.type[:64]}{details}]"


def omitted(kind: str) -> str:
    """The note for an image, a sound or a file."""
    return f"[{kind.removeprefix('input_')[:64]} omitted: this model reads only text]"


def by_type(known: Collection[str], default: str = "unknown") -> Callable[[Any], str]:
    """Makes a union's discriminator, which gives the tag `unknown` to the types it lacks."""

    def tag(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else None
        if kind is None:
            return default
        return kind if isinstance(kind, str) and kind in known else "unknown"

    return tag


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if k not in _BOOKKEEPING and v is not None}
        return {key: _readable(each) for key, each in kept.items()}
    if isinstance(value, list):
        return list(map(_readable, value))
    return "(data omitted)" if isinstance(value, str) and _ENCODED.fullmatch(value) else value
