"""The bodies of /tokenize and /detokenize, in vLLM's form."""

from typing import Annotated, ClassVar

from pydantic import Field

from octavo.api.body import Schema
from octavo.api.protocols.common.field_types import Messages, TokenIds
from octavo.api.protocols.openai.messages import Message
from octavo.api.protocols.openai.request import ConversationFields
from octavo.errors import invalid_field
from octavo.tokenizer.types import EncodeJob


class TokenizeBody(ConversationFields):
    """The body of /tokenize: a prompt, or messages that go through the chat template."""

    ignored = frozenset({"response_format", "media_io_kwargs", "mm_processor_kwargs"})
    # Fields of llama.cpp's /tokenize, whose response has another form.
    unsupported: ClassVar = {"content": (), "with_pieces": (False,), "parse_special": (True,)}

    model: str | None = None
    prompt: str | None = None
    messages: Messages[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def job(self) -> EncodeJob:
        """Returns the tokenizer's job, which may be empty or longer than the context."""
        prompt = self.conversation(self.messages) if self.messages else self.prompt
        if prompt is None or (self.messages and self.prompt is not None):
            raise invalid_field("prompt", "give either it or messages")
        if not self.messages:
            self.refuse_template_fields()
            if self.tools or self.functions:
                raise invalid_field("tools" if self.tools else "functions", "they need messages")
        return EncodeJob(
            prompt,
            add_special_tokens=self.add_special_tokens,
            for_generation=False,
            return_token_strs=self.return_token_strs,
        )


class DetokenizeBody(Schema):
    """The body of /detokenize."""

    unsupported: ClassVar = {"skip_special_tokens": (False,)}

    model: str | None = None
    tokens: Annotated[TokenIds, Field(max_length=1 << 20)]
