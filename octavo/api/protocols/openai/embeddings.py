"""Translates the request and the response of OpenAI's /v1/embeddings."""

import base64
import struct
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import AliasChoices, Field, PlainValidator, StrictInt

from octavo.api.body import Schema, agreed
from octavo.api.protocols.common.field_types import Positive, PromptInput, read_prompts
from octavo.api.protocols.common.vendor_fields import never, only
from octavo.errors import invalid_field
from octavo.frontend.embeddings import EmbeddingRequest
from octavo.frontend.pooling import Embedded

MAX_INPUTS = 2048
MAX_INPUT_LENGTH = 1 << 20  # characters or ids. Tokenizing takes over 100 bytes of memory each
_CHUNK_BYTES = 64 << 10  # of vectors, which are five times that as text


def _inputs(value: Any) -> Any:
    return read_prompts(value, most=MAX_INPUTS)


class EmbeddingBody(Schema):
    """The body of /v1/embeddings, with vLLM's `truncate_prompt_tokens` and `normalize`."""

    ignored = frozenset({"user", "request_id", "rid", "priority", "cache_salt"})
    unsupported: ClassVar = {
        **never("messages", "chat_template", "lora_path", "prompt_name", "truncation_side"),
        **never("embed_overrides", "embed_override_token_id"),
        **only(False, "add_generation_prompt", "continue_final_message"),
        "add_special_tokens": (True,),
        "chat_template_kwargs": ({},),
        "padding": (False, "do_not_pad"),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    model: str | None = None
    input: Annotated[list[str | list[int]], PlainValidator(_inputs, PromptInput)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "use_activation")
    )
    embd_normalize: Literal[-1, 2] | None = None  # llama.cpp's: none, or to unit length

    def translate(self) -> EmbeddingRequest:
        if self.truncate_prompt_tokens == 0:
            reason = "it is a count, or -1 for the model's most"
            raise invalid_field("truncate_prompt_tokens", reason)
        for index, given in enumerate(self.input):
            if not given:
                raise invalid_field(f"input[{index}]", "it is empty")
            if len(given) > MAX_INPUT_LENGTH:
                reason = f"it has {len(given):,} characters or ids, of {MAX_INPUT_LENGTH:,} at most"
                raise invalid_field(f"input[{index}]", reason)
        unit_length = self.embd_normalize == 2 if self.embd_normalize else None
        normalize = agreed({"normalize": self.normalize, "embd_normalize": unit_length})
        return EmbeddingRequest(self.input, self.truncate_prompt_tokens, self.dimensions, normalize)

    def response(self, model: str, embedded: Embedded) -> Iterator[bytes]:
        """Yields the response's JSON in chunks, since it may be 100 MB and slow to write."""
        usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
        head = pydantic_core.to_json({"object": "list", "model": model, "usage": usage})
        vectors, lead = embedded.vectors, head[:-1] + b',"data":['
        rows = max(1, _CHUNK_BYTES // len(vectors[0]))
        for first in range(0, len(vectors), rows):
            entries = [
                {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
                for index, vector in enumerate(vectors[first : first + rows], first)
            ]
            end = b"]}" if first + rows >= len(vectors) else b""
            yield lead + pydantic_core.to_json(entries)[1:-1] + end
            lead = b","

    def _encoded(self, vector: bytes) -> str | tuple[float, ...]:
        """Returns a vector of little-endian float32 in the `encoding_format`."""
        if self.encoding_format == "base64":
            return base64.b64encode(vector).decode()
        return struct.unpack(f"<{len(vector) // 4}f", vector)
