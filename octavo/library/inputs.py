"""Translates the library's prompts and chats through the HTTP API's schemas, so both agree."""

import base64
import dataclasses
import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from PIL.Image import Image
from PIL.ImageOps import exif_transpose
from pydantic import BaseModel

from octavo.api.body import validate
from octavo.api.protocols.openai.request import ChatBody, CompletionBody, CompletionFields
from octavo.errors import RequestError, invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.library.params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]  # a mapping has `prompt` or `prompt_token_ids`
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Mapping[str, Any] | None  # a mapping has fields of the HTTP API

_PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"


def completion_request(prompt: Prompt, params: Params, /, **fields: Any) -> GenerationRequest:
    """`fields` are further fields of /v1/completions."""
    given: object = prompt
    if isinstance(prompt, Mapping):
        if unknown := prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
            raise invalid_field(min(unknown), "a prompt is text or token ids; images go in a chat")
        given = prompt.get("prompt_token_ids", prompt.get("prompt"))
        fields.setdefault("cache_salt", prompt.get("cache_salt"))
    if not isinstance(given := plain(given), str | list):
        raise invalid_field("prompt", "it must be text or token ids")
    return _translate(CompletionBody, params, fields | {"prompt": [given]})


def chat_request(messages: Messages, params: Params, /, **fields: Any) -> GenerationRequest:
    """`fields` are further fields of /v1/chat/completions."""
    return _translate(ChatBody, params, fields | {"messages": messages})


def plain(value: Any) -> Any:
    """Returns a value as JSON would give it, from arrays, tuples, records and images."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        if isinstance(image := value.get("image_pil", value.get("image")), Image | bytes):
            return {"type": "image_url", "image_url": {"url": _data_url(image)}}
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range | set):
        return list(map(plain, value))
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    raise RequestError(f"a request cannot hold a value of type {type(value).__name__}")


def _translate(
    schema: type[CompletionFields], params: Params, fields: dict[str, Any]
) -> GenerationRequest:
    given = {name: value for name, value in fields.items() if value is not None}
    body = plain(params or {}) | plain(given)
    if body.get("echo"):
        raise invalid_field("echo", "use prompt_logprobs")
    (request,) = validate(schema, body).translate()
    if isinstance(params, SamplingParams) and request.max_tokens is None:
        request = dataclasses.replace(request, max_tokens=sys.maxsize)
    return dataclasses.replace(request, logprobs_for_ids=True)


def _data_url(image: Image | bytes) -> str:
    if isinstance(image, Image):
        file, upright = io.BytesIO(), exif_transpose(image)
        (upright if upright.mode in _PNG_MODES else upright.convert("RGB")).save(file, "PNG")
        image = file.getvalue()
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"
