"""Text that stands in for the parts of a chat history that a model cannot read.

A client sends its whole history with every turn, so refusing one old part, such as a sound or an
item of an unknown type, would refuse all later turns. The model gets a short note instead.
"""

import json
import re
from collections.abc import Collection
from typing import Annotated, Any, Union, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, GetPydanticSchema, Tag

from octavo.api.body import UNNAMED
from octavo.api.protocols.common.images import IMAGE_TYPES, Images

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
    """An item, block or tool of a type that has no schema here, such as a hosted tool's call."""

    model_config = ConfigDict(extra="allow")

    type: str

    def field(self, name: str) -> Any:
        """Returns one of its other fields, or None."""
        return (self.model_extra or {}).get(name)

    @property
    def is_image(self) -> bool:
        return self.type in IMAGE_TYPES

    def note(self, images: Images) -> str:
        """Returns its type and fields as text, without ids and encoded data.

        An image gets its mark in `images`, and other media a note.
        """
        if self.is_image:
            return images.add(self.model_extra or {})
        if self.type in MEDIA_TYPES:
            return omitted(self.type)
        own = (self.model_extra or {}).items()
        readable = _without_data({k: v for k, v in own if k not in _BOOKKEEPING and v is not None})
        if readable.get("status") == "completed":
            del readable["status"]
        details = f": {json.dumps(readable, ensure_ascii=False)}" if readable else ""
        return f"[{self.type[:64]}{details}]"


def by_type(default: str = UNNAMED.tag) -> GetPydanticSchema:
    """Annotates a union of schemas, so that an object's `type` decides which of them reads it.

    Each member names its types in the `Literal` of its `type` field. `Unknown` must be a member,
    and takes all other types. An object without a `type` counts as one of the `default` type.
    """

    def tagged(union: Any, handler: Any) -> Any:
        members = {
            tag: Annotated[member, Tag(tag)]
            for member in get_args(union)
            for tag in get_args(member.model_fields["type"].annotation) or [UNNAMED.tag]
        }
        choose = Discriminator(lambda value: type_tag(value, members, default))
        return handler.generate_schema(Annotated[Union[*members.values()], choose])

    return GetPydanticSchema(tagged)


def type_tag(value: Any, known: Collection[str], default: str = UNNAMED.tag) -> str:
    """Returns an object's `type` if it is `known`, `default` if it has none, or else no tag."""
    kind = value.get("type") if isinstance(value, dict) else None
    if kind is None:
        return default
    return kind if isinstance(kind, str) and kind in known else UNNAMED.tag


def omitted(kind: str) -> str:
    """Returns the note that stands in for a sound, a video or a file."""
    return f"[{kind.removeprefix('input_')[:64]} omitted: this model cannot read it]"


def unreadable_reason(kind: str) -> str:
    """Words the refusal of such a part in the turn that is being answered."""
    return f"a part of type {kind[:32]!r} is not supported: this model cannot read it"


def parts_of(content: Any) -> list[Any]:
    """Splits a message's or a result's content. Only a list of strings and objects has several."""
    several = isinstance(content, list) and all(isinstance(part, str | dict) for part in content)
    return content if several else [content]


def result_text(result: Any, images: Images) -> str:
    """Returns a tool's result as text: for each part its text, a mark or a note, or its JSON."""
    return "" if result is None else "\n".join(_part_text(p, images) for p in parts_of(result))


def holds_image(part: Any) -> bool:
    """Whether a part of a tool's result is an image."""
    kind = type_of(part) if isinstance(part, dict) else None
    return kind in IMAGE_TYPES and _holds_media(kind, part)


def type_of(part: dict[str, Any]) -> str | None:
    """Returns a part's type. Clients may leave `type` out where the part's only key tells it."""
    if isinstance(kind := part.get("type"), str):
        return kind
    return next((key for key in ("text", *MEDIA_TYPES) if part.keys() == {key}), None)


def resource_text(part: dict[str, Any]) -> str | None:
    """Returns the text of an MCP resource, or None if the part is not one that has text."""
    match part:
        case {"type": "resource", "resource": {"text": str(text)}}:
            return text
    return None


def _part_text(part: Any, images: Images) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and (kind := type_of(part)):
        text = part.get(TEXT_KEYS[kind]) if kind in TEXT_KEYS else resource_text(part)
        if isinstance(text, str):
            return text
        if _holds_media(kind, part):
            return images.add(part) if kind in IMAGE_TYPES else omitted(kind)
        part = _without_data(part)
    return json.dumps(part, ensure_ascii=False)


def _holds_media(kind: str, part: dict[str, Any]) -> bool:
    """Whether the part carries an image, a sound or a file, and does not only describe one."""
    if kind in _MEDIA:
        return not part.keys().isdisjoint({kind, "source", "data", "base64"})
    return kind in _MEDIA_PARTS or (kind == "file" and isinstance(part.get("file"), dict))


def _without_data(value: Any) -> Any:
    """Copies JSON without its encrypted fields, and with a note in place of base64 data."""
    if isinstance(value, dict):
        return {key: _without_data(each) for key, each in value.items() if key not in _ENCRYPTED}
    if isinstance(value, list):
        return list(map(_without_data, value))
    return "(data omitted)" if isinstance(value, str) and _ENCODED.fullmatch(value) else value
