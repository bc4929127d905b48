"""OpenAI's /v1/embeddings, with vLLM's `truncate_prompt_tokens`."""

import base64
import struct
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import pydantic_core
from pydantic import AliasChoices, Field, PlainValidator, StrictInt

from octavo.api.body import Schema, agreed
from octavo.api.protocols.common.field_types import Count, read_prompts
from octavo.errors import invalid_field
from octavo.frontend.embeddings import Embedded, EmbeddingRequest

MAX_INPUTS = 2048
LONGEST_INPUT = 1 << 20  # characters or ids. Tokenising takes over 100 bytes for each
_CHUNK_BYTES = 64 << 10  # of vectors, which are five times that as text


def _inputs(value: Any) -> Any:
    return read_prompts(value, most=MAX_INPUTS)


class EmbeddingBody(Schema):
    ignored = frozenset({"user", "request_id", "rid", "priority", "cache_salt"})
    unsupported: ClassVar = {
        "messages": (),
        "add_special_tokens": (True,),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (False,),
        "continue_final_message": (False,),
        "padding": (False, "do_not_pad"),
        "lora_path": (),
        "embed_overrides": (),
        "embed_override_token_id": (),
        "prompt_name": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "truncation_side": (),
    }

    model: str | None = None
    input: Annotated[
        list[str | list[int]], PlainValidator(_inputs, str | list[int] | list[str | list[int]])
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "use_activation")
    )
    embd_normalize: Literal[-1, 2] | None = None  # llama.cpp's: none, or to unit length

    def translate(self) -> EmbeddingRequest:
        if self.truncate_prompt_tokens == 0:
            raise invalid_field(
                "truncate_prompt_tokens", "it is a count, or -1 for the model's most"
            )
        for place, given in enumerate(self.input):
            if not given:
                raise invalid_field(f"input[{place}]", "it is empty")
            if len(given) > LONGEST_INPUT:
                reason = f"it has {len(given):,} characters or ids, of {LONGEST_INPUT:,} at most"
                raise invalid_field(f"input[{place}]", reason)
        unit_length = self.embd_normalize == 2 if self.embd_normalize else None
        normalize = agreed({"normalize": self.normalize, "embd_normalize": unit_length})
        return EmbeddingRequest(self.input, self.truncate_prompt_tokens, self.dimensions, normalize)

    def answer(self, model: str, embedded: Embedded) -> Iterator[bytes]:
        """In chunks, since the whole may be a hundred megabytes and take seconds to write."""
        usage = {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens}
        head = pydantic_core.to_json({"object": "list", "model": model, "usage": usage})
        vectors, lead = embedded.vectors, head[:-1] + b',"data":['
        rows = max(1, _CHUNK_BYTES // len(vectors[0]))
        for first in range(0, len(vectors), rows):
            entries = [
                {"object": "embedding", "index": index, "embedding": self._written(vector)}
                for index, vector in enumerate(vectors[first : first + rows], first)
            ]
            end = b"]}" if first + rows >= len(vectors) else b""
            yield lead + pydantic_core.to_json(entries)[1:-1] + end
            lead = b","

    def _written(self, vector: bytes) -> str | tuple[float, ...]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector).decode()
        return struct.unpack(f"<{len(vector) // 4}f", vector)
