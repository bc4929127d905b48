"""Text that stands in for the parts of a history that a text model cannot take as they are.

A client sends its whole history with every turn, so refusing one part would refuse all later turns.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from pydantic import BaseModel, ConfigDict

TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_PARTS = "image_url", "audio_url", "video_url", "input_image", "input_audio", "input_file"
_MEDIA = "image", "audio", "video"  # a tool's own JSON may have these types too
MEDIA_TYPES = *_MEDIA_PARTS, *_MEDIA, "file", "document"
# Only the server that wrote these has a use for them.
_BOOKKEEPING = frozenset(
    {"id", "call_id", "tool_use_id", "cache_control", "caller", "signature", "fingerprint"}
    | {"internal_chat_message_metadata_passthrough"}
)
_ENCRYPTED = frozenset({"encrypted_content", "encrypted_index", "encrypted_stdout"})
_ENCODED = re.compile(r"data:[^\s,]*;base64,.*|[A-Za-z0-9+/_=-]{200,}", re.DOTALL)


class Unknown(BaseModel):
    # An item or block of a type that has no schema here, such as a hosted tool's call.
    model_config = ConfigDict(extra="allow")

    type: str

    def field(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)

    def note(self) -> str:
        """Its type, and its fields but for ids and encoded data. Media gets only its type."""
        if self.type in MEDIA_TYPES:
            return omitted(self.type)
        own = (self.model_extra or {}).items()
        readable = _without_data({k: v for k, v in own if k not in _BOOKKEEPING and v is not None})
        if readable.get("status") == "completed":
            del readable["status"]
        details = f": {json.dumps(readable, ensure_ascii=False)}" if readable else ""
        return f"[{self.type[:64]}{details}]"


def omitted(kind: str) -> str:
    """The note for an image, a sound or a file."""
    return f"[{kind.removeprefix('input_')[:64]} omitted: this model reads only text]"


def result_parts(result: Any) -> list[Any]:
    """A tool's result as a list of parts. JSON that is no list of strings and objects is one."""
    several = isinstance(result, list) and all(isinstance(part, str | dict) for part in result)
    return result if several else [result]


def result_text(result: Any) -> str:
    """What the model reads of a tool's result: each part's text, a note for media, or its JSON."""
    return "" if result is None else "\n".join(map(_part_text, result_parts(result)))


def type_of(part: dict[str, Any]) -> str | None:
    """A part's type, which clients may leave out where its one key tells."""
    if isinstance(kind := part.get("type"), str):
        return kind
    return next((key for key in ("text", *MEDIA_TYPES) if part.keys() == {key}), None)


def resource_text(part: dict[str, Any]) -> str | None:
    """The text of an MCP resource, if the part is one that has text."""
    match part:
        case {"type": "resource", "resource": {"text": str(text)}}:
            return text
    return None


def by_type(known: Collection[str], default: str = "unknown") -> Callable[[Any], str]:
    """Makes a union's discriminator, which gives the tag `unknown` to the types it lacks."""

    def tag(value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else None
        if kind is None:
            return default
        return kind if isinstance(kind, str) and kind in known else "unknown"

    return tag


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and (kind := type_of(part)):
        text = part.get(TEXT_KEYS[kind]) if kind in TEXT_KEYS else resource_text(part)
        if isinstance(text, str):
            return text
        if _holds_media(kind, part):
            return omitted(kind)
        part = _without_data(part)
    return json.dumps(part, ensure_ascii=False)


def _holds_media(kind: str, part: dict[str, Any]) -> bool:
    """Whether the part carries an image, a sound or a file, and does not only describe one."""
    if kind in _MEDIA:
        return not part.keys().isdisjoint({kind, "source", "data"})
    return kind in _MEDIA_PARTS or (kind == "file" and isinstance(part.get("file"), dict))


def _without_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_data(each) for key, each in value.items() if key not in _ENCRYPTED}
    if isinstance(value, list):
        return list(map(_without_data, value))
    return "(data omitted)" if isinstance(value, str) and _ENCODED.fullmatch(value) else value
